"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi 1983), with a climb to finish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, compiled
from ebmppl.density.families import choice
from ebmppl.density.paths import between
from ebmppl.density.target import Target, Values
from ebmppl.kernels.ascent import alternatives, ascent_sweep
from ebmppl.kernels.base import ChainState, compiled_first_values, stepped
from ebmppl.kernels.moves import given_the_rest
from ebmppl.kernels.sweeps import BlockGibbs

_KERNEL = BlockGibbs()
_STEPS_PER_REPORT = 50
_MAX_SWEEPS, _PILOT_SWEEPS = 200, 2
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
    start_key, pilot_key, climb_key, key = ops.split(key, 4)
    values = compiled_first_values(start_key, target, batch_shape, {})
    if any(layer.family.is_discrete for layer in target.layers):
        hot, cold = np.log(_beta_range(pilot_key, target, values))
        rate = (cold - hot) / max(num_temperatures - 1, 1)
        ladder = ops.asarray(hot, target.offset), ops.asarray(rate, target.offset)
        state = _KERNEL.init(target, values, None)
        for done in range(0, num_temperatures, _STEPS_PER_REPORT):
            count = min(_STEPS_PER_REPORT, num_temperatures - done)
            key, state = _cooled(key, target, state, ladder, done, count)
            report(count)
        values = state.values
    else:  # a Gaussian has one mode, which the climb solves for
        report(num_temperatures)
    return _climbed(climb_key, target, values, _MAX_SWEEPS)


def rounding_error(scores: np.ndarray) -> np.ndarray:
    """The size of a difference from these log densities that rounding alone could cause."""
    return _ROUNDING * np.finfo(scores.dtype).eps * abs(scores)


@compiled()
def _cooled(
    key: Key, target: Target, state: ChainState, ladder: tuple[Array, Array], done: Any, count: Any
) -> tuple[Key, ChainState]:
    """Take `count` sweeps after the first `done`. `ladder` is the first log β and its rise."""
    ops, (hot, rate) = target.ops, ladder
    # Beyond β = 1, any other reference would be divided out, and could move the modes.
    zeros = [ops.asarray(np.zeros(x.size), target.offset) for x in target.layers]
    layers = (x.with_natural(x.family.blank(z)) for x, z in zip(target.layers, zeros, strict=True))
    flat = Target(tuple(layers), (), ops.asarray(0, target.offset))

    def step(i: Any, carry: tuple[Key, ChainState]) -> tuple[Key, ChainState]:
        key, step_key = ops.split(carry[0])
        tempered = between(flat, target, ops.xp.exp(hot + rate * (done + i)))
        return key, stepped(step_key, tempered, _KERNEL, carry[1], True)[0]

    return ops.loop(count, step, (key, state))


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

    A group's gap is the log density that it loses by taking its second best state. Near local
    modes, the largest gap should be easy to cross at first, and nearly all should be hard at last.
    """
    climb_key, *keys = target.ops.split(key, 1 + _NUM_PROBES)
    values = _climbed(climb_key, target, values, _PILOT_SWEEPS)[0]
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
