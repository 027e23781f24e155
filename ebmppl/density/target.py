"""A traced model as plain arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ebmppl.arrays import Array, Backend, Key, Shape, array_tree, backend, tree_leaves, tree_map
from ebmppl.density.remainder import Remainder
from ebmppl.density.terms import Coupling, Layer

T = TypeVar("T")

Values = dict[str, Array]
"""Flat values by layer name, each shaped (..., size)."""


@array_tree
@dataclass(frozen=True, eq=False)
class Target:
    """The unnormalized log density  offset + Σ layer terms + Σ coupling terms + remainder.

    The leading axes of its arrays broadcast against each other. Each position along them is an
    independent copy of the model: a row of data, say. An array that is the same for every row has
    no such axis. Layers are held in declaration order, in a tuple, because JAX sorts a dict.
    """

    layers: tuple[Layer, ...]
    couplings: tuple[Coupling, ...]
    offset: Array
    remainder: Remainder | None = None

    def __getitem__(self, name: str) -> Layer:
        return self.layers[self.names.index(name)]

    @property
    def ops(self) -> Backend:
        return backend(self.offset)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    @property
    def size(self) -> int:
        """The number of units in one copy."""
        return sum(layer.size for layer in self.layers)

    @property
    def batch_shape(self) -> Shape:
        """The axes along which the copies differ."""
        per_unit = tree_leaves([(layer.natural, layer.value) for layer in self.layers])
        per_copy = tree_leaves([self.offset, [c.strength for c in self.couplings]])
        shapes = [*(x.shape[:-1] for x in per_unit), *(x.shape for x in per_copy)]
        if (rest := self.remainder) is not None:
            shapes += [rest.rows, *(x.shape[:-1] for x in rest.fixed.values())]
            shapes += [] if rest.strength is None else [rest.strength.shape]
        return np.broadcast_shapes(*map(tuple, shapes))

    @property
    def non_conjugate(self) -> tuple[str, ...]:
        """The layers that have no exact conditional."""
        return () if self.remainder is None else self.remainder.free_sites

    def self_coupling(self, name: str) -> Coupling | None:
        return next((c for c in self.couplings if c.is_self and c.left == name), None)

    def neighbours(self, name: str) -> set[str]:
        return {c.other(name) for c in self.couplings if c.touches(name)}

    def with_fields(self, layer: Layer, values: Mapping[str, Array]) -> Layer:
        """`layer` under the field of those of its neighbours that are in `values`."""
        for coupling in self.couplings:
            if coupling.touches(layer.name) and (other := coupling.other(layer.name)) in values:
                layer = coupling.applied_to(layer, values[other])
        return layer

    def conditional(self, name: str, values: Mapping[str, Array]) -> Layer:
        """A layer under the fields of the other layers in `values`, through the remainder too."""
        others = {other: x for other, x in values.items() if other != name}
        layer = self.with_fields(self[name], others)
        if self.remainder is not None and name in self.remainder.children:
            rest = self.remainder.given(others)
            if not rest.free_sites:
                return layer.with_natural(layer.natural.plus(rest.terms().naturals[name]))
        return layer

    def given(self, fixed: Mapping[str, Array]) -> Target:
        """The density of the other layers, with the `fixed` ones absorbed into their terms.

        Nothing is dropped: the result's total mass is the joint's, summed over what is left.
        """
        terms, earlier = [self.offset], Values()
        for layer in self.layers:
            if layer.name in fixed:
                terms.append(self.with_fields(layer, earlier).score(fixed[layer.name]))
                earlier[layer.name] = fixed[layer.name]
        terms += [
            c.self_score(fixed[c.left]) for c in self.couplings if c.is_self and c.left in fixed
        ]
        free = {x.name: self.with_fields(x, fixed) for x in self.layers if x.name not in fixed}
        rest = None if self.remainder is None else self.remainder.given(fixed)
        if rest is not None and not rest.free_sites:
            (offset, naturals), rest = rest.terms(), None
            terms.append(offset)
            free |= {n: free[n].with_natural(free[n].natural.plus(x)) for n, x in naturals.items()}
        couplings = tuple(c for c in self.couplings if c.left in free and c.right in free)
        return Target(tuple(free.values()), couplings, total(terms), rest)

    def log_density(self, values: Mapping[str, Array]) -> Array:
        """The unnormalized log density of each copy, at flat values for every layer."""
        if missing := [name for name in self.names if name not in values]:
            raise ValueError(f"log_density needs a value for every site, but {missing} have none.")
        return self.given(values).offset

    def sample(self, key: Key, batch_shape: Shape) -> Values:
        """An exact draw, from a target that has nothing but its layers' own terms."""
        assert not self.couplings
        assert self.remainder is None
        keys = self.ops.split(key, len(self.layers))
        return {x.name: x.sample(k, batch_shape) for x, k in zip(self.layers, keys, strict=True)}

    def rows(self, chosen: slice) -> Target:
        """Some of the copies, of a target that has one batch axis and no remainder."""

        def take(core_ndim: int, tree: T) -> T:
            return tree_map(lambda x: x[chosen] if x.ndim > core_ndim and len(x) > 1 else x, tree)

        couplings = tuple(replace(c, strength=take(0, c.strength)) for c in self.couplings)
        return Target(take(1, self.layers), couplings, take(0, self.offset))

    def with_layers(self, layers: Iterable[Layer]) -> Target:
        """The same target, with these layers in place of their namesakes."""
        new = {layer.name: layer for layer in layers}
        return replace(self, layers=tuple(new.get(layer.name, layer) for layer in self.layers))


@array_tree
@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of data, and the model that is to explain them.

    `model` is unclamped. With covariates, its arrays have a row axis as the data do.
    """

    model: Target
    visible: Values
    has_covariates: bool = field(metadata={"static": True})

    @property
    def posterior(self) -> Target:
        """The hidden layers given each row. Its total mass is exp(−free energy)."""
        return self.model.given(self.visible)

    @property
    def rows(self) -> Shape:
        return np.broadcast_shapes(*(tuple(x.shape[:-1]) for x in self.visible.values()))


def total(terms: Iterable[Array]) -> Array:
    """Add up arrays, without the extra pass that `sum` spends on its leading 0."""
    return functools.reduce(operator.add, terms)
