"""Objectives under NumPyro's `SVI`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.infer import ELBO

from ebmppl.arrays import Array, Key
from ebmppl.numpyro.host import HOST
from ebmppl.posteriors.base import Guided
from ebmppl.ppl import chain_free_losses, contrastive_losses, losses
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.data import Call
from ebmppl.ppl.guide import Guide
from ebmppl.ppl.host import Model, Params
from ebmppl.ppl.reader import Reader

_CHAINS = "ebmppl_chains"


@dataclass(frozen=True)
class _Guide:
    """Declares the chains as a mutable site, which is the only state that `SVI.init` keeps."""

    objective: NumPyroLoss
    inner: Guide | None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        objective, source = self.objective, self.inner or self.objective._sampler
        if source is None:
            return
        key, reader = HOST.next_key(), Reader(HOST, source._model, has_data=True)
        with HOST.hidden():
            declaration = reader.assemble(reader.record((args, kwargs), seed=key))
        objective._check_for_svi(declaration, self.inner)
        reader.check_rows(declaration)
        objective._pinned = reader.pinned or objective._pinned
        if self.inner is not None:
            self.inner._declared_weights(declaration.batch)
        if objective._is_persistent:
            numpyro.primitives.mutable(_CHAINS, objective._objective.init(key, declaration.batch))


class NumPyroLoss(losses.Loss, ELBO):
    """Any of our objectives as the loss of `SVI`."""

    _host = HOST
    can_infer_discrete = True
    num_particles = 1
    _pinned: set[str] | None = None
    """Found as `SVI` starts, since a compiled step can't look at a bias."""

    def guide(self, guide: Guide | None = None) -> Model:
        """What to give `SVI` beside this objective: `guide`, if any, and any persistent chains."""
        return _Guide(self, self._checked_guide(guide))

    def loss(
        self, rng_key: Key, param_map: Params, model: Model, guide: Model, *args: Any, **kwargs: Any
    ) -> Array:
        if not self._is_persistent:
            full = self.loss_with_mutable_state(rng_key, param_map, model, guide, *args, **kwargs)
            return full["loss"]
        # Only `SVI.evaluate`, which passes no state, gets past the check on the guide to here.
        return self._svi_figure(*self._read(rng_key, param_map, model, guide, (args, kwargs)))

    def loss_with_mutable_state(
        self, rng_key: Key, param_map: Params, model: Model, guide: Model, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        key, declaration, guided = self._read(rng_key, param_map, model, guide, (args, kwargs))
        loss, chains = self._svi_loss(key, declaration, guided, param_map.get(_CHAINS))
        messages = declaration.recording.messages
        state = {name: m["value"] for name, m in messages.items() if m["type"] == "mutable"}
        if self._is_persistent:
            state[_CHAINS] = chains
        return {"loss": loss * _one_or_nan(declaration), "mutable_state": state or None}

    def _read(
        self, rng_key: Key, param_map: Params, model: Model, guide: Model, call: Call
    ) -> tuple[Key, Declaration, Guided]:
        if isinstance(guide, _Guide) and guide.objective is self:
            inner = guide.inner
        else:
            inner = self._inside_foreign_guide(guide, call)
        key, model_key = jax.random.split(HOST.ops.key(rng_key))
        reader = Reader(HOST, model, has_data=True)
        reader.pinned = self._pinned
        declaration = reader.assemble(reader.record(call, param_map, seed=model_key))
        weights = {} if inner is None else inner._weights(param_map)
        return key, declaration, Guided(self._check_for_svi(declaration, inner), weights)


def _one_or_nan(declaration: Declaration) -> Array:
    """Under `jit` a batch can't be refused, so one outside its support makes the loss NaN."""
    batch = declaration.batch
    inside = [batch.model[name].family.contains(x).all() for name, x in batch.visible.items()]
    return jnp.where(jnp.stack(inside).all(), 1.0, jnp.nan)


class ContrastiveDivergence(contrastive_losses.ContrastiveDivergence, NumPyroLoss):
    __doc__ = contrastive_losses.ContrastiveDivergence.__doc__


class PersistentCD(contrastive_losses.PersistentCD, NumPyroLoss):
    __doc__ = contrastive_losses.PersistentCD.__doc__


class FastPersistentCD(contrastive_losses.FastPersistentCD, NumPyroLoss):
    __doc__ = contrastive_losses.FastPersistentCD.__doc__


class ExactLikelihood(losses.ExactLikelihood, NumPyroLoss):
    __doc__ = losses.ExactLikelihood.__doc__


class WakeSleep(losses.WakeSleep, NumPyroLoss):
    __doc__ = losses.WakeSleep.__doc__


class PseudoLikelihood(chain_free_losses.PseudoLikelihood, NumPyroLoss):
    __doc__ = chain_free_losses.PseudoLikelihood.__doc__


class RatioMatching(chain_free_losses.RatioMatching, NumPyroLoss):
    __doc__ = chain_free_losses.RatioMatching.__doc__


class ScoreMatching(chain_free_losses.ScoreMatching, NumPyroLoss):
    __doc__ = chain_free_losses.ScoreMatching.__doc__


class DenoisingScoreMatching(chain_free_losses.DenoisingScoreMatching, NumPyroLoss):
    __doc__ = chain_free_losses.DenoisingScoreMatching.__doc__


class NoiseContrastive(chain_free_losses.NoiseContrastive, NumPyroLoss):
    __doc__ = chain_free_losses.NoiseContrastive.__doc__
