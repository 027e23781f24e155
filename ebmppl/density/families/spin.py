"""Units that are −1 or +1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ebmppl.arrays import Array, Key, Shape, backend
from ebmppl.density.families.base import Increment, Moments
from ebmppl.density.families.finite import Binary, Linear, log_odds


@dataclass(frozen=True)
class Spin(Binary):
    """The family of units that are −1 or +1."""

    distributions: ClassVar = {"Spin": ("logits",)}
    support = "-1 or +1"
    constant_square = 1.0

    @property
    def states(self) -> np.ndarray:
        return np.array([[-1.0], [1.0]])

    @property
    def activation(self) -> str:
        return "tanh"

    def natural(self, bias: Array, *others: Array) -> Linear:
        return Linear(0.5 * bias)

    def bias_gain(self, *others: Array) -> float:
        return 0.5

    def matching_bias(self, moments: Moments) -> np.ndarray:
        return log_odds((1 + moments.mean) / 2, (1 - moments.mean) / 2, moments.size)

    def advice(self, values: np.ndarray) -> str:
        return "For 0/1 data, pass 2.0 * data - 1, or declare the layer Bernoulli."

    def log_normalizer(self, natural: Linear) -> Array:
        return backend(natural.linear).softplus(2 * natural.linear) - natural.linear

    def mean(self, natural: Linear) -> Array:
        return backend(natural.linear).xp.tanh(natural.linear)

    def variance(self, natural: Linear) -> Array:
        return 1 - self.mean(natural) ** 2

    def on_probability(self, natural: Linear) -> Array:
        return (self.mean(natural) + 1) / 2

    def sample(self, key: Key, natural: Linear, shape: Shape) -> Array:
        return 2 * backend(key).bernoulli(key, 2 * natural.linear, shape) - 1

    def quadratic(self, linear: Array, curvature: Array) -> Increment:
        return {"linear": linear}
