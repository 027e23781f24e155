"""A traced model as plain arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ebmppl.arrays import Array, Backend, Shape, array_tree, backend, tree_leaves, tree_map
from ebmppl.density.terms import Coupling, Layer

T = TypeVar("T")

Values = dict[str, Array]
"""Flat values by layer name, each shaped (..., size)."""


@array_tree
@dataclass(frozen=True, eq=False)
class Target:
    """The unnormalized log density  offset + Σ layer terms + Σ coupling terms.

    The leading axes of its arrays broadcast against each other. Each position along them is an
    independent copy of the model: a row of data, say. An array that is the same for every row has
    no such axis. Layers are held in declaration order, in a tuple, because JAX sorts a dict.
    """

    layers: tuple[Layer, ...]
    couplings: tuple[Coupling, ...]
    offset: Array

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
        return np.broadcast_shapes(*map(tuple, shapes))

    def neighbours(self, name: str) -> set[str]:
        return {c.other(name) for c in self.couplings if c.touches(name)}

    def with_fields(self, layer: Layer, values: Mapping[str, Array]) -> Layer:
        """`layer` under the field of those of its neighbours that are in `values`."""
        for coupling in self.couplings:
            if coupling.touches(layer.name) and (other := coupling.other(layer.name)) in values:
                layer = coupling.applied_to(layer, values[other])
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
        return Target(
            tuple(self.with_fields(x, fixed) for x in self.layers if x.name not in fixed),
            tuple(c for c in self.couplings if c.left not in fixed and c.right not in fixed),
            total(terms),
        )

    def rows(self, chosen: slice) -> Target:
        """Some of the copies, of a target that has one batch axis."""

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
