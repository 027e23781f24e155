"""Layer distributions that NumPyro lacks."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density import families
from ebmppl.density.families import Natural
from ebmppl.numpyro.directed import (
    GroupLaplace,
    LinearBernoulli,
    LinearNormal,
    SpikeAndSlab,
    unit_norm,
)
from ebmppl.numpyro.supports import InFamily

__all__ = [
    "GroupLaplace",
    "LinearBernoulli",
    "LinearNormal",
    "OneHot",
    "SpikeAndSlab",
    "Spin",
    "unit_norm",
]


class Spin(Distribution):
    """−1 or +1, with P(+1) = sigmoid(logits)."""

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    support = InFamily(families.Spin())
    has_enumerate_support = True

    def __init__(self, logits: Array, *, validate_args: bool | None = None) -> None:
        self.logits = jnp.asarray(logits, jnp.result_type(float, jnp.asarray(logits)))
        super().__init__(batch_shape=self.logits.shape, validate_args=validate_args)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return families.Spin().sample(key, Natural(self.logits / 2), self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return jax.nn.log_sigmoid(value * self.logits)

    @property
    def mean(self) -> Array:
        return jnp.tanh(self.logits / 2)

    @property
    def variance(self) -> Array:
        return 1 - self.mean**2

    def enumerate_support(self, expand: bool = True) -> Array:
        values = jnp.array([-1.0, 1.0]).reshape((2, *(1,) * len(self.batch_shape)))
        return jnp.broadcast_to(values, (2, *self.batch_shape)) if expand else values


class OneHot(Distribution):
    """A vector with one unit on, chosen by softmax(logits) over the last axis.

    `allow_off` adds the all-zero vector as a further state, whose logit is 0.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}
    pytree_aux_fields = ("family",)
    has_enumerate_support = True

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        self.logits = jnp.asarray(logits, jnp.result_type(float, jnp.asarray(logits)))
        self.family = families.OneHot.of(self.logits.shape, allow_off)
        super().__init__(
            self.logits.shape[:-1], self.logits.shape[-1:], validate_args=validate_args
        )

    @property
    def allow_off(self) -> bool:
        return self.family.allow_off

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return self.family.sample(key, Natural(self.logits), self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.family.log_prob(self.logits, value)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.logits - self.family.log_normalizer(Natural(self.logits)))

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean)

    def enumerate_support(self, expand: bool = True) -> Array:
        states = jnp.asarray(self.family.states, self.logits.dtype)
        values = states.reshape((len(states), *(1,) * len(self.batch_shape), -1))
        return jnp.broadcast_to(values, self.shape((len(states),))) if expand else values
