"""A figure to watch in training, since a contrastive loss hovers around zero whatever the fit.

It is the pseudo-log-likelihood Σᵢ log p(vᵢ | v without i) of Besag (1975), which needs no log Z.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ebmppl.arrays import Array, Key, backend, tree_map
from ebmppl.density import exact
from ebmppl.density.families import Natural
from ebmppl.density.target import Batch, Target, total
from ebmppl.density.terms import Layer

_GRID = np.arange(-10.0, 11.0)
"""Quadrature points for a Normal unit, in standard deviations about its expected value."""
_WIDE_GRID = np.arange(-48.0, 49.0) / 8
"""The same where its conditional is unknown, in the data's deviations about the value seen."""


def pseudo_log_likelihood(key: Key, batch: Batch, budget: int) -> Array:
    """An unbiased estimate for each row, from as many units as `budget` evaluations pay for.

    The units are evenly spaced from a random start, so with a large budget it is exact.
    """
    posterior = batch.posterior
    layers = [layer for layer in batch.model.layers if layer.name in batch.visible]
    is_sparse = any(c.pattern is not None and not c.is_self for c in batch.model.couplings)
    is_direct = is_sparse or batch.model.remainder is not None or bool(batch.model.links)
    cost = math.prod(batch.rows) * (exact.cost(posterior) + is_direct * batch.model.size)
    terms = []
    for layer, layer_key in zip(layers, backend(key).split(key, len(layers)), strict=True):
        grid = _WIDE_GRID if is_direct else _GRID
        num_values = len(grid if layer.family.states is None else layer.family.states)
        count = min(layer.num_groups, max(1, budget // (cost * num_values)))
        units = _choose_units(layer_key, batch, layer, count)
        each = (_by_evaluation if is_direct else _by_fields)(batch, posterior, layer, units)
        terms.append(layer.num_groups * each.mean(0))
    return total(terms)


def _choose_units(key: Key, batch: Batch, layer: Layer, count: int) -> Array:
    """The indices of `count` groups of units in each row, shaped (count, *rows, group_size)."""
    ops, groups, group_size = backend(key), layer.num_groups, layer.family.group_size
    steps = ops.asarray(np.arange(count) * groups // count).reshape((-1, *(1,) * len(batch.rows)))
    first = ops.asarray(ops.uniform(key, batch.rows, batch.model.offset) * groups, steps)
    return ((first + steps) % groups)[..., None] * group_size + ops.asarray(np.arange(group_size))


def _by_fields(batch: Batch, posterior: Target, layer: Layer, units: Array) -> Array:
    """log p(group | the rest of the row) for the chosen groups, shaped (count, *rows)."""
    model, ops = batch.model, batch.model.ops

    def chosen(x: Array) -> Array:
        return ops.xp.take_along_axis(
            ops.xp.broadcast_to(x, (1, *batch.rows, layer.size)), units, axis=-1
        )

    seen = chosen(batch.visible[layer.name])
    own: Natural = tree_map(chosen, model.with_fields(layer, batch.visible).natural)
    spread = (-1, *(1,) * (units.ndim - 1), layer.family.group_size)
    if layer.family.states is not None:
        values, log_step = ops.asarray(layer.family.states, seen).reshape(spread), 0.0
    else:
        everything = {**batch.visible, **exact.means(posterior, batch.rows)}
        linear, precision, _ = tree_map(chosen, model.with_fields(layer, everything).natural)
        values = linear / precision + ops.asarray(_GRID, seen).reshape(spread) * precision**-0.5
        log_step = -0.5 * ops.xp.log(precision[..., 0])

    # Changing one group moves each hidden field by a few rows of the weight: no matmul is needed.
    changed = replace(posterior, offset=(own.unit_scores(values) - own.unit_scores(seen)).sum(-1))
    for coupling in model.couplings:
        if coupling.touches(layer.name) and (other := coupling.other(layer.name)) in changed.names:
            rows = coupling.matrix_from(layer.name)[units]
            field = coupling.scaled(((values - seen)[..., None] * rows).sum(-2))
            changed = changed.with_layers([changed[other].shifted(field)])
    unchanged = replace(posterior, offset=ops.xp.zeros_like(posterior.offset))
    return exact.log_mass(unchanged) - ops.logsumexp(exact.log_mass(changed), 0) - log_step


def _by_evaluation(batch: Batch, posterior: Target, layer: Layer, units: Array) -> Array:
    """The same, from the free energy of each changed row."""
    ops, x = batch.model.ops, batch.visible[layer.name]
    xp, family = ops.xp, layer.family
    is_chosen = xp.arange(layer.size) // family.group_size == units[..., :1] // family.group_size
    spread = (-1, *(1,) * units.ndim)
    if family.states is not None:
        tiled = np.tile(family.states, layer.num_groups)
        values, log_step = ops.asarray(tiled, x).reshape((*spread[:-1], layer.size)), 0.0
    else:
        scale = xp.std(x.reshape((-1, layer.size)), axis=0)
        scale = xp.where(scale > 0, scale, 1.0)
        values = x + scale * ops.asarray(_WIDE_GRID, x).reshape(spread)
        log_step = xp.log(scale * float(_WIDE_GRID[1] - _WIDE_GRID[0]))[units[..., 0]]
    changed = batch.model.given(batch.visible | {layer.name: xp.where(is_chosen, values, x)})
    return exact.log_mass(posterior) - ops.logsumexp(exact.log_mass(changed), 0) - log_step
