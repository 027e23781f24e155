"""The Metropolis–Hastings test, and step sizes that are tuned by its outcome."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from ebmppl.arrays import Array, Key, backend, tree_map
from ebmppl.density.target import Values
from ebmppl.kernels.base import Tune

T = TypeVar("T")

_MIN_GAIN = 0.01
"""The floor under an update's size, so that adaptation keeps up with a model in training."""


def acceptance(log_ratio: Array) -> Array:
    """The acceptance probability min(1, ratio), which is 0 where the ratio is NaN."""
    xp = backend(log_ratio).xp
    return xp.where(log_ratio >= 0, 1.0, xp.where(log_ratio < 0, xp.exp(log_ratio), 0.0))


def accepted(key: Key, probability: Array, proposed: T, current: T) -> T:
    """Take each copy's proposed values with this probability, and else keep the current ones."""
    ops = backend(key)
    takes = ops.uniform(key, tuple(probability.shape), probability) < probability
    return tree_map(lambda new, old: ops.xp.where(takes[..., None], new, old), proposed, current)


def gain(count: Array) -> Array:
    """The size of a Robbins–Monro update, after `count` earlier ones."""
    return _MIN_GAIN + (1 + count) ** -0.6


class StepSize(NamedTuple):
    """The log of each copy's step size, and the number of times that it has been tuned."""

    log: Array
    count: Array

    @classmethod
    def of(cls, log: float, x: Array) -> StepSize:
        """A first step size, exp(`log`), for each copy of the flat values `x`."""
        zero = backend(x).xp.zeros_like(x[..., 0])
        return cls(zero + log, zero)

    def adapted(self, excess_acceptance: Array, tune: Tune) -> StepSize:
        return StepSize(self.log + tune * gain(self.count) * excess_acceptance, self.count + tune)


class Scales(NamedTuple):
    """A step size, and a running estimate of each unit's variance, which shape a proposal."""

    step: StepSize
    mean: Values
    variance: Values

    @classmethod
    def of(cls, step: float, values: Values) -> Scales:
        first = next(iter(values.values()))
        ones = tree_map(backend(first).xp.ones_like, values)
        return cls(StepSize.of(math.log(step), first), values, ones)

    def adapted(self, x: Values, excess_acceptance: Array, tune: Tune) -> Scales:
        # Old draws fade as the cube of their age, so that the start is soon forgotten.
        rate = (tune * (0.001 + 3 / (30 + self.step.count)))[..., None]
        deviations = tree_map(lambda x, mean: x - mean, x, self.mean)
        return Scales(
            self.step.adapted(excess_acceptance, tune),
            tree_map(lambda mean, d: mean + rate * d, self.mean, deviations),
            tree_map(lambda v, d: (1 - rate) * (v + rate * d * d), self.variance, deviations),
        )
