"""The distributions and the constraint of directed models, on NumPyro."""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.distributions.util import validate_sample

from ebmppl.arrays import Array, Key, Shape, jax_backend
from ebmppl.numpyro.supports import InFamily
from ebmppl.ppl import distributions as shared


class _Portable(Distribution):
    _ops = jax_backend

    def __init__(self, batch_shape: Shape, event_shape: Shape, validate_args: bool | None) -> None:
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return self._draw(jax_backend.key(key), self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self._log_prob(jnp.asarray(value))


class SpikeAndSlab(shared.SpikeAndSlab, _Portable):
    __doc__ = shared.SpikeAndSlab.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {
        "logits": constraints.real,
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    pytree_aux_fields = ("family",)

    def __init__(
        self,
        logits: Array,
        loc: Array,
        scale: Array,
        pool_size: int = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        _Portable.__init__(self, *self._set(logits, loc, scale, pool_size), validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)


class GroupLaplace(shared.GroupLaplace, _Portable):
    __doc__ = shared.GroupLaplace.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    pytree_aux_fields = ("group_size",)
    support = constraints.real_vector
    reparametrized_params: ClassVar[list[str]] = ["scale"]

    def __init__(self, scale: Array, group_size: int, *, validate_args: bool | None = None) -> None:
        _Portable.__init__(self, *self._set(scale, group_size), validate_args)


class LinearNormal(shared.LinearNormal, _Portable):
    __doc__ = shared.LinearNormal.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    pytree_data_fields = ("codes", "weight", "bias", "scale")
    pytree_aux_fields = ("pattern",)
    support = constraints.real_vector
    reparametrized_params: ClassVar[list[str]] = ["scale"]

    def __init__(
        self,
        codes: Array,
        dictionary: Array,
        scale: Array,
        bias: Array = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        _Portable.__init__(self, *self._set(codes, dictionary, scale, bias), validate_args)


class LinearBernoulli(shared.LinearBernoulli, _Portable):
    __doc__ = shared.LinearBernoulli.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"bias": constraints.real}
    pytree_data_fields = ("codes", "weight", "bias")
    pytree_aux_fields = ("pattern",)
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, codes: Array, weight: Array, bias: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        _Portable.__init__(self, *self._set_drive(codes, weight, bias), validate_args)


class _UnitNorm(constraints.Constraint):
    """The constraint on a param whose rows all have length 1, such as a dictionary."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return shared.has_unit_rows(x)

    def feasible_like(self, prototype: Array) -> Array:
        return shared.unit_rows(jnp.ones_like(prototype))

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {})

    def __reduce__(self) -> str:
        return "unit_norm"

    def __repr__(self) -> str:
        return "unit_norm"


unit_norm = _UnitNorm()


class _Normalize(Transform):
    """It is no bijection, so it serves params only."""

    domain, codomain = constraints.real_vector, unit_norm

    def __call__(self, x: Array) -> Array:
        return shared.unit_rows(x)

    def _inverse(self, y: Array) -> Array:
        return y

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {})


biject_to.register(_UnitNorm, lambda constraint: _Normalize())
