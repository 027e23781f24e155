"""The support of a unit family, as a constraint of NumPyro's."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import constraints

from ebmppl.arrays import Array
from ebmppl.density.families import Family


class InFamily(constraints.Constraint):
    def __init__(self, family: Family) -> None:
        self.family = family

    @property
    def is_discrete(self) -> bool:
        return self.family.states is not None

    @property
    def event_dim(self) -> int:
        return self.family.event_dim

    def __call__(self, x: Array) -> Array:
        return self.family.holds(jnp.asarray(x))

    def feasible_like(self, prototype: Array) -> Array:
        state = jnp.zeros(1) if self.family.states is None else jnp.asarray(self.family.states)[0]
        return jnp.broadcast_to(state if self.event_dim else state[0], jnp.shape(prototype))

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {"family": self.family})
