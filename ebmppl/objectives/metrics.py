"""The metrics to watch in training, since a contrastive loss hovers around zero whatever the fit.

Each is in nats for each row, and higher is better.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend, tree_map
from ebmppl.density import exact, unit_interval
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values, total
from ebmppl.density.terms import Layer
from ebmppl.objectives import missing_values
from ebmppl.objectives.conditionals import given_the_row, surprises
from ebmppl.objectives.neighbours import Neighbours, random_groups
from ebmppl.objectives.pseudo_likelihood import surprise
from ebmppl.posteriors.base import Inference, Summed, WeightedInference

_GRID = np.arange(-10.0, 11.0)
"""Quadrature points for a Normal unit, in standard deviations about its expected value."""
_WIDE_GRID = np.arange(-48.0, 49.0) / 8
"""Quadrature points for a unit whose conditional is unknown.

They are in standard deviations of the data, about the observed value.
"""
_NEAR_GRID = np.sinh(np.arange(-18.0, 19.0) / 6)
"""Further points for a unit with edges or a kink, in deviations about its expected value."""
_MAX_ENTRIES = 2**20
"""The most entries of changed rows to give a model at once. A network takes many times as many."""


def metric_names(batch: Batch, inference: Inference, has_log_z: bool) -> list[str]:
    """The names of the metrics that apply, with the most informative first.

    `has_log_z` says whether an exact log Z is worth its cost.
    """
    if batch.log_z is not None:
        return [inference.metric]
    if (rest := batch.model.remainder) is not None and rest.leaves:  # no conditional is known
        return [inference.metric if has_log_z else "log_mass"]
    is_completed = missing_values.are_out_of_reach(batch, inference)
    if is_completed and isinstance(inference, Summed):
        return ["pseudo_log_likelihood"]
    if isinstance(inference, Summed) and not batch.known:
        return [inference.metric] * has_log_z + ["pseudo_log_likelihood"]
    if has_log_z and not is_completed:
        return [inference.metric]
    is_conjugate = batch.visible.keys().isdisjoint(batch.model.non_conjugate)
    return ["reconstruction" if is_conjugate else "log_mass"]


def metric(name: str, key: Key, batch: Batch, guide: WeightedInference, budget: int) -> Array:
    """Evaluate the metric `name` on each row. `budget` limits the pseudo-likelihood's cost."""
    batch, known = missing_values.within_reach(batch, guide.inference), batch.known
    if name == "pseudo_log_likelihood":
        return pseudo_log_likelihood(key, batch, budget, known)
    if name == "reconstruction":
        return _reconstruction(batch, guide, known)
    score = guide.inference.score(key, batch, guide.weights)
    return score if name == "log_mass" else score - exact.log_mass(batch.core)


def _reconstruction(batch: Batch, guide: WeightedInference, known: Values) -> Array:
    """The log-probability of each known unit, given the rest of the row and the codes."""
    values, terms = batch.visible | guide.inference.codes(batch, guide.weights).means, []
    for name in batch.visible:
        layer, x = batch.model.conditional(name, values), values[name]
        if (coupling := batch.model.self_coupling(name)) is not None:
            layer = layer.shifted(coupling.field_from(name, x))
        if name in known:  # a missing entry that is held fixed adds nothing
            layer = layer.clamped(x, ~known[name])
        terms.append(layer.score(x) - layer.log_normalizer())
    return total(terms)


def pseudo_log_likelihood(key: Key, batch: Batch, budget: int, known: Values) -> Array:
    """Estimate each row's pseudo-log-likelihood, without bias.

    It scores as many units as `budget` evaluations pay for, so with a large budget it is exact. In
    a layer that is in `known`, only the known entries are scored.
    """
    layers, terms = [x for x in batch.model.layers if x.name in batch.visible], []
    is_all_seen = not known and len(layers) == len(batch.model.layers)
    for layer, layer_key in zip(layers, backend(key).split(key, len(layers)), strict=True):
        if is_all_seen and (conditional := given_the_row(batch, layer)) is not None:
            terms.append(_from_conditional(layer_key, batch, conditional, budget))
            continue
        near, num_states = Neighbours(batch, layer), layer.family.num_states
        knows_conditional = layer.family.is_gaussian and not near.is_evaluated
        knows_conditional &= all(c.is_bilinear for c in batch.model.couplings)
        num_values = num_states or len(_GRID if knows_conditional else _WIDE_GRID)
        count = min(layer.num_groups, max(1, budget // (near.cost * num_values)))
        groups = random_groups(layer_key, batch, layer, count)
        if num_states is None and layer.family.has_own_factor:
            each = _by_cells(batch, near, groups)
        elif num_states is None:
            each = _by_quadrature(batch, near, groups, knows_conditional)
        else:
            each = -surprise(near.log_odds(groups))
        if layer.name in known:
            each = batch.model.ops.xp.where(near.chosen(known[layer.name], groups)[..., 0], each, 0)
        terms.append(layer.num_groups * each.mean(0))
    return total(terms)


def _from_conditional(key: Key, batch: Batch, layer: Layer, budget: int) -> Array:
    """A layer's share of the pseudo-log-likelihood, from all its groups' conditionals.

    It samples the groups as the general way does, since checkpoints are known by their scores.
    """
    ops, cost = batch.model.ops, math.prod(batch.rows) * (layer.family.num_states or 1)
    groups = random_groups(key, batch, layer, min(layer.num_groups, max(1, budget // cost)))
    each = ops.moveaxis(surprises(layer, batch.visible[layer.name]), -1, 0)
    return -layer.num_groups * ops.xp.take_along_axis(each, groups, axis=0).mean(0)


def _by_quadrature(batch: Batch, near: Neighbours, groups: Array, knows_conditional: bool) -> Array:
    """Compute log p(unit | the rest of the row) for the chosen units, shaped (count, *rows)."""
    ops, layer, x = batch.model.ops, near.layer, batch.visible[near.layer.name]
    if knows_conditional:
        everything = {**batch.visible, **exact.means(batch.posterior, batch.rows)}
        linear, precision = batch.model.with_fields(layer, everything).natural
        grid, centre, scale = _GRID, linear / precision, precision**-0.5
    else:
        scale = ops.xp.std(x.reshape((-1, layer.size)), axis=0)
        grid, centre, scale = _WIDE_GRID, x, ops.xp.where(scale > 0, scale, 1.0)
    centre, scale = tree_map(lambda x: near.chosen(x, groups), (centre, scale))
    values = centre + scale * ops.asarray(grid, x).reshape((-1, *(1,) * centre.ndim))
    is_inside = layer.family.contains(values)[..., 0]
    log_step = ops.xp.log(scale[..., 0] * float(grid[1] - grid[0]))

    def log_sum(values: Array, is_inside: Array) -> Array:
        return ops.logsumexp(ops.xp.where(is_inside, near.log_ratios(groups, values), -np.inf), 0)

    if batch.model.remainder is None or math.prod(values.shape) * layer.size <= _MAX_ENTRIES:
        return -log_sum(values, is_inside) - log_step

    def add(i: Any, so_far: Array) -> Array:
        return ops.xp.logaddexp(so_far, log_sum(values[i][None], is_inside[i][None]))

    return -ops.loop(len(grid), add, ops.xp.full_like(values[0, ..., 0], -np.inf)) - log_step


def _by_cells(batch: Batch, near: Neighbours, groups: Array) -> Array:
    """The same for units that may be counts, or may crowd against a bound.

    The log density is taken as linear between points. That is exact for neighbouring counts, and
    follows a steep slope at a bound, which an even grid would step over.
    """
    ops, xp, family = batch.model.ops, batch.model.ops.xp, near.layer.family
    x = batch.visible[near.layer.name]
    everything = {**batch.visible, **exact.means(batch.posterior, batch.rows)}
    natural = family.proper(batch.model.with_fields(near.layer, everything).natural, 1.0)
    width = family.variance(natural) ** 0.5
    spread = xp.maximum(xp.std(x.reshape((-1, x.shape[-1])), axis=0), width)
    grids = (_WIDE_GRID[::2], x, spread), (_NEAR_GRID, family.mean(natural), width)
    column = (-1, *(1,) * (groups.ndim + 1))
    points = xp.concat(
        [
            near.chosen(centre, groups)
            + near.chosen(scale + 0.5 * family.is_whole, groups)
            * ops.asarray(grid, x).reshape(column)
            for grid, centre, scale in grids
        ]
    )
    points = xp.clip(xp.round(points) if family.is_whole else points, *family.bounds)
    points = xp.sort(points, axis=0)
    ratios, widths = near.log_ratios(groups, points), (points[1:] - points[:-1])[..., 0]
    is_cell = (widths > 0) & xp.isfinite(ratios[1:] - ratios[:-1])
    rises, widths = xp.where(is_cell, ratios[1:] - ratios[:-1], 0.0), xp.where(is_cell, widths, 1.0)
    log_masses = ratios[:-1] + xp.log(widths) + unit_interval.log_mass(rises)
    if family.is_whole:  # a geometric series, in place of the integral
        log_masses = log_masses - unit_interval.log_mass(rises / widths)
    return -ops.logsumexp(xp.where(is_cell, log_masses, -math.inf), 0)
