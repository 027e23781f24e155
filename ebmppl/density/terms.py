"""The undirected terms of a log density: a layer's own, and a coupling's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ebmppl.arrays import Array, Key, Shape, array_tree, backend, tree_map
from ebmppl.arrays.base import Shortcut
from ebmppl.density.families import Family, Increment, plus
from ebmppl.density.families.base import Natural
from ebmppl.density.operators import Operator
from ebmppl.density.priors import Prior
from ebmppl.density.statistics import VALUES, Statistic


@array_tree
@dataclass(frozen=True, eq=False)
class Layer:
    """A sample site, flattened to (..., size), with its own natural parameters.

    If it is partly clamped, the units under `mask` are held at `value`, which is 0 elsewhere.
    """

    name: str = field(metadata={"static": True})
    family: Family = field(metadata={"static": True})
    shape: Shape = field(metadata={"static": True})
    natural: Natural
    value: Array | None = None
    mask: Array | None = None
    prior: Prior | None = None
    """A sparse prior, as a further term.

    It is the layer's distribution only if the natural parameters are 0, as `sample` and
    `log_normalizer` assume.
    """
    is_bare: bool = field(default=False, metadata={"static": True})
    """Whether the natural parameters are known to be 0. Any change to them clears it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_groups(self) -> int:
        return self.size // self.family.group_size

    @property
    def has_nonnegative_prior(self) -> bool:
        return self.prior is not None and self.prior.is_nonnegative

    def flattened(self, x: Array) -> Array:
        """Reshape (..., *shape) to (..., size)."""
        return x.reshape((*x.shape[: x.ndim - len(self.shape)], self.size))

    def unflattened(self, x: Array) -> Array:
        """Reshape (..., size) to (..., *shape)."""
        return x.reshape((*x.shape[:-1], *self.shape))

    def part(self, select: Callable[[Array], Array]) -> Layer:
        """A layer of the whole groups that `select` takes from the last axis."""
        natural, value, mask = tree_map(select, (self.natural, self.value, self.mask))
        return Layer(self.name, self.family, (natural.linear.shape[-1],), natural, value, mask)

    def with_natural(self, natural: Natural) -> Layer:
        return Layer(self.name, self.family, self.shape, natural, self.value, self.mask, self.prior)

    def plus(self, increment: Increment) -> Layer:
        return self.with_natural(plus(self.natural, increment))

    def with_linear(self, linear: Array) -> Layer:
        return self.with_natural(self.natural._replace(linear=linear))

    def shifted(self, field: Array) -> Layer:
        """A copy of the layer under an extra field."""
        return self.with_linear(self.natural.linear + field)

    def clamped(self, value: Array, mask: Array) -> Layer:
        """A copy of the layer with the units under `mask` held at `value` too."""
        where = backend(mask).xp.where
        if self.mask is None:
            return replace(self, value=where(mask, value, 0.0), mask=mask)
        return replace(self, value=where(mask, value, self.value), mask=mask | self.mask)

    def pinned(self, x: Array) -> Array:
        """Put the clamped units of a partly clamped layer back into `x`."""
        return x if self.mask is None else backend(x).xp.where(self.mask, self.value, x)

    def sample(self, key: Key, batch_shape: Shape) -> Array:
        shape = (*batch_shape, self.size)
        if self.prior is not None:
            return self.prior.sample(key, shape)
        return self.pinned(self.family.sample(key, self.natural, shape))

    def mode(self, batch_shape: Shape) -> Array:
        x = self.family.mode(self.natural)
        return self.pinned(backend(x).xp.broadcast_to(x, (*batch_shape, self.size)))

    def score(self, x: Array) -> Array:
        """The layer's own term at `x`, shaped (...)."""
        if self.is_bare:
            own = backend(x).xp.zeros_like(x[..., 0])
        else:
            own = self.family.total_tilt(self.natural, x)
        if (base := self.family.log_base_measure(x)) is not None:
            own = own + base.sum(-1)
        return own if self.prior is None else own + self.prior.log_prob(x)

    def log_normalizer(self) -> Array:
        """The log of the total mass over the free units, shaped (...)."""
        if self.prior is not None:
            return backend(self.natural.linear).xp.zeros_like(self.natural.linear[..., 0])
        free = self.family.log_normalizer(self.natural)
        if self.mask is None:
            return free.sum(-1)
        fixed = self.family.grouped(self.family.unit_scores(self.natural, self.value)).sum(-1)
        return backend(free).xp.where(self.family.grouped(self.mask)[..., 0], fixed, free).sum(-1)


@array_tree
@dataclass(frozen=True, eq=False)
class Coupling:
    """The term strength · left' weight right, where each end is a statistic of its layer.

    `strength` is shaped like the batch, or None for 1. It carries the host's scale and mask, and
    the temperature. With a `pattern`, `weight` holds the entries of a structured matrix.

    A layer's coupling to itself links only different groups. As a matrix S it is symmetric, and
    as an edge list it has each pair once; the term is ½ x'Sx, so that the field is Sx.
    """

    left: str = field(metadata={"static": True})
    right: str = field(metadata={"static": True})
    weight: Array
    strength: Array | None = None
    pattern: Operator | None = field(default=None, metadata={"static": True})
    statistics: tuple[Statistic, Statistic] = field(default=VALUES, metadata={"static": True})
    shortcut: Shortcut | None = field(default=None, metadata={"static": True})

    @property
    def is_self(self) -> bool:
        return self.left == self.right

    @property
    def is_bilinear(self) -> bool:
        return self.statistics == VALUES

    def statistic(self, name: str) -> Statistic:
        """The statistic that the coupling takes of the layer `name`."""
        return self.statistics[name != self.left]

    def touches(self, name: str) -> bool:
        return name in (self.left, self.right)

    def other(self, name: str) -> str:
        return self.right if name == self.left else self.left

    def matrix_from(self, name: str) -> Array:
        """The weight, written out, with a row for each unit of the layer `name`."""
        if self.pattern is None:
            return self.weight if name == self.left else self.weight.mT
        matrix = self.pattern.dense(self.weight)
        return matrix + matrix.mT if self.is_self else matrix if name == self.left else matrix.mT

    def field_from(self, name: str, x: Array) -> Array:
        """The field on the other end, when the layer `name` has the value `x`."""
        x = self.statistic(name).of(x)
        if self.pattern is None:
            quick = self.shortcut and self.shortcut(x, self.weight, name != self.left)
            return self.scaled(x @ self.matrix_from(name) if quick is None else quick)
        product = self.pattern.times(self.weight, x, transposed=name != self.left)
        if self.is_self:
            product = product + self.pattern.times(self.weight, x, transposed=True)
        return self.scaled(product)

    def self_score(self, x: Array) -> Array:
        """The term of a layer's coupling to itself, at the value `x`."""
        if self.pattern is None:
            return 0.5 * (self.field_from(self.left, x) * x).sum(-1)
        return (self.scaled(self.pattern.times(self.weight, x)) * x).sum(-1)

    def scaled(self, field: Array) -> Array:
        return field if self.strength is None else self.strength[..., None] * field

    def applied_to(self, layer: Layer, x: Array) -> Layer:
        """Add to `layer` the field of the other end, which has the value `x`."""
        other = self.other(layer.name)
        is_plain = self.strength is None and self.pattern is None and self.shortcut is None
        if not (is_plain and self.is_bilinear):
            return layer.plus(self.statistic(layer.name).increment(self.field_from(other, x)))
        return layer.with_linear(
            backend(x).affine(x, self.matrix_from(other), layer.natural.linear)
        )
