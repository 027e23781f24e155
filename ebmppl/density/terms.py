"""The two kinds of term in a log density: a layer's own, and a coupling's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ebmppl.arrays import Array, Key, Shape, array_tree, backend
from ebmppl.density.families import Family, Natural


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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_groups(self) -> int:
        return self.size // self.family.group_size

    def flattened(self, x: Array) -> Array:
        """Reshape (..., *shape) to (..., size)."""
        return x.reshape((*x.shape[: x.ndim - len(self.shape)], self.size))

    def unflattened(self, x: Array) -> Array:
        """Reshape (..., size) to (..., *shape)."""
        return x.reshape((*x.shape[:-1], *self.shape))

    def with_linear(self, linear: Array) -> Layer:
        natural = Natural(linear, self.natural.precision)
        return Layer(self.name, self.family, self.shape, natural, self.value, self.mask)

    def shifted(self, field: Array) -> Layer:
        """The same layer under an extra field."""
        return self.with_linear(self.natural.linear + field)

    def pinned(self, x: Array) -> Array:
        """`x` with the clamped units of a partly clamped layer put back."""
        return x if self.mask is None else backend(x).xp.where(self.mask, self.value, x)

    def sample(self, key: Key, batch_shape: Shape) -> Array:
        return self.pinned(self.family.sample(key, self.natural, (*batch_shape, self.size)))

    def score(self, x: Array) -> Array:
        """The layer's own term at `x`, shaped (...)."""
        linear, precision = self.natural
        if precision is None and linear.ndim == 1:
            return x @ linear
        return self.natural.unit_scores(x).sum(-1)

    def log_normalizer(self) -> Array:
        """The log of the total mass over the free units, shaped (...)."""
        free = self.family.log_normalizer(self.natural)
        if self.mask is None:
            return free.sum(-1)
        fixed = self.family.grouped(self.natural.unit_scores(self.value)).sum(-1)
        return backend(free).xp.where(self.family.grouped(self.mask)[..., 0], fixed, free).sum(-1)


@array_tree
@dataclass(frozen=True, eq=False)
class Coupling:
    """The term strength · left' weight right, between two layers.

    `strength` is shaped like the batch, or None for 1. It carries the host's scale and mask.
    """

    left: str = field(metadata={"static": True})
    right: str = field(metadata={"static": True})
    weight: Array
    strength: Array | None = None

    def touches(self, name: str) -> bool:
        return name in (self.left, self.right)

    def other(self, name: str) -> str:
        return self.right if name == self.left else self.left

    def matrix_from(self, name: str) -> Array:
        """The weight with a row for each unit of the layer `name`."""
        return self.weight if name == self.left else self.weight.T

    def scaled(self, field: Array) -> Array:
        return field if self.strength is None else self.strength[..., None] * field

    def applied_to(self, layer: Layer, x: Array) -> Layer:
        """`layer` under the field of the other end, which has the value `x`."""
        matrix = self.matrix_from(self.other(layer.name))
        if self.strength is not None:
            return layer.shifted(self.scaled(x @ matrix))
        return layer.with_linear(backend(x).affine(x, matrix, layer.natural.linear))
