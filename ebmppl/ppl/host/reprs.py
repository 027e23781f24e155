"""Show an object as the call that made it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


class ShownAsCalled:
    """A mixin whose repr shows the constructor's arguments, less those at their defaults."""

    _arguments = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _noting_arguments(cls.__init__)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"


def shown(x: Any) -> str:
    """A short text for an argument: a function's name, an array's shape, a long list's length."""
    if inspect.isfunction(x):
        return x.__name__
    if getattr(x, "ndim", 0):
        return f"<array {tuple(x.shape)}>"
    text = repr(x)
    is_container = isinstance(x, dict | list | tuple)
    return f"<{type(x).__name__} of {len(x)}>" if is_container and len(text) > 40 else text


def _noting_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor so that it keeps its arguments for the repr.

    The outermost constructor ends last, so its arguments are those that stay.
    """
    signature = inspect.signature(init)

    @functools.wraps(init)
    def noting(self: ShownAsCalled, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        parts = []
        for name, x in list(signature.bind(self, *args, **kwargs).arguments.items())[1:]:
            default = signature.parameters[name].default
            if default is inspect.Parameter.empty:
                parts.append(shown(x))
            elif shown(x) != shown(default):
                parts.append(f"{name}={shown(x)}")
        self._arguments = ", ".join(parts)

    return noting
