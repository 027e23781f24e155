"""Coordinate ascent, which gives each layer in turn its best value under the others."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density import gaussian
from ebmppl.density.graph import sweep_order
from ebmppl.density.target import Target, Values
from ebmppl.density.terms import Layer
from ebmppl.kernels.base import batch_shape_of
from ebmppl.kernels.conditional import redraw
from ebmppl.kernels.moves import given_the_rest


def climbed_layer(key: Key, target: Target, values: Values, name: str) -> Array:
    """The value of a conjugate layer with no children, after each group has moved to its mode."""
    layer, coupling = target.conditional(name, values), target.self_coupling(name)
    return redraw(key, layer, coupling, values[name], choose=_mode)[0]


def ascent_sweep(key: Key, target: Target, values: Values) -> Values:
    """Move the Normal layers to their joint mode, and then each discrete group to its best state.

    A sweep that changes no discrete layer has therefore ended at a local mode. Every layer must be
    discrete, or else Normal and conjugate.
    """
    values = values | _normal_modes(target, values)
    for name in sweep_order(target):
        if not target[name].family.is_discrete:
            continue
        if name in target.non_conjugate or target.links_from(name):
            values[name] = _climbed_by_listing(target, values, name)
        else:
            values[name] = climbed_layer(key, target, values, name)
    return values


def alternatives(conditional: Target, x: Array, group: Array) -> tuple[Array, Array]:
    """The values that differ from `x` in one group at most, and the log density of each.

    `conditional` has one discrete layer, and `group` is an index, or one for each copy, shaped
    (..., 1). Both results have a first axis for the group's states.
    """
    ops, (layer,) = conditional.ops, conditional.layers
    states = ops.asarray(layer.family.states, x)
    each = states.reshape((len(states), *(1,) * x.ndim, -1))
    is_chosen = ops.asarray(np.arange(layer.num_groups)) == group
    groups = ops.xp.where(is_chosen[..., None], each, layer.family.grouped(x))
    options = layer.pinned(groups.reshape((len(states), *x.shape)))
    scores = conditional.log_density({layer.name: options})
    return options, ops.xp.where(ops.xp.isnan(scores), -math.inf, scores)


def _climbed_by_listing(target: Target, values: Values, name: str) -> Array:
    """Give each group of a discrete layer its best state in turn, by scoring all of its states."""
    ops, conditional = target.ops, given_the_rest(target, values, (name,))

    def update(group: Any, x: Array) -> Array:
        options, scores = alternatives(conditional, x, group)
        best = scores[0]
        x = ops.xp.where((best > -math.inf)[..., None], options[0], x)
        for option, score in zip(options[1:], scores[1:], strict=True):
            x = ops.xp.where((score > best)[..., None], option, x)
            best = ops.xp.maximum(score, best)
        return x

    return ops.loop(target[name].num_groups, update, values[name])


def _normal_modes(target: Target, values: Values) -> Values:
    """The joint mode of the Normal layers, given the discrete ones."""
    names = tuple(layer.name for layer in target.layers if not layer.family.is_discrete)
    if not names:
        return {}
    rest, shape = given_the_rest(target, values, names), batch_shape_of(values)
    if not rest.couplings + rest.links:
        return {layer.name: layer.mode(shape) for layer in rest.layers}
    joint = gaussian.joint(rest, rest.layers)
    return joint.split(target.ops.xp.broadcast_to(joint.mean, (*shape, rest.size)))


def _mode(layer: Layer, key: Key, batch_shape: Shape) -> Array:
    return layer.mode(batch_shape)
