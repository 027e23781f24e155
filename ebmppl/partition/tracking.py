"""Follow log Z through a training run, by annealing one set of runs along with it.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra 2006). Most of what changes from one
stage to the next is the optimizer's jitter, and runs that followed that would gather error at every
stage. So they stay at a moving average of the stages, and make a side trip to each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, backend, compiled, tree_map
from ebmppl.density.families import Moments
from ebmppl.density.paths import Polyline
from ebmppl.density.references import matched_reference, own_reference
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import ChainState, compiled_advance, compiled_start
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.partition import ais, near_data
from ebmppl.partition.estimate import Estimate

_RUNS = (100,)
_PULL = 0.2
"""The share of the way to each stage that the moving average goes."""
_COUNTERS = "_anchors_left", "_anchored_variance", "_strikes", "largest_loss"
_ANCHOR_SHARE = 0.25
"""The share of the rungs that goes to a climb from independent units."""
_MAX_ANCHORS, _MAX_VARIANCE = 3, 0.25**2
_MAX_STRIKES, _HOPELESS = 2, 10.0
"""The limits on draws near the data.

They are given up once they fall `_HOPELESS` nats short, `_MAX_STRIKES` times in a row.
"""
_MIN_ANCHOR_RUNGS, _MIN_RUNGS = 100, 10


class _Runs(NamedTuple):
    """A weighted set of annealing runs, and the target that they have reached."""

    target: Target
    values: Values
    log_weights: np.ndarray
    log_z: float = 0.0
    """The log Z that the weights had gathered when last evened out. `variance` is its variance."""
    variance: float = 0.0

    @property
    def estimate(self) -> Estimate:
        weights = ais.Weights(self.log_weights)
        stderr = math.sqrt(self.variance + weights.stderr**2)
        return Estimate(self.log_z + float(weights.log_mean), stderr, "ais")


class Tracker:
    """An estimator of log Z at each stage of training.

    It spends `num_rungs` in all, and up to half as many again if its error grows.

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
        """Estimate log Z of the next stage, given some data and roughly its units' `moments`."""
        self._tune(target)
        followed = [] if self._runs is None else [self._follow(self._runs, target)]
        found = followed + self._near_the_data(target, visible, followed)
        limit = _MAX_VARIANCE + 2 * self._anchored_variance
        if self._anchors_left and not (self._runs and self._runs.estimate.stderr**2 <= limit):
            found.append(self._anchor(target, moments()))
        best = max(found, key=lambda runs: runs.estimate.interval[0])
        loss = best.estimate.interval[0] - found[0].estimate.interval[1]
        self.largest_loss = max(self.largest_loss, loss)
        if self._runs is None or loss > 0 or best.estimate.stderr < self._runs.estimate.stderr:
            self._runs = best
        return best.estimate

    def saved(self) -> dict[str, Any] | None:
        if self._runs is None:
            return None
        return {
            "arrays": self._ops.saved((self._key, self._scouts, self._runs.target)),
            "runs": tuple(self._runs[1:]),
            "rng": self._rng.bit_generator.state,
            **{name: vars(self)[name] for name in _COUNTERS},
        }

    def restore(self, saved: dict[str, Any], like: Target) -> None:
        """Restore a `saved` state, given the model at any params as `like`.

        Between two stages, any reference serves.
        """
        self._reference, scouts = own_reference(like), None
        if like.non_conjugate:
            scouts = compiled_start(self._key, like, BlockGibbs(), _RUNS, {})
        outline = self._key, scouts, _along(self._reference, like, 1.0, like, 1.0)[1]
        self._key, self._scouts, target = self._ops.restored(outline, saved["arrays"])
        self._runs, self._rng.bit_generator.state = _Runs(target, *saved["runs"]), saved["rng"]
        vars(self).update({name: saved[name] for name in _COUNTERS})

    def _follow(self, runs: _Runs, target: Target) -> _Runs:
        """Move the runs a part of the way to `target`, and return a copy that went all of it."""
        path, average = _along(self._reference, runs.target, 1.0, target, _PULL)
        betas, cut = np.linspace(0, 1, self._rungs + 1), round(_PULL * self._rungs)
        betas[cut] = _PULL
        self._runs = self._climbed(self._resampled(runs), path, betas[: cut + 1], average)
        return self._climbed(
            self._runs,
            path,
            betas[cut:],
            _along(self._reference, runs.target, 1.0, target, 1.0)[1],
        )

    def _anchor(self, target: Target, moments: Mapping[str, Moments]) -> _Runs:
        """Anneal a new set of runs to `target`, from independent units with these moments."""
        self._reference = matched_reference(target, moments)
        path, end = _along(self._reference, target, 0.0, target, 1.0)
        values = ais.unsummed(target, ais.draw(self._next_key(), self._reference, _RUNS))
        betas = np.linspace(0, 1, self._anchor_rungs + 1)
        runs = self._climbed(_Runs(end, values, np.zeros(_RUNS)), path, betas, end)
        self._anchors_left, self._anchored_variance = (
            self._anchors_left - 1,
            runs.estimate.stderr**2,
        )
        return runs

    def _near_the_data(self, target: Target, visible: Values, followed: list[_Runs]) -> list[_Runs]:
        """A list of one set of runs drawn near the data, or of none if that doesn't apply."""
        if not (followed and self._strikes < _MAX_STRIKES and near_data.applies(target, visible)):
            return []
        values, log_weights = near_data.weighted_draws(self._next_key(), target, visible)
        near = _Runs(followed[0].target, values, self._ops.to_numpy(log_weights).astype(float))
        is_hopeless = near.estimate.value < followed[0].estimate.value - _HOPELESS
        self._strikes = self._strikes + 1 if is_hopeless else 0
        return [near]

    def _tune(self, target: Target) -> None:
        """Keep the step sizes up to date, on chains of their own."""
        if self._scouts is not None:
            settings = BlockGibbs(), self._scouts, _MIN_RUNGS
            self._scouts = compiled_advance(self._next_key(), target, *settings, tune=True)[1]
        elif target.non_conjugate:
            self._scouts = ais.pilot(self._next_key(), target, _RUNS)

    def _climbed(self, runs: _Runs, path: Polyline, betas: np.ndarray, end: Target) -> _Runs:
        """Anneal `runs` along `path` through `betas`, to the target `end`."""
        state = ChainState(runs.values, {} if self._scouts is None else self._scouts.tuning)
        state, gained = ais.climb(self._next_key(), path, state, betas, _RUNS)
        return runs._replace(target=end, values=state.values, log_weights=runs.log_weights + gained)

    def _resampled(self, runs: _Runs) -> _Runs:
        """Resample the runs systematically, if their weights are uneven or there are too many."""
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


@compiled()
def _along(
    reference: Target, origin: Target, beta: Array, target: Target, share: Array
) -> tuple[Polyline, Target]:
    """The line to `target` from `beta` of the way to `origin`, and a point along it."""
    path = Polyline.joining(reference, [(origin, beta), (target, 1.0)])
    return path, path.at(target.ops.asarray(share, target.offset))
