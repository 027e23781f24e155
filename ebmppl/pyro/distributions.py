"""The distributions that ebmppl adds to Pyro."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution, constraints

from ebmppl.arrays import Array, Shape, torch_backend
from ebmppl.density.families import spin
from ebmppl.internals import of_pyro
from ebmppl.ppl.language import distributions as shared
from ebmppl.ppl.language import units
from ebmppl.pyro.constraints import InFamily
from ebmppl.pyro.constraints import unit_norm as unit_norm


class _Discrete(TorchDistribution):
    """The base of the discrete distributions, whose support can be enumerated."""

    _ops = torch_backend
    has_enumerate_support = True

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        expanded = of_pyro.with_batch_shape(self, torch.Size(batch_shape))
        expanded.logits = self.logits.expand((*batch_shape, *self.event_shape))
        return expanded

    def sample(self, sample_shape: Shape = ()) -> Array:
        return self._draw(torch_backend.key(None), self._extended_shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        if self._validate_args:
            self._validate_sample(value)
        return self._log_prob(value)


class Spin(shared.Spin, _Discrete):
    __doc__ = shared.Spin.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    support = InFamily(spin.Spin())

    def __init__(self, logits: Array, *, validate_args: bool | None = None) -> None:
        super().__init__(*map(torch.Size, self._set(logits)), validate_args=validate_args)


class OneHot(shared.OneHot, _Discrete):
    __doc__ = shared.OneHot.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(*self._set(logits, allow_off), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)


class AsGiven(TorchDistribution):
    """A distribution that keeps its arguments as they were given, whatever its batch shape."""

    _ops = torch_backend

    def __init__(self, batch_shape: Shape, event_shape: Shape, validate_args: bool | None) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        if torch.broadcast_shapes(self.batch_shape, batch_shape) != tuple(batch_shape):
            raise ValueError(f"The batch shape {self.batch_shape} can't expand to {batch_shape}.")
        return of_pyro.with_batch_shape(self, torch.Size(batch_shape))

    def sample(self, sample_shape: Shape = ()) -> Array:
        return self._draw(torch_backend.key(None), self._extended_shape(sample_shape)).detach()

    def rsample(self, sample_shape: Shape = ()) -> Array:
        if not self.has_rsample:
            raise NotImplementedError(f"{type(self).__name__} can't be reparametrized.")
        return self._draw(torch_backend.key(None), self._extended_shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        if self._validate_args:
            self._validate_sample(value)
        return self._log_prob(value)


class SpikeAndSlab(shared.SpikeAndSlab, AsGiven):
    __doc__ = shared.SpikeAndSlab.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {
        "logits": constraints.real,
        "loc": constraints.real,
        "scale": constraints.positive,
    }

    def __init__(
        self,
        logits: Array,
        loc: Array,
        scale: Array,
        pool_size: int = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        AsGiven.__init__(self, *self._set(logits, loc, scale, pool_size), validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)


class GroupLaplace(shared.GroupLaplace, AsGiven):
    __doc__ = shared.GroupLaplace.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        scale: Array,
        group_size: int | None = None,
        *,
        groups: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        AsGiven.__init__(self, *self._set(scale, group_size, groups), validate_args)


class LinearNormal(shared.LinearNormal, AsGiven):
    __doc__ = shared.LinearNormal.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        codes: Array,
        dictionary: Array,
        scale: Array,
        bias: Array = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        AsGiven.__init__(self, *self._set(codes, dictionary, scale, bias), validate_args)


class LinearBernoulli(shared.LinearBernoulli, AsGiven):
    __doc__ = shared.LinearBernoulli.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"bias": constraints.real}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, codes: Array, weight: Array, bias: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        AsGiven.__init__(self, *self._set_predictor(codes, weight, bias), validate_args)


class OfFamily(units.OfFamily, AsGiven):
    """The base of the distributions whose mathematics is all in a unit family."""

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family) if self.family.is_discrete else self._support_in(constraints)


class TruncatedNormal(units.TruncatedNormal, OfFamily):
    __doc__ = units.TruncatedNormal.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
    }

    def __init__(
        self,
        loc: Array = 0.0,
        scale: Array = 1.0,
        *,
        low: float | None = None,
        high: float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_bounds(low, high)
        AsGiven.__init__(self, *self._set(loc, scale), validate_args)


class DoubleReLU(units.DoubleReLU, OfFamily):
    __doc__ = units.DoubleReLU.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {
        "bias": constraints.real,
        "threshold": constraints.real,
        "scale_above": constraints.positive,
        "scale_below": constraints.positive,
    }

    def __init__(
        self,
        bias: Array,
        threshold: Array,
        scale_above: Array = 1.0,
        scale_below: Array = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        shapes = self._set(bias, threshold, scale_above, scale_below)
        AsGiven.__init__(self, *shapes, validate_args)


class ContinuousBernoulli(units.ContinuousBernoulli, OfFamily):
    __doc__ = units.ContinuousBernoulli.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}

    def __init__(self, *, logits: Array, validate_args: bool | None = None) -> None:
        AsGiven.__init__(self, *self._set(logits), validate_args)


class CustomUnit(units.CustomUnit, OfFamily):
    __doc__ = units.CustomUnit.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"bias": constraints.real}

    def __init__(
        self, bias: Array, *coefficients: Array, validate_args: bool | None = None
    ) -> None:
        AsGiven.__init__(self, *self._set(bias, *coefficients), validate_args)
