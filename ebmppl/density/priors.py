"""Sparse priors on real codes. No field leaves them in their family, so they aren't conjugate.

Their parameters are shaped (..., units).
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from ebmppl.arrays import Array, Key, Shape, array_tree, backend


class Prior(ABC):
    """A normalized sparse prior on the units of a layer."""

    scale: Array
    is_sharp: ClassVar[bool] = True
    """Whether the prior has a kink, at which a mode has exact zeros. If so, it is log-concave."""
    is_nonnegative: ClassVar[bool] = False

    @abstractmethod
    def log_prob(self, x: Array) -> Array:
        """The log density at `x`, summed over the units."""

    @abstractmethod
    def sample(self, key: Key, shape: Shape) -> Array: ...

    def shrunk(self, x: Array, step: Array) -> Array:
        """The z that minimizes |z − x|² / (2 · step) − log p(z), if the prior is sharp."""
        return x

    def inside(self, x: Array) -> Array:
        """The point of the support that is nearest to `x`."""
        return x

    def shared_in_groups(self, x: Array) -> Array:
        """Average each unit's value over the units that shrink together."""
        return x


class ScaleMixture(Prior):
    """A mixture of Normals about `loc`.

    Its log density is convex in the squares u = (x − loc)², so its expectation is at least its
    value at E u (Palmer, Wipf, Kreutz-Delgado and Rao 2005).
    """

    loc: Array

    def log_prob(self, x: Array) -> Array:
        return self.log_prob_at((x - self.loc) ** 2)

    @property
    def base_precision(self) -> Array:
        """The precision of the Normal which, with no data, makes the bound tightest."""
        return self.scale**-2

    @abstractmethod
    def log_prob_at(self, squares: Array) -> Array:
        """The log density as a function of the squares (x − loc)², summed over the units."""

    @abstractmethod
    def precision_at(self, squares: Array) -> Array:
        """The precision of the Normal whose log density is a lower bound, tight at `squares`."""


@array_tree
@dataclass(frozen=True, eq=False)
class Laplace(ScaleMixture):
    """The prior exp(−|x − loc| / scale), with |·| the length of a group of consecutive units."""

    loc: Array
    scale: Array
    group_size: int = field(default=1, metadata={"static": True})

    @property
    def base_precision(self) -> Array:
        return self.scale**-2 / self.group_size

    def shared_in_groups(self, x: Array) -> Array:
        if self.group_size == 1:
            return x
        means = x.reshape((*x.shape[:-1], -1, self.group_size)).mean(-1)
        return backend(x).xp.repeat(means, self.group_size, axis=-1)

    def log_prob(self, x: Array) -> Array:
        if self.group_size > 1:
            return super().log_prob(x)
        return self._log_prob(abs(x - self.loc))

    def log_prob_at(self, squares: Array) -> Array:
        return self._log_prob(self._lengths(squares))

    def precision_at(self, squares: Array) -> Array:
        return 1 / (self.scale * self._lengths(squares))

    def sample(self, key: Key, shape: Shape) -> Array:
        """Draw a uniform direction, and a length that is a sum of `group_size` exponentials."""
        ops = backend(key)
        direction_key, length_key = ops.split(key)
        direction = ops.normal(direction_key, shape, self.scale)
        exponentials = -ops.xp.log(ops.uniform(length_key, shape, self.scale))
        length = self.group_size * self.shared_in_groups(exponentials)
        return self.loc + self.scale * length * direction / self._lengths(direction**2)

    def shrunk(self, x: Array, step: Array) -> Array:
        ops, offset, width = backend(x), x - self.loc, step / self.scale
        if self.group_size == 1:
            return self.loc + ops.soft_threshold(offset, width)
        return self.loc + offset * ops.xp.clip(1 - width / self._lengths(offset * offset), min=0.0)

    def _lengths(self, squares: Array) -> Array:
        """The length of each unit's group. The floor keeps the gradient at 0 finite."""
        xp = backend(squares).xp
        return xp.sqrt(xp.clip(self.group_size * self.shared_in_groups(squares), min=1e-24))

    def _log_prob(self, lengths: Array) -> Array:
        size = self.group_size
        log_mass = math.lgamma(size) - math.lgamma(size / 2) + math.log(2 * math.pi ** (size / 2))
        log_scale = backend(lengths).xp.log(self.scale)
        return -((lengths / self.scale + log_mass) / size + log_scale).sum(-1)


@array_tree
@dataclass(frozen=True, eq=False)
class StudentT(ScaleMixture):
    """Student's t prior, with `df` degrees of freedom."""

    loc: Array
    scale: Array
    df: Array
    is_sharp = False

    def log_prob_at(self, squares: Array) -> Array:
        ops, half, width = backend(squares), self.df / 2, self.df * self.scale**2
        log_mass = ops.lgamma(half) - ops.lgamma(half + 0.5) + 0.5 * ops.xp.log(math.pi * width)
        return -((half + 0.5) * ops.xp.log1p(squares / width) + log_mass).sum(-1)

    def precision_at(self, squares: Array) -> Array:
        return (self.df + 1) / (self.df * self.scale**2 + squares)

    def sample(self, key: Key, shape: Shape) -> Array:
        """Draw by Bailey's (1994) polar method."""
        ops = backend(key)
        radial, angular = (ops.uniform(k, shape, self.scale) for k in ops.split(key))
        radius = ops.xp.sqrt(self.df * ops.xp.expm1(-2 / self.df * ops.xp.log(radial)))
        return self.loc + self.scale * radius * ops.xp.cos(2 * math.pi * angular)


@array_tree
@dataclass(frozen=True, eq=False)
class Exponential(Prior):
    """The prior exp(−x / scale) on nonnegative codes."""

    scale: Array

    is_nonnegative = True

    def log_prob(self, x: Array) -> Array:
        xp = backend(x).xp
        return xp.where(x >= 0, -x / self.scale - xp.log(self.scale), -math.inf).sum(-1)

    def sample(self, key: Key, shape: Shape) -> Array:
        ops = backend(key)
        return -self.scale * ops.xp.log(ops.uniform(key, shape, self.scale))

    def shrunk(self, x: Array, step: Array) -> Array:
        return backend(x).xp.clip(x - step / self.scale, min=0.0)

    def inside(self, x: Array) -> Array:
        return backend(x).xp.clip(x, min=0.0)
