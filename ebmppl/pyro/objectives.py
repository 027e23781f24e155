"""Objectives under Pyro's `SVI`."""

from __future__ import annotations

from typing import Any

import torch

from ebmppl.arrays import Array
from ebmppl.posteriors.base import Guided
from ebmppl.ppl import chain_free_losses, contrastive_losses, losses
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data
from ebmppl.ppl.data import Call
from ebmppl.ppl.guide import Guide
from ebmppl.ppl.host import Message, Model
from ebmppl.ppl.reader import Reader
from ebmppl.pyro import store
from ebmppl.pyro.host import HOST


class _Guide:
    """Holds what one `SVI` carries between steps. In the param store, chains would be optimized."""

    def __init__(self, objective: PyroLoss, inner: Guide | None) -> None:
        self.objective, self.inner = objective, inner
        self.chains: Any = None
        self._reader: Reader | None = None
        self._seen: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """The objective does the inner guide's work, so there is nothing to draw."""

    def read(self, model: Model, call: Call) -> tuple[Declaration, Guided]:
        is_first = self._reader is None or self._reader.model is not model
        reader = (
            Reader(HOST, model, has_data=True) if self._reader is None or is_first else self._reader
        )
        with HOST.intercept(self._through_store, lambda message: None):
            recording = reader.record(call, seed=None)
        declaration = reader.assemble(recording)
        if is_first:
            self._inference = self.objective._check_for_svi(declaration, self.inner)
            reader.check_rows(declaration)
        else:
            check_data(recording)
        self._reader = reader
        weights = {} if self.inner is None else self.inner._declared_weights(declaration.batch)
        return declaration, Guided(self._inference, weights)

    def _through_store(self, message: Message) -> None:
        if message["type"] == "param":
            message["value"] = store.from_the_first_step(message, self._seen)


class PyroLoss(losses.Loss):
    """Any of our objectives as the loss of `SVI`."""

    _host = HOST
    _spare_guide: _Guide | None = None

    def guide(self, guide: Guide | None = None) -> Model:
        """What to give `SVI` beside this objective: `guide`, if any, and any persistent chains."""
        return _Guide(self, self._checked_guide(guide))

    def __call__(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Array:
        """The loss, with its gradient. Without gradients, as in `evaluate_loss`, no chain moves."""
        if torch.jit.is_tracing():
            raise ValueError(
                f"{type(self).__name__} can't be traced by torch.jit, which would freeze its "
                "chains and its random numbers. Call it as it is."
            )
        holder = self._holder(guide, (args, kwargs))
        (declaration, guided), key = holder.read(model, (args, kwargs)), HOST.ops.key(None)
        if not torch.is_grad_enabled():
            return self._svi_figure(key, declaration, guided)
        if holder.chains is None:
            holder.chains = self._objective.init(key, declaration.batch)
        loss, holder.chains = self._svi_loss(key, declaration, guided, holder.chains)
        return loss

    def _holder(self, guide: Model, call: Call) -> _Guide:
        if isinstance(guide, _Guide) and guide.objective is self:
            return guide
        inner = self._inside_foreign_guide(guide, call)
        if self._spare_guide is None or self._spare_guide.inner is not inner:
            self._spare_guide = _Guide(self, inner)
        return self._spare_guide


class ContrastiveDivergence(contrastive_losses.ContrastiveDivergence, PyroLoss):
    __doc__ = contrastive_losses.ContrastiveDivergence.__doc__


class PersistentCD(contrastive_losses.PersistentCD, PyroLoss):
    __doc__ = contrastive_losses.PersistentCD.__doc__


class FastPersistentCD(contrastive_losses.FastPersistentCD, PyroLoss):
    __doc__ = contrastive_losses.FastPersistentCD.__doc__


class ExactLikelihood(losses.ExactLikelihood, PyroLoss):
    __doc__ = losses.ExactLikelihood.__doc__


class WakeSleep(losses.WakeSleep, PyroLoss):
    __doc__ = losses.WakeSleep.__doc__


class PseudoLikelihood(chain_free_losses.PseudoLikelihood, PyroLoss):
    __doc__ = chain_free_losses.PseudoLikelihood.__doc__


class RatioMatching(chain_free_losses.RatioMatching, PyroLoss):
    __doc__ = chain_free_losses.RatioMatching.__doc__


class ScoreMatching(chain_free_losses.ScoreMatching, PyroLoss):
    __doc__ = chain_free_losses.ScoreMatching.__doc__


class DenoisingScoreMatching(chain_free_losses.DenoisingScoreMatching, PyroLoss):
    __doc__ = chain_free_losses.DenoisingScoreMatching.__doc__


class NoiseContrastive(chain_free_losses.NoiseContrastive, PyroLoss):
    __doc__ = chain_free_losses.NoiseContrastive.__doc__
