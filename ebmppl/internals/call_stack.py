"""A look at the call stack, for what a host's `SVI` and `MCMC` tell their parts in no other way."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any


def running(*functions: Any) -> FrameType | None:
    """The innermost call of any of these functions that this thread is in."""
    frame, codes = inspect.currentframe(), [fn.__code__ for fn in functions]
    while frame and frame.f_code not in codes:
        frame = frame.f_back
    return frame


def call_within(kind: type) -> tuple[Any, tuple[Any, Any]] | None:
    """The model and its arguments, in the innermost method of a `kind` that was given them."""
    frame = inspect.currentframe()
    while frame:
        names = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        if {"self", "model", "args", "kwargs"} <= names:
            own = frame.f_locals
            if isinstance(own.get("self"), kind):
                return own["model"], (own["args"], own["kwargs"])
        frame = frame.f_back
    return None
