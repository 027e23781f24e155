"""Follow log Z through a training run, by annealing one set of runs from each stage to the next.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra 2006). The model changes little in an
epoch, so a few rungs do what thousands would have to from independent units.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ebmppl.arrays import Array, Key, backend, compiled, tree_map
from ebmppl.density.families import Moments
from ebmppl.density.path import matched_reference
from ebmppl.density.routes import Polyline
from ebmppl.density.target import Target
from ebmppl.kernels.base import ChainState, compiled_advance
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.partition import ais
from ebmppl.partition.estimate import Estimate

_RUNS = (100,)
_FIRST_SHARE = 0.25
"""Of the rungs. The first stage is the only one that starts from independent units."""
_MIN_FIRST_RUNGS, _MIN_RUNGS = 100, 10


class Tracker:
    """`num_rungs` is the budget for all the stages together."""

    def __init__(self, key: Key, num_rungs: float, num_stages: int) -> None:
        self._key, self._ops = key, backend(key)
        first = num_rungs * max(_FIRST_SHARE, 1 / num_stages)
        self._first_rungs = max(_MIN_FIRST_RUNGS, round(first))
        self._rungs = max(_MIN_RUNGS, round((num_rungs - first) / max(num_stages - 1, 1)))
        self._rng = self._ops.numpy_generator(key)
        self._log_z = self._variance = 0.0
        self._log_weights = np.zeros(_RUNS)
        self.has_started = False

    def start(self, target: Target, moments: Mapping[str, Moments]) -> Estimate:
        """The first stage, from independent units with the given moments."""
        self._key, draw_key, pilot_key = self._ops.split(self._key, 3)
        self._reference = matched_reference(target, moments)
        self._values = ais.unsummed(target, ais.draw(draw_key, self._reference, _RUNS))
        self._scouts = ais.pilot(pilot_key, target, _RUNS) if target.non_conjugate else None
        self.has_started = True
        return self._reach((target, 0.0), target, self._first_rungs)

    def follow(self, target: Target) -> Estimate:
        if self._scouts is not None:  # they only keep the step sizes up to date
            self._key, self._scouts = compiled_advance(
                self._key, target, BlockGibbs(), self._scouts, _MIN_RUNGS, tune=True
            )
        return self._reach((self._last, 1.0), target, self._rungs)

    def _reach(self, origin: tuple[Target, float], target: Target, num_rungs: int) -> Estimate:
        self._key, key = self._ops.split(self._key)
        state = ChainState(self._values, {} if self._scouts is None else self._scouts.tuning)
        route, betas = _leg(self._reference, *origin, target), np.linspace(0, 1, num_rungs + 1)
        state, gained = ais.climb(key, route, state, betas, _RUNS)
        self._last, self._values, self._log_weights = (
            target,
            state.values,
            self._log_weights + gained,
        )
        weights = ais.Weights(self._log_weights)
        log_z, variance = self._log_z + weights.log_mean, self._variance + weights.stderr**2
        if weights.effective_size < len(weights.log) / 2:
            self._resample(np.exp(weights.log - weights.log_mean))
            self._log_z, self._variance = float(log_z), float(variance)
        return Estimate(float(log_z), math.sqrt(variance), "ais")

    def _resample(self, weights: np.ndarray) -> None:
        """Systematically. The weights have mean 1."""
        marks = np.arange(len(weights)) + self._rng.random()
        picks = np.searchsorted(weights.cumsum(), marks).clip(max=len(weights) - 1)
        self._values = tree_map(lambda x: self._ops.take(x, picks, axis=0), self._values)
        self._log_weights = np.zeros(_RUNS)


@compiled()
def _leg(reference: Target, origin: Target, beta: Array, target: Target) -> Polyline:
    return Polyline.joining(reference, [(origin, beta), (target, 1.0)])
