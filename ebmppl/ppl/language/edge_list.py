"""A sparse weight for `couple`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ebmppl.arrays import Array, Backend
from ebmppl.density.edges import Pattern
from ebmppl.ppl.data.conversion import as_numpy


class EdgeList:
    """A weight for `couple` that adds Σₑ weights[e] · x[iₑ] · y[jₑ], at a cost of one term an edge.

    Each listed edge counts once, so in a layer's coupling to itself, list each pair once.

    Args:
        edges: fixed integers shaped (edges, 2), which index the units of x and of y.
        weights: one number, or one for each edge. They may be params.
    """

    def __init__(self, edges: Any, weights: Any = 1.0) -> None:
        self.edges, self.weights = checked_edges(edges), weights
        if (shape := tuple(np.shape(weights))) not in ((), (len(self.edges),)):
            raise ValueError(
                f"There are {len(self.edges)} edges, but their weights have the shape {shape}. "
                "Give one number, or one for each edge."
            )

    def resolved(self, ops: Backend, shape: tuple[int, int], where: str) -> tuple[Array, Pattern]:
        if (tops := self.edges.max(0)).tolist() != np.minimum(tops, np.subtract(shape, 1)).tolist():
            raise ValueError(
                f"{where}, but its edges reach the units {tops[0]} and {tops[1]}. Number the units "
                "from 0, and flatten a layer that has several axes with ebm.reshape."
            )
        weights = ops.xp.broadcast_to(ops.asarray(self.weights), (len(self.edges),))
        return weights, Pattern(self.edges[:, 0], self.edges[:, 1], shape)

    def __repr__(self) -> str:
        return f"EdgeList({len(self.edges)} edges)"


def checked_edges(edges: Any) -> np.ndarray:
    try:
        array = as_numpy(edges, "edges")
    except TypeError as error:
        raise TypeError(
            "edges must be a fixed array or list of integer pairs. Keep it as a NumPy array that "
            "the model closes over, since the model's arguments may be traced."
        ) from error
    if array.ndim != 2 or array.shape[1] != 2 or not len(array):
        raise ValueError(
            f"edges must be shaped (edges, 2), with at least one, but they are {array.shape}."
        )
    if array.dtype == bool or not ((array >= 0) & (array < 2**31) & (array % 1 == 0)).all():
        raise ValueError("edges must hold the numbers of units: whole, and counted from 0.")
    return array.astype(np.int64)
