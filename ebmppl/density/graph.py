"""Choices that follow from the graph of couplings alone."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ebmppl.density.target import Target


def blocks(target: Target) -> list[list[str]]:
    """Split the layers into blocks with no coupling inside any, greedily, in declared order."""
    found: list[list[str]] = []
    for name in target.names:
        neighbours = target.neighbours(name)
        home = next((block for block in found if neighbours.isdisjoint(block)), None)
        if home is None:
            found.append([name])
        else:
            home.append(name)
    return found


def heaviest_independent_set(target: Target, weights: Mapping[str, float]) -> tuple[str, ...]:
    """Of the layers in `weights`, the mutually uncoupled ones with the greatest total weight."""

    @functools.cache
    def best(candidates: tuple[str, ...]) -> tuple[float, tuple[str, ...]]:
        if not candidates:
            return 0.0, ()
        first, rest = candidates[0], candidates[1:]
        neighbours = target.neighbours(first)
        weight, names = best(tuple(name for name in rest if name not in neighbours))
        return max((weight + weights[first], (first, *names)), best(rest))

    return best(tuple(name for name in target.names if name in weights))[1]
