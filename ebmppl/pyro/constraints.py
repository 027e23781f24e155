"""The constraints that ebmppl adds to Pyro: a unit family's support, and `unit_norm`."""

from __future__ import annotations

from pyro.distributions import constraints
from torch.distributions import Transform, transform_to

from ebmppl.arrays import Array
from ebmppl.density.families import Family
from ebmppl.ppl.language.distributions import has_unit_rows, unit_rows


class InFamily(constraints.Constraint):
    """The constraint that a value lies in a unit family's support."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.is_discrete, self.event_dim = family.is_discrete, family.event_dim

    def check(self, value: Array) -> Array:
        return self.family.holds(value)


class _UnitNorm(constraints.Constraint):
    """The constraint on a param whose rows all have length 1, such as a dictionary."""

    event_dim = 1

    def check(self, value: Array) -> Array:
        return has_unit_rows(value)

    def __reduce__(self) -> str:
        return "unit_norm"

    def __repr__(self) -> str:
        return "unit_norm"


unit_norm = _UnitNorm()


class _Normalize(Transform):
    """The transform that scales rows to length 1. It is no bijection, so it serves params only."""

    domain, codomain = constraints.real_vector, unit_norm

    def _call(self, x: Array) -> Array:
        return unit_rows(x)

    def _inverse(self, y: Array) -> Array:
        return y.clone()


transform_to.register(_UnitNorm, lambda constraint: _Normalize())
