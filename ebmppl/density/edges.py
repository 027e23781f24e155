"""Sparse matrices with a fixed pattern, multiplied in time proportional to their entries."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ebmppl.arrays import Array, backend
from ebmppl.density.operators import Operator

_MAX_UNROLLED = 8


@dataclass(frozen=True, eq=False)
class Gather:
    """The map  y[output] += weight[edge] · x[input],  as gathers alone, since scatters are slow.

    Outputs of like degree share a table shaped (degree, outputs), so padding at most doubles the
    work, even on a star.
    """

    tables: tuple[tuple[np.ndarray, np.ndarray], ...]
    """The inputs and the edges of each table. Padding has the edge -1."""
    order: np.ndarray | None
    """Where each output lies among the tables' columns, if there are several tables."""

    @classmethod
    def of(cls, outputs: np.ndarray, inputs: np.ndarray, edges: np.ndarray, size: int) -> Gather:
        by_output = np.argsort(outputs, kind="stable")
        inputs, edges = np.append(inputs[by_output], 0), np.append(edges[by_output], -1)
        degrees = np.bincount(outputs, minlength=size)
        firsts = np.cumsum(degrees) - degrees
        is_even = degrees.max() * size <= 2 * len(outputs) + size
        classes = np.zeros(size) if is_even else np.ceil(np.log2(np.maximum(degrees, 1)))
        members = [np.flatnonzero(classes == c) for c in np.unique(classes)]
        tables = []
        for chosen in members:
            ranks = np.arange(max(degrees[chosen].max(), 1))[:, None]
            places = np.where(ranks < degrees[chosen], firsts[chosen] + ranks, -1)
            tables.append((inputs[places], edges[places]))
        return cls(tuple(tables), None if is_even else np.argsort(np.concatenate(members)))

    def __call__(self, weights: Array, x: Array) -> Array:
        ops = backend(x)
        padded = ops.xp.concat([ops.xp.zeros_like(weights[..., :1]), weights], axis=-1)

        def product(inputs: np.ndarray, edges: np.ndarray) -> Array:
            return ops.take(padded, edges + 1) * ops.take(x, inputs)

        parts = [
            product(inputs, edges).sum(-2)
            if len(inputs) > _MAX_UNROLLED
            else functools.reduce(ops.xp.add, map(product, inputs, edges))
            for inputs, edges in self.tables
        ]
        if self.order is None:
            return parts[0]
        return ops.take(ops.xp.concat(parts, axis=-1), self.order)


class Pattern(Operator):
    """Where the entries of a sparse matrix lie. Entries that coincide add up.

    Patterns compare by content, so an equal one shares compiled code and cached tables.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows.astype(np.int64), columns.astype(np.int64), shape
        self._key = shape, self.rows.tobytes(), self.columns.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self.rows)

    def times(self, weights: Array, x: Array, transposed: bool = False) -> Array:
        return _product(self, transposed)(weights, x)

    def dense(self, weights: Array) -> Array:
        return _spread(self)(weights, backend(weights).xp.ones_like(weights[:1])).reshape(
            self.shape
        )


@functools.lru_cache(maxsize=32)
def _product(pattern: Pattern, transposed: bool) -> Gather:
    ends, size = (pattern.columns, pattern.rows), pattern.shape[0 if transposed else 1]
    outputs, inputs = ends[::-1] if transposed else ends
    return Gather.of(outputs, inputs, np.arange(len(pattern)), size)


@functools.lru_cache(maxsize=4)
def _spread(pattern: Pattern) -> Gather:
    (height, width), edges = pattern.shape, np.arange(len(pattern))
    return Gather.of(pattern.rows * width + pattern.columns, 0 * edges, edges, height * width)
