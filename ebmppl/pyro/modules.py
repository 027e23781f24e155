"""A caller's torch modules: their weights, and the state that they change as they run."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.nn import PyroModule
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ebmppl.arrays import Array, Shape, torch_backend
from ebmppl.arrays.turns import Turn
from ebmppl.posteriors.base import Weights
from ebmppl.ppl.host.protocol import Message
from ebmppl.pyro.handlers import declared_value
from ebmppl.storage import digest

_UNCONSTRAINED = "_unconstrained"
"""The end of the name under which a `PyroModule` holds a param that has a constraint."""

_COPIED = WeakIdKeyDictionary()
"""For each parameter of which `fit` has trained a copy, the digest of its values at the time."""


def note_copied(messages: Iterable[Message]) -> None:
    for x in map(declared_value, messages):
        if isinstance(x, torch.nn.Parameter):
            _COPIED[x] = digest(x)


def was_left_behind(message: Message, value: Any) -> bool:
    declared = declared_value(message)
    is_noted = isinstance(declared, torch.nn.Parameter) and declared in _COPIED
    return is_noted and torch_backend.is_concrete(value) and digest(value) == _COPIED[declared]


def weight_shapes(module: Any) -> dict[str, Shape]:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch module, but it is {module!r:.80}.")
    learned = ((name, x) for name, x in module.named_parameters() if x.requires_grad)
    return {name.removesuffix(_UNCONSTRAINED): tuple(x.shape) for name, x in learned}


@torch.no_grad()
def with_weights(module: torch.nn.Module, weights: Weights) -> torch.nn.Module:
    for name, x in module.named_parameters():
        if (public := name.removesuffix(_UNCONSTRAINED)) in weights:
            path, _, attribute = public.rpartition(".")
            owner, value = module.get_submodule(path), torch_backend.asarray(weights[public], x)
            if public != name and isinstance(owner, PyroModule):
                setattr(owner, attribute, value)
            else:
                x.copy_(value)
            _COPIED.pop(x, None)
    return module


class _Buffers:
    """The buffers of each module that runs in training mode, as they were before it did."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._before: dict[torch.nn.Module, list[tuple[Array, Array]]] = {}

    def note(self, module: torch.nn.Module, inputs: Any) -> None:
        is_new = module.training and module not in self._before
        if is_new and threading.get_ident() == self._thread:
            buffers = filter(torch_backend.is_concrete, module.buffers(recurse=False))
            self._before[module] = [(x, x.clone()) for x in buffers if x.layout == torch.strided]

    def changed(self) -> list[str]:
        pairs = ((module, *x) for module, own in self._before.items() for x in own)
        moved = [module for module, x, old in pairs if not _is_same(x, old)]
        return list(dict.fromkeys(type(module).__name__.lstrip("_") for module in moved))

    def undo(self) -> None:
        for x, old in (pair for own in self._before.values() for pair in own):
            x.data.copy_(old)  # unseen by a backward pass that has kept it


def _is_same(x: Array, old: Array) -> bool:
    return bool(((x == old) | (old != old)).all())


@contextmanager
def watching_state() -> Iterator[_Buffers]:
    buffers = _Buffers()
    with Turn(), register_module_forward_pre_hook(buffers.note):
        yield buffers
