"""Objectives under Pyro's `SVI`."""

from __future__ import annotations

from typing import Any

import torch

from ebmppl.arrays import Array
from ebmppl.posteriors.base import WeightedInference
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.protocol import Message, Model
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_data
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.objectives import BoundObjective
from ebmppl.pyro import store
from ebmppl.pyro.host import HOST


class _Guide:
    """Holds what one `SVI` carries between steps. In the param store, chains would be optimized."""

    def __init__(self, objective: PyroObjective, inner: BoundGuide | None) -> None:
        self.objective, self.inner = objective, inner
        self.chains: Any = None
        self._reader: ModelReader | None = None
        self._seen: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """The objective does the inner guide's work, so there is nothing to draw."""

    def read(self, model: Model, call: Call) -> tuple[TracedModel, WeightedInference]:
        is_first = self._reader is None or self._reader.model is not model
        reader = (
            ModelReader(HOST, model, has_data=True)
            if self._reader is None or is_first
            else self._reader
        )
        with HOST.intercept(self._through_store, lambda message: None):
            trace = reader.record(call, seed=None)
        traced = reader.assemble(trace)
        if is_first:
            self._inference = self.objective.check_for_svi(traced, self.inner)
            reader.check_rows(traced)
        else:
            check_data(trace)
        self._reader = reader
        weights = {} if self.inner is None else self.inner.declared_weights(traced.batch)
        return traced, WeightedInference(self._inference, weights)

    def _through_store(self, message: Message) -> None:
        if message["type"] == "param":
            message["value"] = store.from_the_first_step(message, self._seen)


class PyroObjective(BoundObjective):
    """Any of our objectives as the loss of `SVI`."""

    host = HOST
    _spare_guide: _Guide | None = None

    def guide(self, guide: BoundGuide | None = None) -> Model:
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
        (traced, guided), key = holder.read(model, (args, kwargs)), HOST.ops.key(None)
        if not torch.is_grad_enabled():
            return self.svi_metric(key, traced, guided)
        if holder.chains is None:
            holder.chains = self.core.init(key, traced.batch)
        loss, holder.chains = self.svi_loss(key, traced, guided, holder.chains)
        return loss

    def _holder(self, guide: Model, call: Call) -> _Guide:
        if isinstance(guide, _Guide) and guide.objective is self:
            return guide
        inner = self._inside_foreign_guide(guide, call)
        if self._spare_guide is None or self._spare_guide.inner is not inner:
            self._spare_guide = _Guide(self, inner)
        return self._spare_guide
