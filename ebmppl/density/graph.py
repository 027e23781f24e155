"""Choices that follow from the graph of couplings alone."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ebmppl.density.target import Target


def sweep_order(target: Target) -> list[str]:
    """The layers, block by block, where a block gathers layers with no coupling between them."""
    found: list[list[str]] = []
    for name in target.names:
        neighbours = target.neighbours(name)
        home = next((block for block in found if neighbours.isdisjoint(block)), None)
        if home is None:
            found.append([name])
        else:
            home.append(name)
    return [name for block in found for name in block]


def summable(target: Target) -> tuple[str, ...]:
    """The layers with the most units that can be summed out together."""
    return heaviest_independent_set(target, {layer.name: layer.size for layer in target.layers})


def heaviest_independent_set(target: Target, weights: Mapping[str, float]) -> tuple[str, ...]:
    """The mutually uncoupled layers with the greatest total weight, among those in `weights`.

    Only those are chosen that can be summed out in closed form once all the others are fixed.
    """

    @functools.cache
    def best(candidates: tuple[str, ...]) -> tuple[float, tuple[str, ...]]:
        if not candidates:
            return 0.0, ()
        first, rest = candidates[0], candidates[1:]
        neighbours = target.neighbours(first)
        weight, names = best(tuple(name for name in rest if name not in neighbours))
        return max((weight + weights[first], (first, *names)), best(rest))

    plain = [n for n in target.names if n not in (*target.non_conjugate, *target.neighbours(n))]
    return best(tuple(n for n in plain if n in weights and not target.links_from(n)))[1]
