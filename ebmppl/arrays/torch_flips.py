"""Compute x @ matrix on the CPU from the last product and the rows of the units that have flipped.

Adding whole rows is no faster than a dense product, because they come from a distant cache. So the
matrix is cut into strips that stay in a near one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from ebmppl.arrays.base import Array, Shape
from ebmppl.internals import of_pyro

_WIDTH = 64
_MAX_INDICES = 2**20
_MAX_FLIPPED = 0.35
_MIN_ENTRIES = 2**16
_MIN_WORK = 10**7
"""The least work in a dense product, for each thread, at which finding the flips pays."""
_MAX_AGE, _MAX_WEIGHT = 50, 30
"""The most updates before a product is taken afresh, and the largest weight allowed.

They keep rounding error from building up, and huge terms from cancelling.
"""


def flip_products(matrix: Array) -> FlipProducts | None:
    """A shortcut for products with `matrix`, or None if the matrix or the CPU doesn't suit one."""
    is_fit = (
        matrix.ndim == 2
        and matrix.numel() >= _MIN_ENTRIES
        and not (matrix.requires_grad or matrix.is_inference())
    )
    has_kernel = matrix.dtype == torch.float32 and "AVX" in torch.backends.cpu.get_cpu_capability()
    if is_fit and has_kernel and matrix.is_cpu and matrix.abs().max() <= _MAX_WEIGHT:
        return FlipProducts(matrix)
    return None


class _Last(NamedTuple):
    """The latest states and their product, with the number of updates since a dense product."""

    states: np.ndarray
    product: Array
    age: int


class FlipProducts:
    """A `Shortcut` that updates the last product by the units that have flipped since.

    It is right for any series of calls, and quick if each is like the last.
    """

    def __init__(self, matrix: Array) -> None:
        self._matrix, self._version = matrix, of_pyro.version_of(matrix)
        self._last: dict[tuple[bool, Shape], _Last] = {}
        self._strips: dict[bool, Array] = {}

    def __call__(self, x: Array, matrix: Array, transposed: bool) -> Array | None:
        work = x.numel() // x.shape[-1] * matrix.numel()
        is_worthwhile = work >= _MIN_WORK * torch.get_num_threads() and x.numel() < 2**30
        is_same = matrix is self._matrix and of_pyro.version_of(matrix) == self._version
        if not (is_same and is_worthwhile) or (states := _states(x)) is None:
            return None
        last = self._last.get(key := (transposed, states.shape))
        if last is None or (new := self._updated(last, states, transposed)) is None:
            product = x.reshape(states.shape) @ (matrix.mT if transposed else matrix)
            new = _Last(states, product, 0)
        self._last[key] = new
        return new.product.reshape((*x.shape[:-1], -1))

    def _updated(self, last: _Last, states: np.ndarray, transposed: bool) -> _Last | None:
        """Update the last product to `states`, or return None if a dense product is due."""
        changes, width = (states - last.states).ravel(), states.shape[1]
        places = np.flatnonzero(changes != 0)
        if last.age >= _MAX_AGE or len(places) > _MAX_FLIPPED * len(changes):
            return None
        starts = np.searchsorted(places, np.arange(0, len(changes), width)).astype(np.int32)
        rows, weights = (places % width).astype(np.int32), changes[places].astype(np.float32)
        parts = self._strips_of(transposed).split(max(1, _MAX_INDICES // max(len(rows), 1)))
        sums = [_sums(part, rows, starts, weights) for part in parts]
        joined = (sums[0] if len(sums) == 1 else torch.cat(sums)).transpose(0, 1).flatten(1)
        return _Last(states, last.product + joined[:, : last.product.shape[1]], last.age + 1)

    def _strips_of(self, transposed: bool) -> Array:
        """The matrix cut into strips, shaped (strips, rows, width), with the last one padded."""
        if transposed not in self._strips:
            matrix = self._matrix.mT if transposed else self._matrix
            strips = matrix.new_zeros((math.ceil(matrix.shape[1] / _WIDTH), len(matrix), _WIDTH))
            for strip, columns in zip(strips, matrix.split(_WIDTH, dim=1), strict=True):
                strip[:, : columns.shape[1]] = columns
            self._strips[transposed] = strips
        return self._strips[transposed]


def _states(x: Array) -> np.ndarray | None:
    """The rows of `x` as bytes, or None unless it is plain data and holds only −1, 0 and 1."""
    try:
        values = x.numpy().reshape(-1, x.shape[-1])
    except RuntimeError:  # it carries a gradient, or is being mapped over
        return None
    ups, downs = values == 1, values == -1
    return ups.view(np.int8) - downs.view(np.int8) if (ups | downs | (values == 0)).all() else None


def _sums(strips: Array, rows: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> Array:
    """The weighted sums of each strip's `rows`, from each of the `starts` to the next."""
    count, height, _ = strips.shape
    each = np.arange(count, dtype=np.int32)[:, None]
    sums = torch.nn.functional.embedding_bag(
        torch.from_numpy((rows + height * each).ravel()),
        strips.view(-1, _WIDTH),
        torch.from_numpy((starts + len(rows) * each).ravel()),
        mode="sum",
        per_sample_weights=torch.from_numpy(np.tile(weights, count)),
    )
    return sums.view(count, len(starts), _WIDTH)
