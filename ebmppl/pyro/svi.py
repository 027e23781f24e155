"""Objectives under Pyro's `SVI`."""

from __future__ import annotations

from typing import Any

import torch

from ebmppl.arrays import Array
from ebmppl.posteriors.base import WeightedInference
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.host.placement import placed_method
from ebmppl.ppl.host.protocol import Message, Model
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_whole_data
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.objectives import BoundObjective
from ebmppl.pyro import store
from ebmppl.pyro.host import HOST


class _Guide:
    """The guide given to `SVI`, which holds what one run carries between steps.

    In the param store, the chains would be optimized.
    """

    def __init__(self, objective: PyroObjective, inner: BoundGuide | None) -> None:
        self.objective, self.inner = objective, inner
        self.chains: Any = None
        self._reader: ModelReader | None = None
        self._seen: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Draw nothing, since the objective does the inner guide's work."""

    def read(self, model: Model, call: Call) -> tuple[TracedModel, WeightedInference]:
        """Trace the model on a batch and check it. Return it, with the inference to use."""
        is_first = self._reader is None or self._reader.model is not model
        reader = (
            self.objective.reader_for(model, self.inner)
            if self._reader is None or is_first
            else self._reader
        )
        with HOST.intercept(self._through_store, lambda message: None):
            trace = reader.trace_call(call, seed=None)
        traced = reader.assemble(trace)
        if is_first:
            self._inference = self.objective.check_for_svi(traced, self.inner)
            reader.check_rows(traced)
        else:
            check_whole_data(trace, "SVI")
        self._reader = reader
        weights = {} if self.inner is None else self.inner.declared_weights(traced.batch)
        return traced, WeightedInference(self._inference, weights)

    def _through_store(self, message: Message) -> None:
        if message["type"] == "param":
            message["value"] = store.from_the_first_step(message, self._seen)


class PyroObjective(BoundObjective):
    """An ebmppl objective as the loss of Pyro's `SVI`."""

    host = HOST
    _spare_guide: _Guide | None = None
    _foreign_guide: Model | None = None

    def guide(self, guide: Model | None = None) -> Model:
        """Make the guide to give `SVI`, which holds `guide`, if any, and any persistent chains."""
        return _Guide(self, as_guide(HOST, guide))

    @placed_method
    def differentiable_loss(
        self, model: Model, guide: Model | None, *args: Any, **kwargs: Any
    ) -> Array:
        """The loss of a batch, summed over its rows, for a torch optimizer to descend.

        `guide` is what `self.guide()` gave, or any guide, or None. Each call advances the chains.
        A contrastive loss is the free energy of the rows less that of the chains.
        """
        if not self._has_made(guide) and (
            self._spare_guide is None or guide != self._foreign_guide
        ):
            self._spare_guide, self._foreign_guide = _Guide(self, as_guide(HOST, guide)), guide
        holder: Any = guide if self._has_made(guide) else self._spare_guide
        return self._loss(model, holder, (args, kwargs), reports=False)

    @placed_method
    def __call__(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Array:
        """Compute the differentiable loss, and advance any chains.

        Without gradients, as in `evaluate_loss`, it returns a value to report, and no chain moves.
        """
        call = args, kwargs
        return self._loss(model, self._holder(guide, call), call, reports=True)

    def _loss(self, model: Model, holder: _Guide, call: Call, reports: bool) -> Array:
        if torch.jit.is_tracing():
            raise ValueError(
                f"{type(self).__name__} can't be traced by torch.jit, which would freeze its "
                "chains and its random numbers. Call it as it is."
            )
        (traced, guided), key = holder.read(model, call), HOST.ops.key(None)
        if not torch.is_grad_enabled():
            return self.svi_report(key, traced, guided)
        if holder.chains is None:
            holder.chains = self.core.init(key, traced.batch)
        loss, holder.chains = self.svi_loss(key, traced, guided, holder.chains, reports)
        return loss

    def _has_made(self, guide: Model | None) -> bool:
        return isinstance(guide, _Guide) and guide.objective is self

    def _holder(self, guide: Model, call: Call) -> _Guide:
        """The `_Guide` that holds this run's state: the one given, or else a spare one."""
        if isinstance(guide, _Guide) and guide.objective is self:
            return guide
        if self._spare_guide is None or guide != self._foreign_guide or self.core.is_persistent:
            inner = self._inside_foreign_guide(guide, call)
            self._spare_guide, self._foreign_guide = _Guide(self, inner), guide
        return self._spare_guide
