"""Pyro's `SVI` trains only what is in the param store, so bound values go there to start from."""

from __future__ import annotations

import pyro
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ebmppl.arrays import Array
from ebmppl.ppl.host.protocol import Message
from ebmppl.pyro.handlers import declared_value

_STARTS = WeakIdKeyDictionary()
"""For each of the store's leaves that began as a bound value, that value."""


def from_the_first_step(message: Message, seen: set[str]) -> Array:
    """The stored value, which starts again from the message's unless its name has been `seen`."""
    name, value = message["name"], message["value"]
    leaf = getattr(value, "unconstrained", lambda: None)()
    is_stored = leaf is not None and pyro.get_param_store().param_name(leaf) == name
    restarts = name not in seen and not is_stored
    seen.add(name)
    return _stored(message, value, restarts)


def continued(message: Message, value: Array) -> Array:
    """The stored value, which starts again from `value` unless that is where it began."""
    store, name = pyro.get_param_store(), message["name"]
    start = _STARTS.get(store[name].unconstrained()) if name in store else None
    return _stored(message, value, start is not value and not _is_equal(start, value))


def _is_equal(start: Array | None, value: Array) -> bool:
    return start is not None and start.shape == value.shape and torch.equal(start, value)


def _stored(message: Message, value: Array, restarts: bool) -> Array:
    store, name = pyro.get_param_store(), message["name"]
    if restarts and name in store:
        del store[name]
    if name not in store:
        is_module_weight = isinstance(value, torch.nn.Parameter) and value is declared_value(
            message
        )
        start = value if is_module_weight else value.detach().clone()
        leaf = store.setdefault(name, start, message["kwargs"]["constraint"]).unconstrained()
        if not is_module_weight:
            _STARTS[leaf] = value
    return store[name]
