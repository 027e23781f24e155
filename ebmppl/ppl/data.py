"""A caller's data, whatever library it comes from, as NumPy arrays that share their rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from ebmppl.arrays import backend, tree_leaves, tree_map

BLOCK_ROWS = 2000
"""The most rows that are checked, scored or encoded at once."""

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Dataset:
    """An array, or a tuple or dict of them, in which None may stand for an argument."""

    arrays: Any

    @classmethod
    def of(cls, data: Any, what: str = "data") -> Dataset:
        def entry(key: int | str, x: Any) -> np.ndarray | None:
            return None if x is None else as_numpy(x, f"{what}[{key!r}]")

        arrays: Any
        if isinstance(data, tuple):
            arrays = tuple(entry(i, x) for i, x in enumerate(data))
        elif isinstance(data, Mapping):
            arrays = {name: entry(name, x) for name, x in data.items()}
        else:
            arrays = as_numpy(data, what)
        shapes = [x.shape for x in tree_leaves(arrays)]
        if not shapes or any(not shape or not shape[0] for shape in shapes):
            raise ValueError(
                f"{what} has no rows: the shapes of its arrays are {shapes}. Each needs a leading "
                "axis of at least one row; fix other arguments with functools.partial."
            )
        if len({shape[0] for shape in shapes}) > 1:
            raise ValueError(
                f"The arrays in {what} must have the same number of rows, but their shapes are "
                f"{shapes}. Fix arguments that have no rows with functools.partial."
            )
        return cls(arrays)

    def __len__(self) -> int:
        return len(tree_leaves(self.arrays)[0])

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        return tree_map(lambda x: x[rows], self.arrays)

    def blocks(self, size: int = BLOCK_ROWS) -> Iterator[tuple[int, Any]]:
        """Yield the number of each block's first row, and the block."""
        for first in range(0, len(self), size):
            yield first, self[first : first + size]


def as_call(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for a model: a tuple is positional, a dict named, and an array stands alone."""
    if isinstance(batch, dict):
        return (), batch
    return (batch if isinstance(batch, tuple) else (batch,)), {}


def one_array(data: Any, user: str) -> np.ndarray:
    if isinstance(data, tuple | Mapping):
        raise TypeError(f"{user} takes one array of rows, with no labels or covariates beside it.")
    return as_numpy(data, "data")


def as_numpy(x: Any, what: str) -> np.ndarray:
    """A real or bool array that both hosts take without loss. Missing entries become NaN."""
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
        raise TypeError(f"{what} is a sparse matrix. Pass a dense one: .toarray().")
    if np.ma.is_masked(x):
        return np.ma.filled(x.astype(np.float64), np.nan)
    if hasattr(x, "detach"):
        return backend(x).to_numpy(x)
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{what} has rows of unequal length. Pass a rectangular array.") from error
    if array.dtype == object and hasattr(x, "iloc"):  # pandas, with mixed or nullable columns
        kinds = {dtype.kind for dtype in (x.dtypes if x.ndim == 2 else [x.dtype])}
        if kinds <= set("biuf"):
            return x.to_numpy(dtype=np.float64, na_value=np.nan)
    return array
