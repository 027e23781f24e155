"""Layer distributions that NumPyro lacks."""

from __future__ import annotations

from typing import Any, ClassVar

from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from ebmppl.arrays import Array, Key, Shape, jax_backend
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


class _Discrete(Distribution):
    _ops = jax_backend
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
        super().__init__(*self._set(logits), validate_args=validate_args)


class OneHot(distributions.OneHot, _Discrete):
    __doc__ = distributions.OneHot.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}
    pytree_aux_fields = ("family",)

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(*self._set(logits, allow_off), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)
