"""An effect handler made of two functions, which can also rebind a module's weights."""

from __future__ import annotations

from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch.overrides import TorchFunctionMode

from ebmppl.arrays import Array, tree_map
from ebmppl.errors import warn
from ebmppl.ppl.host.protocol import FROZEN, Hook, Message


class _Rebinding(TorchFunctionMode):
    """A torch mode that hands each function other tensors in place of some parameters.

    `pyro.module` announces a network's parameters but ignores the values that come back, and the
    network itself is out of a handler's reach.
    """

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack
        self._values: dict[int, tuple[Array, Array]] = {}

    def add(self, parameter: Array, value: Array) -> None:
        if not self._values:  # a mode slows every call, so most models never enter it
            self._stack.enter_context(self)
        self._values[id(parameter)] = parameter, value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        args, kwargs = tree_map(lambda x: self._values.get(id(x), (x, x))[1], call)
        return func(*args, **kwargs)


_REBINDING: ContextVar[_Rebinding | None] = ContextVar("ebmppl_rebinding", default=None)


class Intercept(Messenger):
    """A handler that calls `before` and `after` on each message, and rebinds modules' weights.

    The outermost one in use holds the rebinding, since torch's modes must nest.
    """

    def __init__(self, before: Hook, after: Hook) -> None:
        super().__init__()
        self._process_message, self._after = before, after
        self._stack = ExitStack()

    def __enter__(self) -> Any:
        if _REBINDING.get() is None:
            self._stack.callback(_REBINDING.reset, _REBINDING.set(_Rebinding(self._stack)))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()
        super().__exit__(*exception)

    def _postprocess_message(self, message: Message) -> None:
        self._after(message)
        declared, rebinding = declared_value(message), _REBINDING.get()
        if isinstance(declared, torch.nn.Parameter) and declared is not message["value"]:
            assert rebinding is not None
            _warn_if_another_networks(message["name"], message["value"], declared)
            rebinding.add(declared, message["value"])


def _warn_if_another_networks(name: str, value: Array, declared: Array) -> None:
    is_stored = isinstance(value, torch.nn.Parameter) and pyro.get_param_store().param_name(value)
    if is_stored and not torch.equal(value.to(declared), declared.data):
        warn(
            f"Pyro's param store holds another network's weights under the name "
            f"{name.partition('$$$')[0]!r}, and they are used and trained in place of this one's. "
            "Call pyro.clear_param_store() first, or give this network another name."
        )


def declared_value(message: Message) -> Any:
    """A param's initial value as it was declared: a tensor, a function, or None."""
    is_param = message["type"] in ("param", FROZEN)
    return message["args"][1] if is_param and len(message["args"]) > 1 else None
