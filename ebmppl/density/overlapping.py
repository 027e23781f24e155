"""A sparse prior on groups of units that overlap, as on a topographic map.

Each group's term is a scale mixture of Normals. Given their precisions the units are independent,
so Gibbs sampling mixes within a few sweeps. That gives the draws, and the normalizer.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, array_tree, backend
from ebmppl.density.priors import ScaleMixture

SMOOTHING = 0.01
"""What is added to each group's squared length, so that the density has no kink."""

_NUM_SWEEPS, _NUM_NODES, _NUM_CHAINS = 30, 8, 200


@dataclass(frozen=True)
class Groups:
    """A matrix with each unit's weight in each group, shaped (groups, units), which is hashable."""

    shape: tuple[int, int]
    content: bytes

    @classmethod
    def of(cls, matrix: np.ndarray) -> Groups:
        return cls((len(matrix), matrix.shape[1]), np.asarray(matrix, "<f8").tobytes())

    @property
    def matrix(self) -> np.ndarray:
        return np.frombuffer(self.content, "<f8").reshape(self.shape)

    @property
    def rates(self) -> np.ndarray:
        """The rates of independent Laplace units of a like spread."""
        return (self.matrix / np.sqrt(self.matrix.sum(1, keepdims=True))).sum(0)


@array_tree
@dataclass(frozen=True, eq=False)
class Overlapping(ScaleMixture):
    """The prior ∝ exp(−Σ_g √(SMOOTHING + Σ_j groups[g, j] · ((x_j − loc_j) / scale_j)²))."""

    loc: Array
    scale: Array
    groups: Groups = field(metadata={"static": True})
    is_sharp = False

    @property
    def base_precision(self) -> Array:
        """The precision at which the bound is tightest, if every unit has the same variance."""
        each = self.groups.rates
        return backend(self.scale).asarray(each * each, self.scale) * self.scale**-2

    def log_prob_at(self, squares: Array) -> Array:
        log_volume = backend(squares).xp.log(self.scale).sum(-1) + _log_mass(self.groups)
        return -self._lengths(squares * self.scale**-2).sum(-1) - log_volume

    def precision_at(self, squares: Array) -> Array:
        return (1 / self._lengths(squares * self.scale**-2)) @ self._matrix * self.scale**-2

    def sample(self, key: Key, shape: Shape) -> Array:
        """Draw by Gibbs sweeps from a Normal of about the right size."""
        ops = backend(key)

        def sweep(_: Any, carry: tuple[Key, Array]) -> tuple[Key, Array]:
            key, normal_key, uniform_key, unit_key = ops.split(carry[0], 4)
            lengths = self._lengths(carry[1] ** 2)
            normal = ops.normal(normal_key, tuple(lengths.shape), lengths)
            uniform = ops.uniform(uniform_key, tuple(lengths.shape), lengths)
            precision = _inverse_gaussian(ops.xp, 1 / lengths, normal, uniform) @ self._matrix
            return key, ops.normal(unit_key, shape, lengths) * precision**-0.5

        key, start_key = ops.split(key)
        start = ops.normal(start_key, shape, self.scale) * self.base_precision**-0.5 / self.scale
        return self.loc + self.scale * ops.loop(_NUM_SWEEPS, sweep, (key, start))[1]

    @property
    def _matrix(self) -> Array:
        return backend(self.scale).asarray(self.groups.matrix, self.scale)

    def _lengths(self, squares: Array) -> Array:
        return (SMOOTHING + squares @ self._matrix.mT) ** 0.5


def _inverse_gaussian(xp: Any, mean: Array, normal: Array, uniform: Array) -> Array:
    """Inverse Gaussian draws of shape 1 (Michael, Schucany and Haas 1976)."""
    half = 0.5 * mean * normal * normal
    ratio = 1 + half + (half * (2 + half)) ** 0.5
    return mean * xp.where(uniform * (1 + ratio) < ratio, 1 / ratio, ratio)


@functools.cache
def _log_mass(groups: Groups) -> float:
    """The log of the prior's total mass at a scale of 1, to about 0.002 · √units.

    It is found by thermodynamic integration, from independent Laplace units of a like spread. All
    the weights of the path's terms are positive, so each of its steps is such a prior too.
    """
    matrix, rates, rng = groups.matrix, groups.rates, np.random.default_rng(0)
    nodes, weights = np.polynomial.legendre.leggauss(_NUM_NODES)
    shares = ((1 + nodes) / 2)[:, None, None]
    x, slopes = rng.laplace(size=(_NUM_NODES, _NUM_CHAINS, len(rates))) / rates, []

    def precisions(lengths: np.ndarray, share: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal(lengths.shape), rng.random(lengths.shape)
        return share**2 * _inverse_gaussian(np, 1 / (share * lengths), *noise)

    for _ in range(3 * _NUM_SWEEPS):
        together, alone = np.sqrt(SMOOTHING + (x * x) @ matrix.T), rates * abs(x)
        slopes.append((alone.sum(-1) - together.sum(-1)).mean(-1))
        precision = precisions(together, shares) @ matrix + precisions(alone, 1 - shares) * rates**2
        x = rng.standard_normal(x.shape) * precision**-0.5
    start = len(rates) * math.log(2) - np.log(rates).sum()
    return float(start + 0.5 * weights @ np.mean(slopes[_NUM_SWEEPS // 2 :], 0))


def on_a_torus(side: int, width: int) -> np.ndarray:
    """The groups of a square map whose edges wrap round: one square of units at each place.

    The weights of a group add up to 1.
    """
    ring = (np.subtract.outer(np.arange(side), np.arange(side)) % side < width) / width
    return np.kron(ring, ring)
