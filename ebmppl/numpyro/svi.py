"""Objectives under NumPyro's `SVI`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.infer import ELBO, SVI

from ebmppl.arrays import Array, jax_backend
from ebmppl.arrays.base import RawKey
from ebmppl.internals import of_numpyro
from ebmppl.numpyro.host import HOST
from ebmppl.posteriors.base import WeightedInference
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.host.placement import placed_call, placed_method
from ebmppl.ppl.host.protocol import Model, Params
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.training.objectives import BoundObjective

_CHAINS = "ebmppl_chains"


@dataclass(frozen=True)
class _Guide:
    """The guide given to `SVI`, which declares the inner guide's weights and any chains.

    The chains are a mutable site, which is the only state that `SVI.init` keeps.
    """

    objective: NumPyroObjective
    inner: BoundGuide | None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        source = self.inner or self.objective.bound_kernel
        model = of_numpyro.model_of_starting_svi() or (None if source is None else source.model_fn)
        if model is not None:
            placed_call(HOST, lambda: self._declare(model, (args, kwargs)), model, args, kwargs)

    def _declare(self, model: Model, call: Call) -> None:
        objective = self.objective
        key, reader = HOST.next_key(), objective.reader_for(model, self.inner)
        with HOST.hidden():
            traced = reader.assemble(reader.trace_call(call, seed=key))
        objective.check_for_svi(traced, self.inner)
        reader.check_rows(traced)
        objective.pinned_sites = reader.pinned or objective.pinned_sites
        if self.inner is not None:
            self.inner.declared_weights(traced.batch)
        if objective.core.is_persistent:
            numpyro.primitives.mutable(_CHAINS, objective.core.init(key, traced.batch))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoopState:
    """What an objective carries through a loop of the caller's own: a key, and any chains."""

    rng_key: RawKey
    mutable_state: dict[str, Any] | None
    svi: SVI = field(metadata={"static": True})

    def constrained(self, params: Params) -> Params:
        """The values of the params that the optimizer holds, as `with_params` takes them."""
        return self.svi.constrain_fn(params)


class NumPyroObjective(BoundObjective, ELBO):
    """An ebmppl objective as the loss of NumPyro's `SVI`."""

    host = HOST
    can_infer_discrete = True
    num_particles = 1
    pinned_sites: set[str] | None = None
    """The sites with pinned units, found as `SVI` starts: a compiled step can't look at a bias."""

    def guide(self, guide: Model | None = None) -> Model:
        """Make the guide to give `SVI`, which holds `guide`, if any, and any persistent chains."""
        return _Guide(self, as_guide(HOST, guide))

    def init(
        self, rng_key: RawKey, model: Model, guide: Model | None, *args: Any, **kwargs: Any
    ) -> tuple[Params, LoopState]:
        """The first params of the model and the guide, unconstrained, and the first state.

        `guide` is what `self.guide()` gave, or any guide, or None. `args` are one batch.
        """
        own = guide if self._has_made(guide) else self.guide(guide)
        svi = SVI(model, own, numpyro.optim.SGD(0.0), self)
        first = svi.init(rng_key, *args, **kwargs)
        params = svi.optim.get_params(first.optim_state)
        return params, LoopState(first.rng_key, first.mutable_state, svi)

    @placed_method
    def differentiable_loss(
        self, params: Params, state: LoopState, *args: Any, **kwargs: Any
    ) -> tuple[Array, LoopState]:
        """The loss of a batch, summed over its rows, and the next state, for `jax.grad`.

        A contrastive loss is the free energy of the rows less that of the chains.
        """
        if not isinstance(state, LoopState):
            raise TypeError(
                "On NumPyro, differentiable_loss takes the params and the state that "
                "objective.init(rng_key, model, guide, batch) gave, and then a batch."
            )
        (next_key, key), svi = jax.random.split(state.rng_key), state.svi
        values = state.constrained(params) | (state.mutable_state or {})
        loss, mutable = self._loss(key, values, svi.model, svi.guide, (args, kwargs), reports=False)
        return loss, replace(state, rng_key=next_key, mutable_state=mutable)

    @placed_method
    def loss(
        self,
        rng_key: RawKey,
        param_map: Params,
        model: Model,
        guide: Model,
        *args: Any,
        **kwargs: Any,
    ) -> Array:
        if not self.core.is_persistent:
            full = self.loss_with_mutable_state(rng_key, param_map, model, guide, *args, **kwargs)
            return full["loss"]
        # Only `SVI.evaluate`, which passes no state, gets past the check on the guide to here.
        return self.svi_report(*self._read(rng_key, param_map, model, guide, (args, kwargs)))

    @placed_method
    def loss_with_mutable_state(
        self,
        rng_key: RawKey,
        param_map: Params,
        model: Model,
        guide: Model,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        loss, state = self._loss(rng_key, param_map, model, guide, (args, kwargs), reports=True)
        return {"loss": loss, "mutable_state": state}

    def _has_made(self, guide: Model | None) -> bool:
        return isinstance(guide, _Guide) and guide.objective is self

    def _loss(
        self, key: RawKey, param_map: Params, model: Model, guide: Model, call: Call, reports: bool
    ) -> tuple[Array, dict[str, Any] | None]:
        key, traced, guided = self._read(key, param_map, model, guide, call)
        loss, chains = self.svi_loss(key, traced, guided, param_map.get(_CHAINS), reports)
        messages = traced.trace.messages
        state = {name: m["value"] for name, m in messages.items() if m["type"] == "mutable"}
        if self.core.is_persistent:
            state[_CHAINS] = chains
        return loss * _one_or_nan(traced), state or None

    def _read(
        self, rng_key: RawKey, param_map: Params, model: Model, guide: Model, call: Call
    ) -> tuple[RawKey, TracedModel, WeightedInference]:
        if isinstance(guide, _Guide) and guide.objective is self:
            inner = guide.inner
        else:
            inner = self._inside_foreign_guide(guide, call)
        key, model_key = jax.random.split(jax_backend.key(rng_key))
        reader = self.reader_for(model, inner)
        reader.pinned = self.pinned_sites
        traced = reader.assemble(reader.trace_call(call, param_map, seed=model_key))
        inference = self.check_for_svi(traced, inner)
        weights = {} if inner is None else inner.weights_in(param_map)
        return key, traced, WeightedInference(inference, weights)


def _one_or_nan(traced: TracedModel) -> Array:
    """A factor for the loss: 1, or NaN if the batch lies outside its support.

    Under `jit` a batch can't be refused.
    """
    batch = traced.batch
    inside = [batch.model[name].family.contains(x).all() for name, x in batch.visible.items()]
    return jnp.where(jnp.stack(inside).all(), 1.0, jnp.nan)
