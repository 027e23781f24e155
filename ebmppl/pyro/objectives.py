"""Objectives under Pyro's `SVI`."""

from __future__ import annotations

from typing import Any

import pyro
import torch

from ebmppl.arrays import Array
from ebmppl.ppl import losses
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data
from ebmppl.ppl.host import Message, Model
from ebmppl.ppl.reader import Call, Reader
from ebmppl.pyro.handlers import declared_value
from ebmppl.pyro.host import HOST


class _Guide:
    """Holds what one `SVI` carries between steps. In the param store, chains would be optimized."""

    def __init__(self, objective: PyroLoss) -> None:
        self.objective = objective
        self.chains: Any = None
        self._reader: Reader | None = None
        self._stored: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """The objective sums the hidden layers out, so there is nothing to draw."""

    def read(self, model: Model, call: Call) -> Declaration:
        is_first = self._reader is None or self._reader.model is not model
        reader = (
            Reader(HOST, model, has_data=True) if self._reader is None or is_first else self._reader
        )
        with HOST.intercept(self._through_store, lambda message: None):
            recording = reader.record(call, seed=None)
        declaration = reader.assemble(recording)
        if is_first:
            self.objective._check(declaration)
            reader.check_rows(declaration)
        else:
            check_data(recording)
        self._reader = reader
        return declaration

    def _through_store(self, message: Message) -> None:
        """`SVI` trains only what is in the store, so a bound value goes there to start from."""
        if message["type"] != "param":
            return
        name, value, store = message["name"], message["value"], pyro.get_param_store()
        is_new = name not in store or (name not in self._stored and not _is_from_store(value, name))
        if is_new:
            if name in store:
                del store[name]
            is_module_weight = isinstance(value, torch.nn.Parameter) and value is declared_value(
                message
            )
            start = value if is_module_weight else value.detach().clone()
            store.setdefault(name, start, message["kwargs"]["constraint"])
        self._stored.add(name)
        message["value"] = store[name]


def _is_from_store(value: Array, name: str) -> bool:
    leaf = getattr(value, "unconstrained", lambda: None)()
    return leaf is not None and pyro.get_param_store().param_name(leaf) == name


class PyroLoss(losses.Loss):
    """Any of our objectives as the loss of `SVI`."""

    host = HOST
    _spare_guide: _Guide | None = None

    def guide(self) -> Model:
        """The guide to give `SVI` beside this objective. It holds any persistent chains."""
        return _Guide(self)

    def __call__(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Array:
        """The loss, with its gradient. Without gradients, as in `evaluate_loss`, no chain moves."""
        if torch.jit.is_tracing():
            raise ValueError(
                f"{type(self).__name__} can't be traced by torch.jit, which would freeze its "
                "chains and its random numbers. Call it as it is."
            )
        holder = self._holder(guide, (args, kwargs))
        declaration, key = holder.read(model, (args, kwargs)), HOST.ops.key(None)
        if not torch.is_grad_enabled():
            return self._svi_figure(key, declaration)
        if holder.chains is None:
            holder.chains = self._objective.init(key, declaration.batch)
        loss, holder.chains = self._svi_loss(key, declaration, holder.chains)
        return loss

    def _holder(self, guide: Model, call: Call) -> _Guide:
        if isinstance(guide, _Guide) and guide.objective is self:
            return guide
        self._check_foreign_guide(guide, call)
        self._spare_guide = self._spare_guide or _Guide(self)
        return self._spare_guide


class ContrastiveDivergence(losses.ContrastiveDivergence, PyroLoss):
    __doc__ = losses.ContrastiveDivergence.__doc__


class PersistentCD(losses.PersistentCD, PyroLoss):
    __doc__ = losses.PersistentCD.__doc__


class FastPersistentCD(losses.FastPersistentCD, PyroLoss):
    __doc__ = losses.FastPersistentCD.__doc__


class ExactLikelihood(losses.ExactLikelihood, PyroLoss):
    __doc__ = losses.ExactLikelihood.__doc__
