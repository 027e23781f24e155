"""A traced model as plain arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ebmppl.arrays import Array, Backend, Key, Shape, array_tree, backend, tree_leaves, tree_map
from ebmppl.density.independent import draw_apart
from ebmppl.density.links import Link
from ebmppl.density.remainder import Remainder
from ebmppl.density.terms import Coupling, Layer

T = TypeVar("T")

Values = dict[str, Array]
"""Flat values by layer name, each shaped (..., size)."""


@array_tree
@dataclass(frozen=True, eq=False)
class Target:
    """The unnormalized log density  offset + Σ layers + Σ couplings + Σ links + remainder.

    The leading axes of its arrays broadcast against each other. Each position along them is an
    independent copy of the model: a row of data, say. An array that is the same for every row has
    no such axis. Layers are held in the model's order, in a tuple, because JAX sorts a dict.
    """

    layers: tuple[Layer, ...]
    couplings: tuple[Coupling, ...]
    offset: Array
    remainder: Remainder | None = None
    links: tuple[Link, ...] = ()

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
        own = [(layer.natural, layer.value, layer.prior) for layer in self.layers]
        per_unit = tree_leaves([own, [(x.bias, x.scale, x.value, x.known) for x in self.links]])
        strengths = [c.strength for c in self.couplings], [link.strength for link in self.links]
        per_copy = tree_leaves([self.offset, strengths])
        shapes = [*(x.shape[:-1] for x in per_unit), *(x.shape for x in per_copy)]
        if (rest := self.remainder) is not None:
            shapes += [rest.rows, *(x.shape[:-1] for x in rest.fixed.values())]
            shapes += [] if rest.strength is None else [rest.strength.shape]
        return np.broadcast_shapes(*map(tuple, shapes))

    @property
    def non_conjugate(self) -> tuple[str, ...]:
        """The layers that have no exact conditional."""
        opaque = () if self.remainder is None else self.remainder.free_sites
        return tuple(x.name for x in self.layers if x.name in opaque or self._is_awkward(x))

    @property
    def needs_hmc(self) -> bool:
        """Whether any continuous layer has no exact conditional."""
        return any(not self[name].family.is_discrete for name in self.non_conjugate)

    @property
    def has_movable_scales(self) -> bool:
        """Whether a coupling may act on a precision or a rate, and not only on a mean."""
        has_rates = any(layer.family.has_bounded_field for layer in self.layers)
        return has_rates or not all(coupling.is_bilinear for coupling in self.couplings)

    def _is_awkward(self, layer: Layer) -> bool:
        """Whether a layer's prior or its children leave it with no exact conditional."""
        family, links = layer.family, self.links_from(layer.name)
        if layer.prior is not None or (links and self.self_coupling(layer.name) is not None):
            return True
        return not all(
            family.is_discrete or (family.absorbs_squares and x.is_normal) for x in links
        )

    def links_from(self, name: str, values: Mapping[str, Array] | None = None) -> tuple[Link, ...]:
        """The links whose parent is `name`, with their children fixed if those are in `values`."""
        links = [link for link in self.links if link.parent == name]
        return tuple(_observed(link, values or {}) for link in links)

    def link_to(self, name: str) -> Link | None:
        return next((link for link in self.links if link.child == name), None)

    def self_coupling(self, name: str) -> Coupling | None:
        return next((c for c in self.couplings if c.is_self and c.left == name), None)

    def neighbours(self, name: str) -> set[str]:
        """The free layers that a coupling or a link joins to the layer `name`."""
        ends = [(c.left, c.right) for c in self.couplings]
        ends += [(link.parent, link.child) for link in self.links if link.value is None]
        return {b for pair in ends for a, b in (pair, pair[::-1]) if a == name}

    def with_fields(self, layer: Layer, values: Mapping[str, Array]) -> Layer:
        """Add to `layer` the fields of those of its neighbours that are in `values`."""
        for coupling in self.couplings:
            if coupling.touches(layer.name) and (other := coupling.other(layer.name)) in values:
                layer = coupling.applied_to(layer, values[other])
        return layer

    def conditional(self, name: str, values: Mapping[str, Array]) -> Layer:
        """The layer `name` given the others in `values`, without the links to its children."""
        others = {other: x for other, x in values.items() if other != name}
        layer = self.with_fields(self[name], others)
        if (link := self.link_to(name)) is not None and link.parent in others:
            layer = layer.plus(link.increment(link.predictor(others[link.parent])))
        if self.remainder is not None and name in self.remainder.children:
            rest = self.remainder.given(others)
            if not rest.free_sites:
                return layer.plus(rest.terms().increments[name])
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
            (offset, increments), rest = rest.terms(), None
            terms.append(offset)
            free |= {name: free[name].plus(x) for name, x in increments.items()}
        links = [_observed(link, fixed) for link in self.links]
        for link in links:
            if link.parent in fixed:
                predictor = link.predictor(fixed[link.parent])
                if link.value is None:
                    free[link.child] = free[link.child].plus(link.increment(predictor))
                terms.append(link.log_prob(predictor, 0 if link.value is None else link.value))
        couplings = tuple(c for c in self.couplings if c.left in free and c.right in free)
        kept = tuple(link for link in links if link.parent in free)
        return Target(tuple(free.values()), couplings, total(terms), rest, kept)

    def core(self) -> Target:
        """The marginal of the layers that can't be drawn from the top down. Its mass is the same.

        A layer is left out if its only term is normalized, and nothing that remains depends on it.
        """
        rest, leaves = self.remainder, []
        if rest is not None and rest.strength is None:
            free = [name for name in (*rest.leaves, *rest.sinks) if name not in rest.fixed]
            leaves = [name for name in free if self[name].is_bare and self[name].mask is None]
            rest = rest.without(leaves)
        needed = set() if rest is None else {*rest.sites, *rest.children}
        needed |= {name for c in self.couplings for name in (c.left, c.right)}
        needed |= {link.parent for link in self.links if link.value is not None}
        for layer in reversed(self.layers):
            link = self.link_to(layer.name)
            is_normalized = layer.prior is not None if link is None else link.strength is None
            is_normalized |= layer.name in leaves
            if not (layer.is_bare and is_normalized and layer.mask is None):
                layer.family.check_can_vary()
                needed.add(layer.name)
            if link is not None and layer.name in needed:
                needed.add(link.parent)
        return replace(
            self,
            layers=tuple(layer for layer in self.layers if layer.name in needed),
            remainder=rest,
            links=tuple(x for x in self.links if x.value is not None or x.child in needed),
        )

    def drawn_down(self, key: Key, values: Values, batch_shape: Shape) -> Values:
        """Add the layers that `values` lacks, each drawn given those before it."""
        values, missing = dict(values), [name for name in self.names if name not in values]
        for name in missing:
            key, layer_key = self.ops.split(key)
            values[name] = self.conditional(name, values).sample(layer_key, batch_shape)
        return values

    def log_density(self, values: Mapping[str, Array]) -> Array:
        """The unnormalized log density of each copy, at flat values for every layer."""
        if missing := [name for name in self.names if name not in values]:
            raise ValueError(f"log_density needs a value for every site, but {missing} have none.")
        found = self.given(values).offset
        for layer in (x for x in self.layers if x.family.has_edges):
            is_inside = layer.family.contains(values[layer.name]).all(-1)
            found = self.ops.xp.where(is_inside, found, -math.inf)
        return found

    def sample(self, key: Key, batch_shape: Shape) -> Values:
        """Draw exactly from a target that has nothing but its layers' own terms."""
        assert not self.couplings + self.links
        assert self.remainder is None
        return draw_apart(key, self.layers, batch_shape)

    def rows(self, chosen: slice | Array) -> Target:
        """Select some of the copies of a target that has one batch axis and no remainder."""

        def take(core_ndim: int, tree: T) -> T:
            return tree_map(lambda x: x[chosen] if x.ndim > core_ndim and len(x) > 1 else x, tree)

        couplings = tuple(replace(c, strength=take(0, c.strength)) for c in self.couplings)
        links = tuple(
            replace(
                link,
                strength=take(0, link.strength),
                **take(1, {n: getattr(link, n) for n in ("bias", "scale", "value", "known")}),
            )
            for link in self.links
        )
        return Target(take(1, self.layers), couplings, take(0, self.offset), None, links)

    def broadcast(self, rows: Shape) -> Target:
        """Give the target a row axis, even where no term has one."""
        return replace(self, offset=self.ops.xp.broadcast_to(self.offset, rows))

    def with_layers(self, layers: Iterable[Layer]) -> Target:
        """A copy of the target with these layers in place of their namesakes."""
        new = {layer.name: layer for layer in layers}
        return replace(self, layers=tuple(new.get(layer.name, layer) for layer in self.layers))


def _observed(link: Link, values: Mapping[str, Array]) -> Link:
    """The link with its child fixed, if that is still free and has a value in `values`."""
    is_new = link.value is None and link.child in values
    return replace(link, value=values[link.child]) if is_new else link


def total(terms: Iterable[Array]) -> Array:
    """Add up arrays, without the extra pass that `sum` spends on its leading 0."""
    return functools.reduce(operator.add, terms)
