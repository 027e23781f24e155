"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi 1983), with a climb to finish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, compiled
from ebmppl.density.families import choice
from ebmppl.density.paths import between
from ebmppl.density.references import blanked
from ebmppl.density.target import Target, Values
from ebmppl.kernels.ascent import alternatives, ascent_sweep
from ebmppl.kernels.base import ChainState, Info, compiled_first_values, stepped
from ebmppl.kernels.moves import given_the_rest
from ebmppl.kernels.sweeps import BlockGibbs

_KERNEL = BlockGibbs()
_MAX_SWEEPS, _QUENCH_SWEEPS = 200, 3
_NUM_PROBES = 8

_HOT, _COLD = 1.0, 12.0
"""β times the largest gap at the first temperature, and times a small gap at the last."""
_SMALL_QUANTILE = 0.1
_IMPOSSIBLE = 1e8
"""A gap above this is taken for a constraint, which says nothing of the model's scale."""
_ROUNDING = 8
"""The rounding error that a log density may have, in units of its last place."""


def anneal(
    key: Key,
    target: Target,
    batch_shape: Shape,
    num_temperatures: int,
    report: Callable[[int], Any],
) -> tuple[Values, bool]:
    """Cool chains on target^β, with a sweep at each β, and then climb from where they end.

    The first axis of `batch_shape` counts chains, and any others rows. Returns the chains' values,
    and whether they had all stopped climbing. `report` is told of the sweeps as they are made.
    """
    ops = target.ops
    start_key, probe_key, climb_key, key = ops.split(key, 4)
    starts = compiled_first_values(start_key, target, batch_shape, {})
    quenched = _climbed(climb_key, target, starts, _QUENCH_SWEEPS)[0]
    if not any(layer.family.is_discrete for layer in target.layers):
        report(num_temperatures)
        return quenched, True  # a Gaussian has one mode, which the climb has solved for
    hot, cold = _beta_range(probe_key, target, quenched)
    flat, state = _flat(target), _KERNEL.init(target, starts, None)
    for beta in np.geomspace(hot, cold, num_temperatures):
        tempered = _compiled_between(flat, target, ops.asarray(np.asarray(beta), target.offset))
        key, state, _ = _stepped(key, tempered, state)
        report(1)
    annealed = _climbed(climb_key, target, state.values, _MAX_SWEEPS)[0]
    # Slow cooling favours wide basins, so a climb from the start may have found a higher peak.
    is_higher = (scores_of(target, quenched) > scores_of(target, annealed))[..., None]
    values = {name: ops.xp.where(is_higher, quenched[name], x) for name, x in annealed.items()}
    return _climbed(climb_key, target, values, _MAX_SWEEPS)


def rounding_error(scores: np.ndarray) -> np.ndarray:
    """The size of a difference from these log densities that rounding alone could cause."""
    return _ROUNDING * np.finfo(scores.dtype).eps * abs(scores)


def _flat(target: Target) -> Target:
    """The constant density. Beyond β = 1, any other reference could move the modes."""
    return Target(tuple(map(blanked, target.layers)), (), target.ops.asarray(0, target.offset))


@compiled()
def _stepped(key: Key, target: Target, state: ChainState) -> tuple[Key, ChainState, Info]:
    """Take one sweep, and return the next key too."""
    key, step_key = target.ops.split(key)
    return key, *stepped(step_key, target, _KERNEL, state, True)


_compiled_between = compiled()(between)
_compiled_sweep = compiled()(ascent_sweep)


def _climbed(key: Key, target: Target, values: Values, max_sweeps: int) -> tuple[Values, bool]:
    """Climb until nothing changes. Returns the values, and whether `max_sweeps` were enough."""
    discrete = [layer.name for layer in target.layers if layer.family.is_discrete]
    for _ in range(max_sweeps):
        old, values = values, _compiled_sweep(key, target, values)
        if not any(bool((values[name] != old[name]).any()) for name in discrete):
            return values, True
    return values, False


def _beta_range(key: Key, target: Target, values: Values) -> np.ndarray:
    """The first and the last β of each row, shaped (2, *rows), from the model's own scale.

    A group's gap is the log density that it loses by taking its second best state, at `values`
    near local modes. The largest gap should be easy to cross at first, and nearly all hard at last.
    """
    keys = target.ops.split(key, _NUM_PROBES)
    probes = [target.ops.to_numpy(x) for k in keys for x in _probed(k, target, values)]
    second, best = np.concatenate([np.sort(x, axis=0)[-2:] for x in probes], axis=1)
    with np.errstate(invalid="ignore"):
        gaps = best - second
    gaps = np.where((gaps > rounding_error(best)) & (gaps < _IMPOSSIBLE), gaps, np.nan)
    gaps = np.where(np.isnan(gaps).all(0), 1.0, gaps)
    small, large = np.nanquantile(gaps, [_SMALL_QUANTILE, 1.0], axis=0)
    return np.stack([_HOT / large, _COLD / small])


@compiled()
def _probed(key: Key, target: Target, values: Values) -> list[Array]:
    """For each discrete layer, the log density at every state of one random group in each chain."""
    ops, found = target.ops, []
    for layer, layer_key in zip(target.layers, ops.split(key, len(target.layers)), strict=True):
        if layer.family.is_discrete:
            x = values[layer.name]
            logits = ops.xp.zeros_like(layer.family.grouped(x)[..., 0])
            if layer.mask is not None:
                logits = ops.xp.where(layer.family.grouped(layer.mask)[..., 0], -np.inf, logits)
            group = choice(layer_key, logits, tuple(logits.shape))
            found.append(alternatives(given_the_rest(target, values, (layer.name,)), x, group)[1])
    return found


@compiled()
def scores_of(target: Target, values: Values) -> Array:
    """The log density without the target's offset, which would swamp small differences."""
    return replace(target, offset=target.ops.asarray(0, target.offset)).log_density(values)
