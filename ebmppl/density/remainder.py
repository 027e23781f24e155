"""The part of a log density that has no declared structure."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from ebmppl.arrays import Array, Shape, array_tree, backend, tree_leaves, tree_map
from ebmppl.density.families import Increment
from ebmppl.density.families.base import Natural
from ebmppl.density.terms import Coupling

MANY_WEIGHTS = 50
"""The number of weights above which a remainder is taken for a neural network."""


class Terms(NamedTuple):
    """A constant, and an addition to the natural parameters of some layers."""

    offset: Array
    increments: dict[str, Increment]


class Conditional(NamedTuple):
    """The remainder as a function of one layer, or of a gate and its layer, up to a constant."""

    own: dict[str, Increment]
    """The distribution that each layer was declared with, if the remainder holds it."""
    increment: Increment
    """The other terms' field on the layer, or on its product with its gate."""
    coupling: Coupling | None
    """Their coupling within the same. Its weight has batch axes."""


class Function(Protocol):
    """The function of a `Remainder`, of its inputs and of flat values by layer name."""

    def __call__(self, inputs: Any, values: dict[str, Array]) -> Terms: ...

    def conditional(
        self, inputs: Any, values: dict[str, Array], names: tuple[str, ...]
    ) -> Conditional: ...

    def without(self, names: tuple[str, ...]) -> Function: ...


@array_tree
@dataclass(frozen=True, eq=False)
class Remainder:
    """The term strength · function(inputs, the values of `sites`, and of any fixed children).

    The layers in `sites` are not conjugate. Given them, the remainder is a field on the layers in
    `children`, which stay conjugate unless they are among the sites too.
    """

    function: Function = field(metadata={"static": True})
    sites: tuple[str, ...] = field(metadata={"static": True})
    children: tuple[str, ...] = field(metadata={"static": True})
    coupled: tuple[str, ...] = field(metadata={"static": True})
    """The children that keep their own distribution, and only get a coupling's field."""
    rows: Shape = field(metadata={"static": True})
    """The batch axes along which the function itself differs."""
    inputs: Any
    """The model's params and arguments."""
    fixed: dict[str, Array]
    guesses: dict[str, Natural]
    """Rough natural parameters of continuous sites, for starts and for the hot end of a ladder."""
    strength: Array | None = None
    leaves: tuple[str, ...] = field(default=(), metadata={"static": True})
    """The visible sites that are normalized, and on which nothing depends. They sum to 1."""
    has_other_terms: bool = field(default=True, metadata={"static": True})
    """Whether there is any term but those of the `leaves` and the `sinks`."""
    conditionals: tuple[str, ...] = field(default=(), metadata={"static": True})
    """The `sites` in which the term is at most quadratic, when all the others are fixed."""
    gates: tuple[tuple[str, str], ...] = field(default=(), metadata={"static": True})
    """The pairs of a binary and a Normal conditional of which it takes only the product."""
    sinks: tuple[str, ...] = field(default=(), metadata={"static": True})
    """The `children` that are normalized, and on which nothing depends. They sum to 1 too."""

    @property
    def free_sites(self) -> tuple[str, ...]:
        return tuple(name for name in self.sites if name not in self.fixed)

    @property
    def num_weights(self) -> int:
        """The number of entries in the model's params."""
        return sum(math.prod(x.shape) for x in tree_leaves(self.inputs[0]))

    def given(self, values: Mapping[str, Array]) -> Remainder:
        """The remainder with those of its sites and children that are in `values` fixed."""
        known = {name: values[name] for name in (*self.sites, *self.children) if name in values}
        return replace(self, fixed=self.fixed | known)

    def without(self, leaves: Collection[str]) -> Remainder | None:
        """The remainder with some free leaves and sinks summed out, or None if nothing is left."""
        if not leaves:
            return self
        sites, kept, sinks = (
            tuple(n for n in x if n not in leaves) for x in (self.sites, self.leaves, self.sinks)
        )
        if not (kept or sinks or self.has_other_terms):
            return None
        rest = replace(self, sites=sites, leaves=kept, sinks=sinks)
        if not (gone := tuple(name for name in self.sinks if name in leaves)):
            return rest
        children = tuple(name for name in self.children if name not in gone)
        return replace(rest, function=self.function.without(gone), children=children)

    def terms(self) -> Terms:
        """The offset, and the fields on the children that are free. Every site must be fixed."""
        offset, increments = self.function(self.inputs, self.fixed)
        if (strength := self.strength) is None:
            return Terms(offset, increments)
        offset = backend(offset).xp.where(strength == 0, 0.0, offset)  # it may be −∞
        return Terms(strength * offset, tree_map(lambda x: strength[..., None] * x, increments))

    def conditional(self, *names: str) -> Conditional:
        """The term as a function of one of `conditionals` or `gates`. Every site must be fixed."""
        found = self.function.conditional(self.inputs, self.fixed, names)
        if (strength := self.strength) is None:
            return found
        own, increment = tree_map(lambda x: strength[..., None] * x, found[:2])
        coupling = found.coupling and replace(found.coupling, strength=strength)
        return Conditional(own, increment, coupling)
