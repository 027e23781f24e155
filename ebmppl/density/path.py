"""The geometric path from an independent reference to a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ebmppl.arrays import Array, tree_map
from ebmppl.density.families import Moments, Natural
from ebmppl.density.target import Target, total


def matched_reference(target: Target, moments: Mapping[str, Moments]) -> Target:
    """A normalized target with the same layers, no couplings, and the given means.

    A Normal unit takes the given variance too, but never less than the target gives it when its
    neighbours are fixed, since its marginal can be no narrower than that.
    """
    ops, layers = target.ops, []
    for layer in target.layers:
        bias = ops.asarray(layer.family.matching_bias(moments[layer.name]), target.offset)
        scale = None
        if layer.natural.precision is not None:
            variance = ops.asarray(moments[layer.name].variance, target.offset)
            scale = ops.xp.sqrt(ops.xp.maximum(variance, 1 / layer.natural.precision))
        layers.append(replace(layer, natural=layer.family.natural(bias, scale)))
    return Target(tuple(layers), (), -total(layer.log_normalizer() for layer in layers))


def between(reference: Target, target: Target, beta: Array) -> Target:
    """The density reference^(1 − β) · target^β. `beta` broadcasts against the batch."""
    unit_beta = beta[..., None]

    def mixed(start: Natural, end: Natural) -> Natural:
        return tree_map(lambda a, b: (1 - unit_beta) * a + unit_beta * b, start, end)

    return Target(
        tuple(
            replace(end, natural=mixed(start.natural, end.natural))
            for start, end in zip(reference.layers, target.layers, strict=True)
        ),
        tuple(
            replace(c, strength=beta if c.strength is None else beta * c.strength)
            for c in target.couplings
        ),
        (1 - beta) * reference.offset + beta * target.offset,
    )
