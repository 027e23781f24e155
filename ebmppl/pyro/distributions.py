"""Layer distributions that Pyro lacks."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution, constraints

from ebmppl.arrays import Array, Shape, torch_backend
from ebmppl.density import families
from ebmppl.ppl import distributions
from ebmppl.pyro.directed import (
    GroupLaplace,
    LinearBernoulli,
    LinearNormal,
    SpikeAndSlab,
    unit_norm,
)
from ebmppl.pyro.supports import InFamily

__all__ = [
    "GroupLaplace",
    "LinearBernoulli",
    "LinearNormal",
    "OneHot",
    "SpikeAndSlab",
    "Spin",
    "unit_norm",
]


class _Discrete(TorchDistribution):
    _ops = torch_backend
    has_enumerate_support = True

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded.logits = self.logits.expand((*batch_shape, *self.event_shape))
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def sample(self, sample_shape: Shape = ()) -> Array:
        return self._draw(torch_backend.key(None), self._extended_shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        if self._validate_args:
            self._validate_sample(value)
        return self._log_prob(value)


class Spin(distributions.Spin, _Discrete):
    __doc__ = distributions.Spin.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    support = InFamily(families.Spin())

    def __init__(self, logits: Array, *, validate_args: bool | None = None) -> None:
        super().__init__(*map(torch.Size, self._set(logits)), validate_args=validate_args)


class OneHot(distributions.OneHot, _Discrete):
    __doc__ = distributions.OneHot.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(*self._set(logits, allow_off), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return InFamily(self.family)
