"""A caller's arrays, whatever library they come from, as NumPy arrays and as a model's call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from ebmppl.arrays import to_numpy

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments for a model."""
Argument: TypeAlias = int | str
"""The position or the keyword of one of a model's arguments."""

_INT32 = np.iinfo(np.int32)


def as_call(batch: Any) -> Call:
    """The arguments for a model: a tuple is positional, a dict named, and an array stands alone."""
    if isinstance(batch, dict):
        return (), batch
    return (batch if isinstance(batch, tuple) else (batch,)), {}


def arguments(call: Call) -> dict[Argument, Any]:
    """The arguments of a call, by position or keyword."""
    return dict([*enumerate(call[0]), *call[1].items()])


def with_arguments(batch: Any, new: Mapping[Argument, Any]) -> Any:
    """A batch of the same form (array, tuple or dict), with the entries in `new` replaced."""
    if isinstance(batch, dict):
        return {name: new.get(name, x) for name, x in batch.items()}
    if isinstance(batch, tuple):
        return tuple(new.get(i, x) for i, x in enumerate(batch))
    return new.get(0, batch)


def one_array(data: Any, user: str) -> np.ndarray:
    """Convert data that must be a single array. `user` names the function that needs that."""
    if isinstance(data, tuple | Mapping):
        raise TypeError(f"{user} takes one array of rows, with no labels or covariates beside it.")
    return as_numpy(data, "data")


def as_numpy(x: Any, what: str) -> np.ndarray:
    """Convert to a real or bool array that both hosts take without loss.

    Missing entries become NaN. `what` names the array in errors.
    """
    array = _unwrapped(x, what)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} must hold real numbers or bools, but it is a {type(x).__name__} of dtype "
            f"{array.dtype}. Pass a NumPy, pandas, torch or JAX array, with labels one-hot encoded."
        )
    if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
        fits = array.size == 0 or _INT32.min <= array.min() <= array.max() <= _INT32.max
        if not fits:  # JAX would wrap them around
            return array.astype(np.float64)
        if array.dtype.kind == "u":  # torch can't compute with them
            return array.astype(np.int32)
    if array.dtype.itemsize > 8:
        return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _unwrapped(x: Any, what: str) -> np.ndarray:
    if scipy.sparse.issparse(x):
        return x.toarray()
    if np.ma.is_masked(x):
        return np.ma.filled(x.astype(np.float64), np.nan)
    try:
        array = to_numpy(x)
    except ValueError as error:
        raise ValueError(
            f"{what} has rows of unequal length. Pass a rectangular array, or a tuple of "
            "arrays for several arguments."
        ) from error
    if array.dtype == object and hasattr(x, "iloc"):  # pandas, with mixed or nullable columns
        kinds = {dtype.kind for dtype in (x.dtypes if x.ndim == 2 else [x.dtype])}
        if kinds <= set("biuf"):
            return x.to_numpy(dtype=np.float64, na_value=np.nan)
    return array
