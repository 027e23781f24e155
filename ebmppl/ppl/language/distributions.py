"""What the hosts' versions of our distributions share."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ebmppl.arrays import Array, Backend, Key, Shape, backend, detached, to_numpy
from ebmppl.density import overlapping, priors
from ebmppl.density.families import Linear, one_hot, spike_and_slab, spin
from ebmppl.density.links import linear_predictor
from ebmppl.errors import check_count
from ebmppl.posteriors.factors import Gaussian, Spiked
from ebmppl.ppl.language.convolution import Convolution


class Portable:
    """A distribution's mathematics. A host's subclass adds its base class.

    The parameters are kept as they were given, so that `expand` copies nothing and codes keep their
    identity.
    """

    batch_shape: Any
    event_shape: Any
    _ops: ClassVar[Any]

    def _floats(self, x: Any) -> Array:
        ops: Backend = self._ops
        x = ops.asarray(x)[...]
        return x if ops.xp.isdtype(x.dtype, "real floating") else ops.asarray(x, ops.xp.zeros(()))

    def _full(self, x: Array) -> Array:
        return self._ops.xp.broadcast_to(x, (*self.batch_shape, *self.event_shape))

    def _broadcast(self, **shapes: Shape) -> Shape:
        try:
            return np.broadcast_shapes(*map(tuple, shapes.values()))
        except ValueError:
            found = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
            raise ValueError(
                f"The shapes in {type(self).__name__} don't broadcast: {found}."
            ) from None


class _Listed(Portable):
    """The mathematics of a discrete distribution, whose host keeps `logits` at their full shape."""

    logits: Array
    family: Any

    def enumerate_support(self, expand: bool = True) -> Array:
        ops, count = self._ops, len(self.family.states)
        states = ops.asarray(self.family.states, self.logits)
        states = states.reshape((count, *(1,) * len(self.batch_shape), *self.event_shape))
        return ops.xp.broadcast_to(states, (count, *self.logits.shape)) if expand else states


class Spin(_Listed):
    """A distribution over −1 and +1, with P(+1) = sigmoid(logits)."""

    family = spin.Spin()

    def _set(self, logits: Any) -> tuple[Shape, Shape]:
        self.logits = self._floats(logits)
        return self.logits.shape, ()

    @property
    def mean(self) -> Array:
        return self._ops.xp.tanh(self.logits / 2)

    @property
    def variance(self) -> Array:
        return 1 - self.mean**2

    def _draw(self, key: Key, shape: Shape) -> Array:
        return self.family.sample(key, Linear(detached(self.logits) / 2), shape)

    def _log_prob(self, value: Array) -> Array:
        return -self._ops.softplus(-self.logits * value)


class OneHot(_Listed):
    """A vector with one unit on, chosen by softmax(logits) over the last axis.

    `allow_off` adds the all-zero vector as a further state, whose logit is 0.
    """

    def _set(self, logits: Any, allow_off: bool) -> tuple[Shape, Shape]:
        self.logits = self._floats(logits)
        if not self.logits.ndim:
            raise ValueError("OneHot needs logits with an axis of units, but they are a scalar.")
        self.family = one_hot.OneHot(self.logits.shape[-1], bool(allow_off))
        return self.logits.shape[:-1], self.logits.shape[-1:]

    @property
    def allow_off(self) -> bool:
        return self.family.allow_off

    @property
    def mean(self) -> Array:
        normalizer = self.family.log_normalizer(Linear(self.logits))
        return self._ops.xp.exp(self.logits - normalizer)

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean)

    def _draw(self, key: Key, shape: Shape) -> Array:
        return self.family.sample(key, Linear(detached(self.logits)), shape)

    def _log_prob(self, value: Array) -> Array:
        return self.family.log_prob(self.logits, value)


class SpikeAndSlab(Portable):
    """A value that is a draw from Normal(loc, scale) with probability sigmoid(logits), or else 0.

    The density is with respect to a unit mass at 0 and Lebesgue measure elsewhere. It has no map
    onto the real line, so the host's NUTS and autoguides refuse it.

    With `pool_size` above 1, that many consecutive slabs share each spike. Then `logits` has a last
    axis of pools, `loc` and `scale` one of slabs, and the slabs are the event.
    """

    def _set(self, logits: Any, loc: Any, scale: Any, pool_size: int) -> tuple[Shape, Shape]:
        self.logits, self.loc, self.scale = map(self._floats, (logits, loc, scale))
        self.family = spike_and_slab.SpikeAndSlab(check_count("pool_size", pool_size))
        if pool_size > 1 and not self.logits.ndim:
            raise ValueError("With pool_size above 1, logits needs an axis of pools.")
        units = self.family.for_units(self.logits).shape
        shape = self._broadcast(spiked_units=units, loc=self.loc.shape, scale=self.scale.shape)
        return (shape, ()) if pool_size == 1 else (shape[:-1], shape[-1:])

    @property
    def pool_size(self) -> int:
        return self.family.pool_size

    @property
    def mean(self) -> Array:
        return self._full(self._factor().mean)

    @property
    def variance(self) -> Array:
        return self._full(self._factor().variance)

    @property
    def unit_logits(self) -> Array:
        return self.family.for_units(self.logits)

    def _factor(self) -> Spiked:
        return Spiked.of(self.family, self.logits, Gaussian(self.loc, self.scale))

    def _draw(self, key: Key, shape: Shape) -> Array:
        ops, size = backend(key), self.pool_size
        spike_key, slab_key = ops.split(key)
        pools = shape if size == 1 else (*shape[:-1], shape[-1] // size)
        spikes = self.family.for_units(ops.bernoulli(spike_key, self.logits, pools))
        return spikes * spike_and_slab.nonzero(self._factor().slab.sample(slab_key, shape))

    def _log_prob(self, value: Array) -> Array:
        ops, logits = self._ops, self.family.for_units(self.logits)
        on = self._factor().slab.unit_log_probs(value) - ops.softplus(-logits) / self.pool_size
        units = ops.xp.where(value != 0, on, -ops.softplus(logits) / self.pool_size)
        units = units + self._full(ops.xp.zeros_like(self.scale))
        return units if self.pool_size == 1 else units.sum(-1)


class GroupLaplace(Portable):
    """A vector with the density ∝ exp(−Σ |group| / scale), over groups of consecutive units.

    |group| is the Euclidean length, so at a mode whole groups vanish (Yuan and Lin 2006). `scale`
    has a last axis of units, which are the event. A group takes the mean of its units' scales.

    For groups that overlap, as in topographic ICA (Hyvärinen, Hoyer and Inki 2001), give `groups`
    in place of `group_size`: a fixed matrix with each unit's weight in each group, shaped (groups,
    units). A group's term is then √(0.01 + Σ weight · (unit / scale)²), which is smooth, so modes
    have no exact zeros. Draws take 30 Gibbs sweeps. The normalizer is estimated once, to about
    0.002 · √units nats.
    """

    groups: overlapping.Groups | None = None

    def _set(self, scale: Any, group_size: int | None, groups: Any) -> tuple[Shape, Shape]:
        if (group_size is None) == (groups is None):
            raise TypeError("GroupLaplace needs either a group_size or groups, and not both.")
        self.scale = self._floats(scale)
        self.group_size = 1 if group_size is None else check_count("group_size", group_size)
        shape = tuple(self.scale.shape)
        if not shape or shape[-1] % self.group_size:
            raise ValueError(
                f"GroupLaplace needs a scale for each unit, in whole groups of {self.group_size}, "
                f"but scale has the shape {shape}."
            )
        self.groups = None if groups is None else _checked_groups(groups, shape[-1])
        return shape[:-1], shape[-1:]

    @property
    def mean(self) -> Array:
        return self._full(0 * self.scale)

    @property
    def variance(self) -> Array:
        if self.groups is not None:
            raise NotImplementedError("Groups that overlap have no variance in closed form.")
        return self._full((self.group_size + 1) * self.as_prior().scale ** 2)

    def as_prior(self) -> priors.ScaleMixture:
        if self.groups is not None:
            return overlapping.Overlapping(0 * self.scale, self.scale, self.groups)
        prior = priors.Laplace(0 * self.scale, self.scale, self.group_size)
        return priors.Laplace(prior.loc, prior.shared_in_groups(self.scale), self.group_size)

    def _draw(self, key: Key, shape: Shape) -> Array:
        return self.as_prior().sample(key, shape)

    def _log_prob(self, value: Array) -> Array:
        return self.as_prior().log_prob(value + self.mean)


def _checked_groups(groups: Any, num_units: int) -> overlapping.Groups:
    if isinstance(groups, overlapping.Groups):
        return groups
    matrix = to_numpy(groups).astype(float)
    is_sound = matrix.shape[1:] == (num_units,) and np.isfinite(matrix).all() and matrix.min() >= 0
    if not (is_sound and matrix.any(0).all() and matrix.any(1).all()):
        raise ValueError(
            f"groups must be a matrix of weights of 0 or more, shaped (groups, {num_units}), with "
            f"no group empty and no unit left out, but it has the shape {matrix.shape}, and "
            f"{np.count_nonzero(matrix)} entries that aren't 0."
        )
    return overlapping.Groups.of(matrix)


class _Linear(Portable):
    """The mathematics of a distribution around the linear predictor codes @ weight + bias."""

    def _set_predictor(
        self, codes: Any, weight: Any, bias: Any, **others: Shape
    ) -> tuple[Shape, Shape]:
        self.codes = codes if self._ops.is_array(codes) else self._floats(codes)
        x, self.pattern = tuple(self.codes.shape), None
        if isinstance(weight, Convolution):
            weight, self.pattern = weight.as_dictionary(x, type(self).__name__)
        self.weight, self.bias = self._floats(weight), self._floats(bias)
        matrix = tuple(self.weight.shape) if self.pattern is None else self.pattern.shape
        if not x or len(matrix) < 2 or x[-1] != matrix[-2]:
            raise ValueError(
                f"{type(self).__name__} has codes of shape {x}, so it needs a matrix with a row "
                f"for each of their units, but that has the shape {matrix}. Is it transposed?"
            )
        rows, columns = (*x[:-1], 1), (*matrix[:-2], matrix[-1])
        shape = self._broadcast(rows=rows, columns=columns, bias=self.bias.shape, **others)
        if shape[-1] != matrix[-1]:
            raise ValueError(
                f"{type(self).__name__} has {matrix[-1]} columns, but {shape[-1]} units."
            )
        return shape[:-1], shape[-1:]

    def _predicted(self) -> Array:
        codes = self._ops.asarray(self.codes, self.weight)
        with self._ops.precisely():
            return self._full(linear_predictor(codes, self.weight, self.bias, self.pattern))


class LinearNormal(_Linear):
    """Normal(codes @ dictionary + bias, scale), with one event dimension, recorded as linear.

    If `codes` is a site's own value, that site gets the fast solvers and exact conditionals.
    `dictionary` has a row for each code, or is a `Convolution`. `scale` and `bias` broadcast
    against the result.
    """

    def _set(self, codes: Any, dictionary: Any, scale: Any, bias: Any) -> tuple[Shape, Shape]:
        self.scale = self._floats(scale)
        return self._set_predictor(codes, dictionary, bias, scale=self.scale.shape)

    @property
    def dictionary(self) -> Array:
        return self.weight

    @property
    def loc(self) -> Array:
        return self._predicted()

    mean = loc

    @property
    def variance(self) -> Array:
        return self._full(self.scale**2)

    def _draw(self, key: Key, shape: Shape) -> Array:
        return Gaussian(self.loc, self.scale).sample(key, shape)

    def _log_prob(self, value: Array) -> Array:
        return Gaussian(self.loc, self.scale).unit_log_probs(value).sum(-1)


class LinearBernoulli(_Linear):
    """Bernoulli(logits=codes @ weight + bias), with one event dimension, recorded as linear."""

    @property
    def logits(self) -> Array:
        return self._predicted()

    @property
    def mean(self) -> Array:
        return self._ops.sigmoid(self.logits)

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean)

    def _draw(self, key: Key, shape: Shape) -> Array:
        return self._ops.bernoulli(key, self._ops.stop_gradient(self.logits), shape)

    def _log_prob(self, value: Array) -> Array:
        logits = self.logits
        return -self._ops.softplus(self._ops.xp.where(value == 1, -logits, logits)).sum(-1)


def unit_rows(x: Array) -> Array:
    """Scale each row to length 1. A row of zeros stays so, with a finite gradient."""
    squares = (x * x).sum(-1)[..., None]
    return x * backend(x).xp.where(squares > 0, squares, 1.0) ** -0.5


def has_unit_rows(x: Array) -> Array:
    return abs((x * x).sum(-1) - 1) < 1e-4
