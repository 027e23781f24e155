"""Follow log Z through a training run, by annealing one set of runs from each stage to the next.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra 2006). The model changes little in an
epoch, so a few rungs do what thousands would have to from independent units.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, backend, compiled, tree_map
from ebmppl.density.families import Moments
from ebmppl.density.path import matched_reference, own_reference
from ebmppl.density.routes import Polyline
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import ChainState, compiled_advance, compiled_start
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.partition import ais, mixture
from ebmppl.partition.estimate import Estimate

_RUNS = (100,)
_ANCHOR_SHARE = 0.25
"""Of the rungs, for a climb from independent units."""
_MAX_ANCHORS, _MAX_VARIANCE = 3, 0.25**2
_MAX_STRIKES, _HOPELESS = 2, 10.0
"""Draws near the data are given up once they fall this many nats short, this often in a row."""
_MIN_ANCHOR_RUNGS, _MIN_RUNGS = 100, 10


class _Runs(NamedTuple):
    target: Target
    values: Values
    log_weights: np.ndarray
    log_z: float = 0.0
    """This and its variance are what the weights had gathered when they were last evened out."""
    variance: float = 0.0

    @property
    def estimate(self) -> Estimate:
        weights = ais.Weights(self.log_weights)
        stderr = math.sqrt(self.variance + weights.stderr**2)
        return Estimate(self.log_z + float(weights.log_mean), stderr, "ais")


class Tracker:
    """Spends `num_rungs` in all, and up to half as many again if its error grows.

    Errors add up from stage to stage, and a mode that the runs have lost stays lost. So other runs
    challenge them: some drawn near the data, and at times a new set from independent units. A log
    Z is seldom much too high, so the runs that give the highest one go on.
    """

    def __init__(self, key: Key, num_rungs: float, num_stages: int) -> None:
        self._key, self._ops = key, backend(key)
        first = num_rungs * max(_ANCHOR_SHARE, 1 / num_stages)
        self._anchor_rungs = max(_MIN_ANCHOR_RUNGS, round(first))
        self._rungs = max(_MIN_RUNGS, round((num_rungs - first) / max(num_stages - 1, 1)))
        self._rng = self._ops.numpy_generator(key)
        self._anchors_left, self._anchored_variance, self._strikes = _MAX_ANCHORS, 0.0, 0
        self.largest_loss = 0.0
        """The most by which the runs have been shown wrong, beyond what their errors allow."""
        self._runs: _Runs | None = None
        self._scouts: ChainState | None = None

    def update(
        self, target: Target, visible: Values, moments: Callable[[], Mapping[str, Moments]]
    ) -> Estimate:
        """Log Z of the next stage, given some data. `moments` gives roughly those of its units."""
        self._tune(target)
        found = []
        if self._runs is not None:
            found.append(self._climbed(self._resampled(self._runs), 1.0, target))
        if self._strikes < _MAX_STRIKES and mixture.applies(target, visible):
            values, log_weights = mixture.weighted_draws(self._next_key(), target, visible)
            found.append(
                near := _Runs(target, values, self._ops.to_numpy(log_weights).astype(float))
            )
            is_hopeless = near.estimate.value < found[0].estimate.value - _HOPELESS
            self._strikes = self._strikes + 1 if is_hopeless else 0
        limit = _MAX_VARIANCE + 2 * self._anchored_variance
        is_adrift = self._runs is None or not _best(found).estimate.stderr ** 2 <= limit
        if is_adrift and self._anchors_left:
            self._reference = matched_reference(target, moments())
            values = ais.unsummed(target, ais.draw(self._next_key(), self._reference, _RUNS))
            found.append(self._climbed(_Runs(target, values, np.zeros(_RUNS)), 0.0, target))
            self._anchors_left -= 1
            self._anchored_variance = found[-1].estimate.stderr ** 2
        if self._runs is not None:
            low, high = found[0].estimate.interval[1], _best(found).estimate.interval[0]
            self.largest_loss = max(self.largest_loss, high - low)
        self._runs = _best(found)
        return self._runs.estimate

    def saved(self) -> dict[str, Any] | None:
        if self._runs is None:
            return None
        arrays, anchors = (
            self._ops.saved((self._key, self._scouts)),
            (self._anchors_left, self._anchored_variance, self._strikes, self.largest_loss),
        )
        rng = self._rng.bit_generator.state
        return {"arrays": arrays, "rng": rng, "anchors": anchors, "runs": tuple(self._runs[1:])}

    def restore(self, saved: dict[str, Any], target: Target) -> None:
        """`target` is that of the last update. Between two stages, any reference serves."""
        self._reference, self._runs = own_reference(target), _Runs(target, *saved["runs"])
        like = (
            compiled_start(self._key, target, BlockGibbs(), _RUNS, {})
            if target.non_conjugate
            else None
        )
        self._key, self._scouts = self._ops.restored((self._key, like), saved["arrays"])
        self._rng.bit_generator.state = saved["rng"]
        self._anchors_left, self._anchored_variance, self._strikes, self.largest_loss = saved[
            "anchors"
        ]

    def _tune(self, target: Target) -> None:
        """Chains of their own keep the step sizes up to date."""
        if self._scouts is not None:
            settings = BlockGibbs(), self._scouts, _MIN_RUNGS
            self._scouts = compiled_advance(self._next_key(), target, *settings, tune=True)[1]
        elif target.non_conjugate:
            self._scouts = ais.pilot(self._next_key(), target, _RUNS)

    def _climbed(self, runs: _Runs, beta: float, target: Target) -> _Runs:
        """From `beta` of the way between the reference and the runs' own target."""
        state = ChainState(runs.values, {} if self._scouts is None else self._scouts.tuning)
        route = _leg(self._reference, runs.target, beta, target)
        betas = np.linspace(0, 1, 1 + (self._rungs if beta else self._anchor_rungs))
        state, gained = ais.climb(self._next_key(), route, state, betas, _RUNS)
        return runs._replace(
            target=target, values=state.values, log_weights=runs.log_weights + gained
        )

    def _resampled(self, runs: _Runs) -> _Runs:
        """Systematically, if the weights have grown uneven or there are too many."""
        weights, (count,) = ais.Weights(runs.log_weights), _RUNS
        if len(weights.log) == count and not weights.effective_size < count / 2:
            return runs
        ends = np.exp(weights.log - weights.log_mean).cumsum() * count / len(weights.log)
        picks = np.searchsorted(ends, np.arange(count) + self._rng.random()).clip(max=len(ends) - 1)
        values = tree_map(lambda x: self._ops.take(x, picks, axis=0), runs.values)
        so_far = runs.estimate
        return _Runs(runs.target, values, np.zeros(_RUNS), so_far.value, so_far.stderr**2)

    def _next_key(self) -> Key:
        self._key, key = self._ops.split(self._key)
        return key


def _best(found: list[_Runs]) -> _Runs:
    return max(found, key=lambda runs: runs.estimate.value - 2 * runs.estimate.stderr)


@compiled()
def _leg(reference: Target, origin: Target, beta: Array, target: Target) -> Polyline:
    return Polyline.joining(reference, [(origin, beta), (target, 1.0)])
