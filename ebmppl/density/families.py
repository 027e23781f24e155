"""Unit families. Each has the density exp(linear·x − precision·x²/2) on its own support.

A coupling adds its field to the natural parameters, so every family here is closed under couplings.
Layers are flat: the last axis runs over units, in consecutive groups of `group_size` that are drawn
together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, Shape, backend

HALF_LOG_TWO_PI = float(0.5 * np.log(2 * np.pi))
NEVER = -1e9
"""For a one-hot unit that is never on. It is only ever multiplied by 0, or exponentiated."""


class Natural(NamedTuple):
    """Natural parameters, shaped (..., units). Those that a family or a term lacks are None."""

    linear: Array
    precision: Array = None
    gate: Array = None
    """What a spike-and-slab unit gains by not being 0."""
    power: Array = None
    """The coefficient of a Gamma unit's logarithm."""

    def unit_scores(self, x: Array) -> Array:
        """The unnormalized log density of each unit at `x`."""
        slope = 0.0 if self.linear is None else self.linear
        scores = (slope if self.precision is None else slope - 0.5 * self.precision * x) * x
        if self.power is not None:
            scores = scores + self.power * backend(x).xp.log(_above_zero(x))
        return scores if self.gate is None else scores + self.gate * (x != 0)

    def plus(self, other: Natural) -> Natural:
        pairs = zip(self, other, strict=True)
        return Natural(*(b if a is None else a if b is None else a + b for a, b in pairs))


class Moments(NamedTuple):
    """The mean and variance of each unit over `size` draws, in NumPy."""

    size: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> Moments:
        return cls(len(draws), draws.mean(0, dtype=np.float64), draws.var(0).astype(np.float64))


class Family(ABC):
    """How the units of a layer are distributed. `bias` is the declared logits or loc."""

    support: ClassVar[str]
    """The values a unit may take, in words."""

    @property
    def group_size(self) -> int:
        return 1

    @property
    def states(self) -> np.ndarray | None:
        """Every state of one group, shaped (states, group_size); None if it is continuous."""
        return None

    @property
    def event_dim(self) -> int:
        """That of the family's distribution, as the hosts count it."""
        return int(self.group_size > 1)

    def holds(self, x: Array) -> Array:
        """Whether each event of `x` lies in the support."""
        return self.contains(x if self.event_dim else x[..., None]).all(-1)

    def slope(self, scale: Array | None) -> Array | float:
        """The factor that turns a bias into a linear parameter."""
        return 1.0

    def natural(self, bias: Array, scale: Array | None, logits: Array | None = None) -> Natural:
        return Natural(bias)

    def blank(self, zeros: Array) -> Natural:
        """Parameters that add nothing."""
        return Natural(zeros)

    def quadratic(self, linear: Array, curvature: Array) -> Natural:
        """The term linear·x − curvature·x²/2 of each unit, up to a constant. Here x² = x."""
        return Natural(linear - 0.5 * curvature)

    def grouped(self, x: Array) -> Array:
        """Reshape (..., units) to (..., groups, group_size)."""
        return x.reshape((*x.shape[:-1], x.shape[-1] // self.group_size, self.group_size))

    @abstractmethod
    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        """Draw an array of `shape`, to which the parameters broadcast."""

    @abstractmethod
    def mean(self, natural: Natural) -> Array: ...

    @abstractmethod
    def log_normalizer(self, natural: Natural) -> Array:
        """The log of each group's total mass, shaped (..., groups)."""

    @abstractmethod
    def contains(self, x: Array) -> Array:
        """Whether each group of `x`, which may be a NumPy array, lies in the support."""

    @abstractmethod
    def matching_bias(self, moments: Moments) -> np.ndarray:
        """The bias with these means, after one imagined draw of each state keeps it finite."""


@dataclass(frozen=True)
class Bernoulli(Family):
    support = "0 or 1"

    @property
    def states(self) -> np.ndarray:
        return np.array([[0.0], [1.0]])

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        return backend(key).bernoulli(key, natural.linear, shape)

    def mean(self, natural: Natural) -> Array:
        return backend(natural.linear).sigmoid(natural.linear)

    def log_normalizer(self, natural: Natural) -> Array:
        return backend(natural.linear).softplus(natural.linear)

    def contains(self, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def matching_bias(self, moments: Moments) -> np.ndarray:
        return _log_odds(moments.mean, 1 - moments.mean, moments.size)


@dataclass(frozen=True)
class Spin(Family):
    support = "-1 or +1"

    @property
    def states(self) -> np.ndarray:
        return np.array([[-1.0], [1.0]])

    def slope(self, scale: Array | None) -> float:
        return 0.5

    def natural(self, bias: Array, scale: Array | None, logits: Array | None = None) -> Natural:
        return Natural(0.5 * bias)

    def quadratic(self, linear: Array, curvature: Array) -> Natural:
        return Natural(linear)

    def mean(self, natural: Natural) -> Array:
        return backend(natural.linear).xp.tanh(natural.linear)

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        return 2 * backend(key).bernoulli(key, 2 * natural.linear, shape) - 1

    def log_normalizer(self, natural: Natural) -> Array:
        return backend(natural.linear).softplus(2 * natural.linear) - natural.linear

    def contains(self, x: Array) -> Array:
        return (x == -1) | (x == 1)

    def matching_bias(self, moments: Moments) -> np.ndarray:
        return _log_odds((1 + moments.mean) / 2, (1 - moments.mean) / 2, moments.size)


@dataclass(frozen=True)
class OneHot(Family):
    num_units: int
    allow_off: bool = False

    support = "0 or 1, with exactly one unit of each group on (at most one, with allow_off)"

    @classmethod
    def of(cls, logits_shape: Shape, allow_off: bool) -> OneHot:
        if not logits_shape:
            raise ValueError("OneHot needs logits with an axis of units, but they are a scalar.")
        return cls(logits_shape[-1], bool(allow_off))

    @property
    def group_size(self) -> int:
        return self.num_units

    @property
    def event_dim(self) -> int:
        return 1

    @property
    def states(self) -> np.ndarray:
        return np.eye(self.num_units + self.allow_off, self.num_units)

    def _state_logits(self, natural: Natural) -> Array:
        xp = backend(natural.linear).xp
        logits = self.grouped(natural.linear)
        if not self.allow_off:
            return logits
        return xp.concat([logits, xp.zeros_like(logits[..., :1])], axis=-1)

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        ops, logits = backend(key), self._state_logits(natural)
        chosen = choice(key, logits, (*shape[:-1], *logits.shape[-2:]))
        units = ops.asarray(np.arange(self.num_units), chosen)
        return ops.xp.astype(units == chosen, logits.dtype).reshape(shape)

    def log_normalizer(self, natural: Natural) -> Array:
        return backend(natural.linear).logsumexp(self._state_logits(natural), -1)

    def mean(self, natural: Natural) -> Array:
        log_means = self.grouped(natural.linear) - self.log_normalizer(natural)[..., None]
        return backend(log_means).xp.exp(log_means).reshape(natural.linear.shape)

    def log_prob(self, logits: Array, x: Array) -> Array:
        """For one group. A unit that is off adds nothing, even if its logit is −∞."""
        chosen = backend(logits).xp.where(x != 0, logits, 0.0) * x
        return chosen.sum(-1) - self.log_normalizer(Natural(logits))[..., 0]

    def contains(self, x: Array) -> Array:
        groups = self.grouped(x)
        num_on = groups.sum(-1)
        allowed = num_on <= 1 if self.allow_off else num_on == 1
        return ((groups == 0) | (groups == 1)).all(-1) & allowed

    def matching_bias(self, moments: Moments) -> np.ndarray:
        on = self.grouped(moments.mean)
        baseline = 1 - on.sum(-1, keepdims=True) if self.allow_off else 1 / self.num_units
        return _log_odds(on, baseline, moments.size).reshape(moments.mean.shape)


class Continuous(Family):
    """Real units. `bias` is the declared loc."""

    def slope(self, scale: Array) -> Array:
        return 1 / (scale * scale)

    def quadratic(self, linear: Array, curvature: Array) -> Natural:
        return Natural(linear, curvature)

    def matching_bias(self, moments: Moments) -> np.ndarray:
        return moments.mean


@dataclass(frozen=True)
class Normal(Continuous):
    support = "any finite number"

    def natural(self, bias: Array, scale: Array, logits: Array | None = None) -> Natural:
        precision = self.slope(scale)
        return Natural(bias * precision, precision)

    def blank(self, zeros: Array) -> Natural:
        return Natural(zeros, zeros)

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        ops = backend(key)
        noise = ops.normal(key, shape, natural.linear) * ops.xp.sqrt(natural.precision)
        return (natural.linear + noise) / natural.precision

    def mean(self, natural: Natural) -> Array:
        return natural.linear / natural.precision

    def log_normalizer(self, natural: Natural) -> Array:
        linear, precision, *_ = natural
        log_precision = backend(linear).xp.log(precision)
        return 0.5 * (linear * linear / precision - log_precision) + HALF_LOG_TWO_PI

    def contains(self, x: Array) -> Array:
        return abs(x) < np.inf


@dataclass(frozen=True)
class SpikeAndSlab(Continuous):
    """A point mass at 0 beside a Normal slab. The slabs of one pool are on or off together."""

    pool_size: int = 1
    support = "any finite number, with each pool either all 0 or nowhere 0"

    @property
    def group_size(self) -> int:
        return self.pool_size

    def natural(self, bias: Array, scale: Array, logits: Array = None) -> Natural:
        """`logits` has an entry for each unit, which is its pool's."""
        slab = Normal().natural(bias, scale)
        return slab._replace(gate=logits / self.pool_size - Normal().log_normalizer(slab))

    def blank(self, zeros: Array) -> Natural:
        return Natural(zeros, zeros, zeros)

    def spike_logits(self, natural: Natural) -> Array:
        """The log-odds that each pool is on, with its slabs integrated out."""
        return self.grouped(natural.gate + Normal().log_normalizer(natural)).sum(-1)

    def for_units(self, x: Array) -> Array:
        """Repeat each pool's figure for its units."""
        return x if self.pool_size == 1 else backend(x).xp.repeat(x, self.pool_size, axis=-1)

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        ops, pools = backend(key), (*shape[:-1], shape[-1] // self.pool_size)
        spike_key, slab_key = ops.split(key)
        spikes = ops.bernoulli(spike_key, self.spike_logits(natural), pools)
        return self.for_units(spikes) * nonzero(Normal().sample(slab_key, natural, shape))

    def mean(self, natural: Natural) -> Array:
        rates = backend(natural.linear).sigmoid(self.spike_logits(natural))
        return self.for_units(rates) * Normal().mean(natural)

    def log_normalizer(self, natural: Natural) -> Array:
        return backend(natural.linear).softplus(self.spike_logits(natural))

    def contains(self, x: Array) -> Array:
        pools = self.grouped(x)
        return (abs(pools) < np.inf).all(-1) & ((pools == 0).all(-1) | (pools != 0).all(-1))


@dataclass(frozen=True)
class Gamma(Family):
    """Positive units. `bias` is the declared rate, and `scale` holds the concentration."""

    support = "any number above 0"

    def slope(self, scale: Array | None) -> float:
        return -1.0

    def natural(self, bias: Array, scale: Array, logits: Array | None = None) -> Natural:
        return Natural(-bias, power=scale - 1)

    def blank(self, zeros: Array) -> Natural:
        return Natural(zeros, power=zeros)

    def sample(self, key: Key, natural: Natural, shape: Shape) -> Array:
        """NaN where a field has left no positive rate."""
        ops, rate = backend(key), -natural.linear
        draws = ops.gamma(key, ops.xp.broadcast_to(natural.power + 1, shape))
        return ops.xp.where(rate > 0, _above_zero(draws / rate), np.nan)

    def mean(self, natural: Natural) -> Array:
        return -(natural.power + 1) / natural.linear

    def log_normalizer(self, natural: Natural) -> Array:
        ops, concentration = backend(natural.linear), natural.power + 1
        log_rate = ops.xp.log(ops.xp.clip(-natural.linear, min=0.0))
        return ops.lgamma(concentration) - concentration * log_rate

    def contains(self, x: Array) -> Array:
        return (x > 0) & (x < np.inf)

    def matching_bias(self, moments: Moments) -> np.ndarray:
        return 1 / moments.mean


def _above_zero(x: Array) -> Array:
    xp = backend(x).xp
    return xp.clip(x, min=float(xp.finfo(x.dtype).smallest_normal))


def nonzero(slab: Array) -> Array:
    """A slab that rounds to exactly 0 would be read as switched off."""
    return backend(slab).xp.where(slab == 0, 1e-30, slab)


def choice(key: Key, logits: Array, shape: Shape) -> Array:
    """An index drawn by softmax(logits) over the last axis of `shape`, which is kept."""
    ops = backend(key)
    gumbel = -ops.xp.log(-ops.xp.log(ops.uniform(key, shape, logits)))
    return ops.xp.argmax(logits + gumbel, axis=-1, keepdims=True)


def _log_odds(share: np.ndarray, baseline: np.ndarray | float, count: int) -> np.ndarray:
    return np.log1p(count * share) - np.log1p(count * baseline)
