"""Split a self-coupled layer into colours: sets of units with no coupling among them."""

from __future__ import annotations

import functools
from collections import deque
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ebmppl.density.edges import Gather, Pattern


class Colour(NamedTuple):
    """A set of units that can be drawn together, with the maps that give the fields on them."""

    units: np.ndarray
    earlier: Gather | None
    """The field from the earlier colours' units, joined in order; None if there is no such edge."""
    later: Gather | None
    """The field from the later colours' units, joined in order; None if there is no such edge."""


class Colouring(NamedTuple):
    """The colours of a layer, in the order in which a sweep visits them."""

    colours: tuple[Colour, ...]
    order: np.ndarray
    """The position of each unit when the colours are joined."""


@functools.lru_cache(maxsize=16)
def colouring(pattern: Pattern, group_size: int) -> Colouring:
    """Colour the units that `pattern` joins by undirected edges. A group's units share a colour."""
    outputs = np.concatenate([pattern.rows, pattern.columns])
    inputs = np.concatenate([pattern.columns, pattern.rows])
    edges = np.tile(np.arange(len(pattern)), 2)
    num_groups = pattern.shape[0] // group_size
    labels = _greedy(outputs // group_size, inputs // group_size, num_groups).repeat(group_size)
    order = np.argsort(np.argsort(labels, kind="stable"))

    def gather(chosen: np.ndarray, first_output: int, size: int, first_input: int) -> Gather | None:
        if not chosen.any():
            return None
        ends = order[outputs[chosen]] - first_output, order[inputs[chosen]] - first_input
        return Gather.of(*ends, edges[chosen], size)

    colours, first = [], 0
    for label in range(labels.max() + 1):
        units, is_own = np.flatnonzero(labels == label), labels[outputs] == label
        earlier = gather(is_own & (labels[inputs] < label), first, len(units), 0)
        later = gather(is_own & (labels[inputs] > label), first, len(units), first + len(units))
        colours.append(Colour(units, earlier, later))
        first += len(units)
    return Colouring(tuple(colours), order)


def _greedy(starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    """Give each node the lowest free colour. Going breadth first, a bipartite graph gets two."""
    links = np.ones(len(starts), bool), (starts, ends)
    neighbours = scipy.sparse.coo_array(links, shape=(size, size)).tolil().rows
    labels = [-1] * size
    for root in range(size):
        queue = deque([root])
        while queue:
            if labels[node := queue.popleft()] < 0:
                taken = {labels[other] for other in neighbours[node]}
                labels[node] = min(set(range(len(taken) + 1)) - taken)
                queue.extend(other for other in neighbours[node] if labels[other] < 0)
    return np.array(labels)
