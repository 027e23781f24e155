"""The distributions and the constraint of directed models, on Pyro."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch.distributions import Transform, transform_to

from ebmppl.arrays import Array, Shape, torch_backend
from ebmppl.ppl import distributions as shared
from ebmppl.pyro.supports import InFamily


class _Portable(TorchDistribution):
    _ops = torch_backend

    def __init__(self, batch_shape: Shape, event_shape: Shape, validate_args: bool | None) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        if torch.broadcast_shapes(self.batch_shape, batch_shape) != tuple(batch_shape):
            raise ValueError(f"The batch shape {self.batch_shape} can't expand to {batch_shape}.")
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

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


class SpikeAndSlab(shared.SpikeAndSlab, _Portable):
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
        _Portable.__init__(self, *self._set(logits, loc, scale, pool_size), validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)


class GroupLaplace(shared.GroupLaplace, _Portable):
    __doc__ = shared.GroupLaplace.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, scale: Array, group_size: int, *, validate_args: bool | None = None) -> None:
        _Portable.__init__(self, *self._set(scale, group_size), validate_args)


class LinearNormal(shared.LinearNormal, _Portable):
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
        _Portable.__init__(self, *self._set(codes, dictionary, scale, bias), validate_args)


class LinearBernoulli(shared.LinearBernoulli, _Portable):
    __doc__ = shared.LinearBernoulli.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"bias": constraints.real}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, codes: Array, weight: Array, bias: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        _Portable.__init__(self, *self._set_drive(codes, weight, bias), validate_args)


class _UnitNorm(constraints.Constraint):
    """The constraint on a param whose rows all have length 1, such as a dictionary."""

    event_dim = 1

    def check(self, value: Array) -> Array:
        return shared.has_unit_rows(value)

    def __reduce__(self) -> str:
        return "unit_norm"

    def __repr__(self) -> str:
        return "unit_norm"


unit_norm = _UnitNorm()


class _Normalize(Transform):
    """It is no bijection, so it serves params only."""

    domain, codomain = constraints.real_vector, unit_norm

    def _call(self, x: Array) -> Array:
        return shared.unit_rows(x)

    def _inverse(self, y: Array) -> Array:
        return y.clone()


transform_to.register(_UnitNorm, lambda constraint: _Normalize())
