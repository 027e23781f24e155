"""The support of a unit family, as a constraint of torch's."""

from __future__ import annotations

from pyro.distributions import constraints

from ebmppl.arrays import Array
from ebmppl.density.families import Family


class InFamily(constraints.Constraint):
    def __init__(self, family: Family) -> None:
        self.family = family
        self.is_discrete, self.event_dim = family.states is not None, family.event_dim

    def check(self, value: Array) -> Array:
        return self.family.holds(value)
