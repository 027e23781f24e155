"""Layer distributions that Pyro lacks."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints

from ebmppl.arrays import Array, Shape, torch_backend
from ebmppl.density import families
from ebmppl.density.families import Natural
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


def _as_logits(logits: Any) -> Array:
    tensor = torch_backend.asarray(logits)
    return tensor[...] if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


class Spin(TorchDistribution):
    """−1 or +1, with P(+1) = sigmoid(logits)."""

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real}
    support = InFamily(families.Spin())
    has_enumerate_support = True

    def __init__(self, logits: Array, *, validate_args: bool | None = None) -> None:
        self.logits = _as_logits(logits)
        super().__init__(self.logits.shape, validate_args=validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Spin:
        expanded = Spin(self.logits.expand(batch_shape), validate_args=False)
        expanded._validate_args = self._validate_args
        return expanded

    def sample(self, sample_shape: Shape = ()) -> Array:
        natural, key = Natural(self.logits.detach() / 2), torch_backend.key(None)
        return families.Spin().sample(key, natural, self._extended_shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        if self._validate_args:
            self._validate_sample(value)
        return torch.nn.functional.logsigmoid(value * self.logits)

    @property
    def mean(self) -> Array:
        return torch.tanh(self.logits / 2)

    @property
    def variance(self) -> Array:
        return 1 - self.mean**2

    def enumerate_support(self, expand: bool = True) -> Array:
        values = self.logits.new_tensor([-1, 1]).reshape((2, *(1,) * len(self.batch_shape)))
        return values.expand((2, *self.batch_shape)) if expand else values


class OneHot(TorchDistribution):
    """A vector with one unit on, chosen by softmax(logits) over the last axis.

    `allow_off` adds the all-zero vector as a further state, whose logit is 0.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}
    has_enumerate_support = True

    def __init__(
        self, logits: Array, allow_off: bool = False, *, validate_args: bool | None = None
    ) -> None:
        self.logits = _as_logits(logits)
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

    def expand(self, batch_shape: Shape, _instance: Any = None) -> OneHot:
        logits = self.logits.expand((*batch_shape, *self.event_shape))
        expanded = OneHot(logits, self.allow_off, validate_args=False)
        expanded._validate_args = self._validate_args
        return expanded

    def sample(self, sample_shape: Shape = ()) -> Array:
        natural, key = Natural(self.logits.detach()), torch_backend.key(None)
        return self.family.sample(key, natural, self._extended_shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        if self._validate_args:
            self._validate_sample(value)
        return self.family.log_prob(self.logits, value)

    @property
    def mean(self) -> Array:
        return torch.exp(self.logits - self.family.log_normalizer(Natural(self.logits)))

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean)

    def enumerate_support(self, expand: bool = True) -> Array:
        states = self.logits.new_tensor(self.family.states)
        values = states.reshape((len(states), *(1,) * len(self.batch_shape), -1))
        return values.expand(self._extended_shape((len(states),))) if expand else values
