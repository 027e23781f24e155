"""The geometric path from an independent reference to a target."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, backend, tree_map
from ebmppl.density.families import (
    HALF_LOG_TWO_PI,
    NEVER,
    Gamma,
    Moments,
    Natural,
    Normal,
    OneHot,
    SpikeAndSlab,
)
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer

_HOT_SCALE = 2.0


def spread(layer: Layer, scale: float) -> Layer:
    """A Normal unit whose density is all in the remainder becomes Normal(0, scale).

    A Gamma one gets that scale too.
    """
    linear, precision, gate, power = layer.natural
    if layer.family.states is not None:
        return layer
    if layer.prior is not None:
        return _blanked(layer)
    where = backend(linear).xp.where
    if power is not None:
        return layer.with_linear(where(linear < 0, linear, -1 / scale))
    is_proper = precision > 0
    if gate is not None:  # a spike is then as likely on as off
        gate = where(is_proper, gate, -math.log(scale) - HALF_LOG_TWO_PI)
    natural = Natural(where(is_proper, linear, 0.0), where(is_proper, precision, scale**-2), gate)
    return layer.with_natural(natural)


def broadened(layer: Layer, scale: float) -> Layer:
    """A discrete layer made uniform over its possible states, or a continuous one made proper."""
    if isinstance(layer.family, OneHot):
        linear, xp = layer.natural.linear, backend(layer.natural.linear).xp
        return layer.with_linear(xp.where(linear < NEVER / 2, NEVER, xp.zeros_like(linear)))
    return spread(layer, scale) if layer.family.states is None else _blanked(layer)


def _blanked(layer: Layer) -> Layer:
    like = layer.natural.linear
    return layer.with_natural(layer.family.blank(backend(like).asarray(np.zeros(layer.size), like)))


def own_reference(target: Target) -> Target:
    """Each layer's own distribution, made proper. For a directed model that is the prior."""
    return _normalized([spread(layer, _HOT_SCALE) for layer in target.layers])


def broad_reference(target: Target, chosen: Mapping[str, Natural]) -> Target:
    """A normalized target with no couplings. Layers that are not `chosen` favour no mode."""
    return _normalized(
        [
            x.with_natural(chosen[x.name]) if x.name in chosen else broadened(x, _HOT_SCALE)
            for x in target.layers
        ]
    )


def hot_naturals(target: Target, visible: Values) -> dict[str, Natural]:
    """Where a broad reference should put continuous layers, from the data and the priors.

    Discrete layers stay uniform even in training. A reference that matched the data would seldom
    find the modes that a model grows far from them, which are the ones that it must unlearn.
    """
    naturals = {} if target.remainder is None else dict(target.remainder.guesses)
    for name, x in visible.items():
        xp, family, x = target.ops.xp, target[name].family, x.reshape((-1, x.shape[-1]))
        if isinstance(family, Normal):
            scale = xp.std(x, axis=0)
            naturals[name] = family.natural(x.mean(0), xp.where(scale > 0, scale, _HOT_SCALE))
    return naturals


def matched_reference(target: Target, moments: Mapping[str, Moments]) -> Target:
    """A normalized target with the same layers, no couplings, and the given means.

    A Normal unit takes the given variance too, but never less than the target gives it when its
    neighbours are fixed, if they only shift it, since its marginal can then be no narrower.
    """
    ops, layers = target.ops, []
    for layer in target.layers:
        if layer.prior is not None or isinstance(layer.family, SpikeAndSlab | Gamma):
            layers.append(spread(layer, _HOT_SCALE))
            continue
        bias = ops.asarray(layer.family.matching_bias(moments[layer.name]), target.offset)
        scale = None
        if layer.natural.precision is not None:
            variance = ops.asarray(moments[layer.name].variance, target.offset)
            precision = layer.natural.precision
            is_shifted = layer.name not in target.non_conjugate and all(
                c.is_bilinear for c in target.couplings if c.touches(layer.name)
            )
            floor = ops.xp.where(precision > 0, (1 if is_shifted else 1e-6) / precision, 1e-12)
            scale = ops.xp.sqrt(ops.xp.maximum(variance, floor))
        layers.append(layer.with_natural(layer.family.natural(bias, scale)))
    return _normalized(layers)


def between(reference: Target, target: Target, beta: Array) -> Target:
    """The density reference^(1 − β) · target^β. `beta` broadcasts against the batch."""
    unit_beta = beta[..., None]

    def mixed(start: Natural, end: Natural) -> Natural:
        return tree_map(lambda a, b: (1 - unit_beta) * a + unit_beta * b, start, end)

    def weakened(term: Any) -> Any:
        return replace(term, strength=beta if term.strength is None else beta * term.strength)

    ends = zip(reference.layers, target.layers, strict=True)
    return Target(
        tuple(end.with_natural(mixed(start.natural, end.natural)) for start, end in ends),
        tuple(map(weakened, target.couplings)),
        (1 - beta) * reference.offset
        + beta * backend(beta).xp.where(beta == 0, 0.0, target.offset),
        None if target.remainder is None else weakened(target.remainder),
        tuple(map(weakened, target.links)),
    )


def _normalized(layers: list[Layer]) -> Target:
    return Target(tuple(layers), (), -total(layer.log_normalizer() for layer in layers))
