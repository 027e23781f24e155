"""Layer distributions that NumPyro lacks."""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density import families
from ebmppl.numpyro.directed import (
    GroupLaplace,
    LinearBernoulli,
    LinearNormal,
    SpikeAndSlab,
    unit_norm,
)
from ebmppl.numpyro.supports import InFamily
from ebmppl.ppl import distributions

__all__ = [
    "GroupLaplace",
    "LinearBernoulli",
    "LinearNormal",
    "OneHot",
    "SpikeAndSlab",
    "Spin",
    "unit_norm",
]


def _as_logits(logits: Any) -> Array:
    return jnp.asarray(logits, jnp.result_type(float, jnp.asarray(logits)))


class _Discrete(Distribution):
    has_enumerate_support = True

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return self._draw(key, self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self._log_prob(value)


class Spin(distributions.Spin, _Discrete):
    __doc__ = distributions.Spin.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    support = InFamily(families.Spin())

    def __init__(self, logits: Array, *, validate_args: bool | None = None) -> None:
        self.logits = _as_logits(logits)
        super().__init__(batch_shape=self.logits.shape, validate_args=validate_args)


class OneHot(distributions.OneHot, _Discrete):
    __doc__ = distributions.OneHot.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}
    pytree_aux_fields = ("family",)

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        self.logits = _as_logits(logits)
        self.family = families.OneHot.of(self.logits.shape, allow_off)
        super().__init__(
            self.logits.shape[:-1], self.logits.shape[-1:], validate_args=validate_args
        )

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)
