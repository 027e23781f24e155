"""A figure to watch in training, since a contrastive loss hovers around zero whatever the fit.

It is the pseudo-log-likelihood Σᵢ log p(vᵢ | v without i) of Besag (1975), which needs no log Z.
"""

from __future__ import annotations

import numpy as np

from ebmppl.arrays import Array, Key, backend, tree_map
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.families import Normal
from ebmppl.density.target import Values, total
from ebmppl.objectives.neighbours import Neighbours
from ebmppl.objectives.pseudo_likelihood import surprise

_GRID = np.arange(-10.0, 11.0)
"""Quadrature points for a Normal unit, in standard deviations about its expected value."""
_WIDE_GRID = np.arange(-48.0, 49.0) / 8
"""The same where its conditional is unknown, in the data's deviations about the value seen."""


def pseudo_log_likelihood(key: Key, batch: Batch, budget: int, known: Values) -> Array:
    """An unbiased estimate for each row, from as many units as `budget` evaluations pay for.

    With a large budget it is exact. In a layer that is in `known`, only those entries are scored.
    """
    layers, terms = [x for x in batch.model.layers if x.name in batch.visible], []
    for layer, layer_key in zip(layers, backend(key).split(key, len(layers)), strict=True):
        near, states = Neighbours(batch, layer), layer.family.states
        is_known = isinstance(layer.family, Normal) and not near.is_evaluated
        is_known &= all(c.is_bilinear for c in batch.model.couplings)
        num_values = len((_GRID if is_known else _WIDE_GRID) if states is None else states)
        count = min(layer.num_groups, max(1, budget // (near.cost * num_values)))
        groups = near.random_groups(layer_key, count)
        if states is None:
            each = _by_quadrature(batch, near, groups, is_known)
        else:
            each = -surprise(near.log_ratios(groups, near.other_states(groups)))
        if layer.name in known:
            each = batch.model.ops.xp.where(near.chosen(known[layer.name], groups)[..., 0], each, 0)
        terms.append(layer.num_groups * each.mean(0))
    return total(terms)


def _by_quadrature(batch: Batch, near: Neighbours, groups: Array, is_known: bool) -> Array:
    """log p(unit | the rest of the row) for the chosen units, shaped (count, *rows)."""
    ops, layer, x = batch.model.ops, near.layer, batch.visible[near.layer.name]
    if is_known:
        everything = {**batch.visible, **exact.means(batch.posterior, batch.rows)}
        linear, precision, *_ = batch.model.with_fields(layer, everything).natural
        grid, centre, scale = _GRID, linear / precision, precision**-0.5
    else:
        scale = ops.xp.std(x.reshape((-1, layer.size)), axis=0)
        grid, centre, scale = _WIDE_GRID, x, ops.xp.where(scale > 0, scale, 1.0)
    centre, scale = tree_map(lambda figure: near.chosen(figure, groups), (centre, scale))
    values = centre + scale * ops.asarray(grid, x).reshape((-1, *(1,) * centre.ndim))
    is_inside = layer.family.contains(values)[..., 0]
    ratios = ops.xp.where(is_inside, near.log_ratios(groups, values), -np.inf)
    return -ops.logsumexp(ratios, 0) - ops.xp.log(scale[..., 0] * float(grid[1] - grid[0]))
