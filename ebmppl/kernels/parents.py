"""Redraw a conjugate layer whose units compete to explain their children."""

from __future__ import annotations

from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend
from ebmppl.density import gaussian
from ebmppl.density.families import choice, plus
from ebmppl.density.families.normal import HALF_LOG_TWO_PI
from ebmppl.density.families.spike_and_slab import nonzero
from ebmppl.density.links import Link
from ebmppl.density.target import Target, total
from ebmppl.density.terms import Layer

Child = tuple[Link, Array, Array]
"""A link, its linear predictor as it stands, and the atoms of the group in hand."""


def redraw_parent(
    key: Key, layer: Layer, links: tuple[Link, ...], x: Array, is_reversed: bool
) -> Array:
    """Redraw a layer that has children: Normal codes jointly, and any others a group at a time.

    `layer` is under all its other terms, and each link has its child's value. The linear predictors
    are kept up to date as units change, so a whole pass costs as much as a few matmuls.
    """
    ops, family, count = backend(key), layer.family, layer.num_groups
    if family.is_gaussian:
        target = Target((layer,), (), ops.asarray(0, x), None, links)
        return gaussian.joint(target, (layer,)).sample(key, tuple(x.shape[:-1]))[layer.name]
    draw = _by_listing if family.is_discrete else _slabs
    dictionaries = [link.matrix.reshape((count, family.group_size, -1)) for link in links]

    def visit(carry: tuple[Key, Any, list[Array]]) -> tuple[Any, Array]:
        (key, group_key), (_, i, predictors) = ops.split(carry[0]), carry
        group, old = (
            layer.part(lambda a: family.grouped(a)[..., i, :]),
            family.grouped(x)[..., i, :],
        )
        children = list(zip(links, predictors, [atoms[i] for atoms in dictionaries], strict=True))
        new = group.pinned(draw(group_key, group, children, old))
        predictors = [predictor + _mixed(new - old, atoms) for _, predictor, atoms in children]
        return (key, i + (-1 if is_reversed else 1), predictors), new

    first = key, count - 1 if is_reversed else 0, [link.predictor(x) for link in links]
    groups = ops.scan(visit, first, count)[1]
    groups = ops.xp.flip(groups, axis=0) if is_reversed else groups
    return ops.moveaxis(groups, 0, -2).reshape(x.shape)


def _mixed(x: Array, atoms: Array) -> Array:
    """The sum of a group's atoms, weighted by `x`."""
    return x * atoms[0] if len(atoms) == 1 else x @ atoms


def _by_listing(key: Key, group: Layer, children: list[Child], old: Array) -> Array:
    """Draw a discrete group by scoring each of its states."""
    ops = backend(key)
    states = ops.asarray(group.family.states, old)
    each = states.reshape((len(states), *(1,) * (old.ndim - 1), -1))
    scores = total(
        link.log_prob(predictor + _mixed(each - old, atoms), link.value)
        for link, predictor, atoms in children
    )
    logits = ops.moveaxis(scores + group.family.unit_scores(group.natural, each).sum(-1), 0, -1)
    return states[choice(key, logits, tuple(logits.shape))[..., 0]]


def _slabs(key: Key, group: Layer, children: list[Child], old: Array) -> Array:
    """Draw the spike with its slabs integrated out, and then the slabs."""
    ops, shape = backend(key), tuple(old.shape)
    pull = total(
        ((c.value - predictor) * c.precision) @ atoms.mT for c, predictor, atoms in children
    )
    gram = total((atoms * c.precision[..., None, :]) @ atoms.mT for c, _, atoms in children)
    if group.size == 1:
        curvature = gram[..., 0]
        natural = plus(group.natural, group.family.quadratic(pull + curvature * old, curvature))
        return group.family.sample(key, natural, shape)
    linear, precision, gate = group.natural
    root = gaussian.root_of(gram + precision[..., None] * ops.asarray(np.eye(group.size), old))
    whitened = gaussian.times(linear + pull + gaussian.times(old, gram), root.mT)
    log_scales = ops.xp.log(ops.xp.linalg.diagonal(root)) + HALF_LOG_TWO_PI
    logit = (gate + 0.5 * whitened * whitened + log_scales).sum(-1)[..., None]
    spike_key, slab_key = ops.split(key)
    slabs = gaussian.times(whitened + ops.normal(slab_key, shape, old), root)
    return ops.bernoulli(spike_key, logit, (*shape[:-1], 1)) * nonzero(slabs)
