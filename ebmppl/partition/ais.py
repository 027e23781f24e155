"""Annealed importance sampling (Neal 2001; for RBMs, Salakhutdinov and Murray 2008)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from ebmppl.arrays import Array, Key, Shape, backend, compiled
from ebmppl.density.families import Moments
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.path import between
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import compiled_advance, compiled_start
from ebmppl.kernels.block_gibbs import BlockGibbs
from ebmppl.partition.exact import log_mass

_CHUNK_RUNGS = 200
"""Rungs between two reports of progress. Their increments are added up in float64."""
_PILOT_SWEEPS = 200


class Weights(NamedTuple):
    """The log importance weights of independent runs, shaped (chains, ...)."""

    log: np.ndarray

    @property
    def log_mean(self) -> np.ndarray:
        return logsumexp(self.log, axis=0) - math.log(len(self.log))

    @property
    def stderr(self) -> np.ndarray:
        """The standard error of `log_mean`, by the delta method."""
        return np.exp(self.log - self.log_mean).std(0, ddof=1) / math.sqrt(len(self.log))

    @property
    def effective_size(self) -> np.ndarray:
        """How many runs of equal weight would be as informative."""
        return len(self.log) / (np.exp(self.log - self.log_mean) ** 2).mean(0)


def anneal(
    key: Key,
    reference: Target,
    target: Target,
    num_chains: int,
    num_temperatures: int,
    report: Callable[[int], object],
) -> Weights:
    """Weights whose mean is an unbiased estimate of the total mass of `target`.

    `reference` must be normalized and have no couplings. `report` is called with the number of
    rungs climbed since its last call.
    """
    ops = backend(key)
    key, start_key = ops.split(key)
    batch_shape = (num_chains, *target.batch_shape)
    summed = heaviest_independent_set(target, {x.name: x.size for x in target.layers})
    kept = tuple(name for name in target.names if name not in summed)
    values = _draw(start_key, reference, kept, batch_shape)
    betas, log_weights = np.linspace(0, 1, num_temperatures), np.zeros(batch_shape)
    for done in range(0, num_temperatures - 1, _CHUNK_RUNGS):
        count = min(_CHUNK_RUNGS, num_temperatures - 1 - done)
        rungs = ops.asarray(np.resize(betas[done:], _CHUNK_RUNGS + 1), target.offset)
        key, values, gained = _climb(key, reference, target, values, rungs, count, batch_shape)
        log_weights += ops.to_numpy(gained)
        report(count)
    return Weights(log_weights)


def pilot_moments(key: Key, target: Target, batch_shape: Shape) -> dict[str, Moments]:
    """The moments, over the first axis, of Gibbs chains after a short run on `target`."""
    ops, kernel = backend(key), BlockGibbs()
    key, start_key = ops.split(key)
    state = compiled_start(start_key, target, kernel, batch_shape, {})
    _, state = compiled_advance(key, target, kernel, state, _PILOT_SWEEPS)
    return {name: Moments.of(ops.to_numpy(x)) for name, x in state.values.items()}


@compiled("names", "batch_shape")
def _draw(key: Key, target: Target, names: tuple[str, ...], batch_shape: Shape) -> Values:
    keys = backend(key).split(key, len(names))
    return {n: target[n].sample(k, batch_shape) for n, k in zip(names, keys, strict=True)}


@compiled("batch_shape")
def _climb(
    key: Key,
    reference: Target,
    target: Target,
    values: Values,
    betas: Array,
    count: Any,
    batch_shape: Shape,
) -> tuple[Key, Values, Array]:
    """Climb `count` rungs. `values` holds the layers that are not summed out of the weights."""
    ops = backend(key)

    def climb_one(i: Any, carry: tuple[Key, Values, Array]) -> tuple[Key, Values, Array]:
        key, values, gained = carry
        key, summed_key, *keys = ops.split(key, 2 + len(values))
        # Fixing the kept layers commutes with moving along the path, so one set of matmuls
        # serves both rungs' masses and the draw that follows.
        ends = reference.given(values), target.given(values)
        below, above = between(*ends, betas[i]), between(*ends, betas[i + 1])
        gained = gained + (log_mass(above) - log_mass(below))
        state = {**values, **_draw(summed_key, above, above.names, batch_shape)}
        rung = between(reference, target, betas[i + 1])
        for layer in rung.layers:
            if layer.name in values:
                state[layer.name] = rung.with_fields(layer, state).sample(keys.pop(), batch_shape)
        return key, {name: state[name] for name in values}, gained

    zero = ops.asarray(np.zeros(batch_shape), target.offset)
    return ops.loop(count, climb_one, (key, values, zero))
