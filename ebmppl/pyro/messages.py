"""Read Pyro's distributions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch.distributions import biject_to, register_kl
from torch.distributions.utils import probs_to_logits

from ebmppl.arrays import Array, Shape
from ebmppl.density import families, priors
from ebmppl.ppl.codecs import Bijection, Codec, Index
from ebmppl.ppl.host import Declared, Description, Message
from ebmppl.pyro.directed import GroupLaplace, LinearBernoulli, LinearNormal, SpikeAndSlab
from ebmppl.pyro.distributions import OneHot, Spin


class DeferredUnit(dist.Unit):
    """A factor that is computed only if its log-probability is asked for."""

    def __init__(self, shape: Shape, compute: Callable[[], Array]) -> None:
        self._compute = compute
        dist.TorchDistribution.__init__(
            self, torch.Size(shape), torch.Size([0]), validate_args=False
        )

    @property
    def log_factor(self) -> Array:
        return self._compute().expand(self.batch_shape)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> DeferredUnit:
        return DeferredUnit(batch_shape, self._compute)


class Point(dist.Delta):
    """Pyro's own divergence from a `Delta`, which `TraceMeanField_ELBO` uses, drops its density."""


@register_kl(Point, dist.Distribution)
def _divergence(point: Point, other: Any) -> Array:
    return point.log_density - other.log_prob(point.v)


def describe(message: Message) -> Description:
    outer = message["fn"]
    base, masks, masks_units = _unwrapped(outer)
    frames = [frame for frame in message["cond_indep_stack"] if frame.full_size is not None]
    row_weight = math.prod(frame.full_size / frame.size for frame in frames)
    factors = [message["scale"] / row_weight, message["mask"], *masks]
    label = type(base).__name__
    declared = None if masks_units else _declared(base, len(outer.batch_shape))
    is_factor = isinstance(base, dist.Unit)
    support = None if declared or is_factor else _support(outer)
    return Description(
        label=f"{label} with a mask on its units" if masks_units else label,
        declared=declared,
        codec=None if support is None else _codec(base, support),
        support=None if masks_units else support,
        plates=frozenset(frame.name for frame in message["cond_indep_stack"] if frame.vectorized),
        batch_shape=tuple(outer.batch_shape),
        event_shape=tuple(outer.event_shape),
        strength=_product([x for x in factors if x is not None]),
        row_weight=row_weight,
        is_factor=is_factor,
        is_normalized=not masks_units and _is_normalized(base),
        drive=base._drive() if declared and type(base) in (LinearNormal, LinearBernoulli) else None,
        prior=None if masks_units else _prior(base, len(outer.batch_shape)),
        coupled=None if masks_units else _coupled(base, len(outer.batch_shape)),
    )


def _unwrapped(fn: Any) -> tuple[Any, list[Any], bool]:
    """The distribution inside the wrappers, their masks, and whether one is within an event."""
    masks, masks_units, event_dim = [], False, len(fn.event_shape)
    while type(fn) in (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append(fn._mask)
            masks_units |= fn.event_dim < event_dim and not isinstance(fn._mask, bool)
        fn = fn.base_dist
    return fn, [] if masks_units else masks, masks_units


def _declared(fn: Any, num_batch_axes: int) -> Declared | None:
    """Types must match exactly: a subclass may have another density."""

    own = functools.partial(_unexpanded, num_batch_axes)
    if type(fn) is dist.Bernoulli:
        logits = (
            own(fn.logits)
            if "logits" in vars(fn)
            else probs_to_logits(own(fn.probs), is_binary=True)
        )
        return Declared(families.Bernoulli(), logits)
    if type(fn) is dist.Normal:
        return Declared(families.Normal(), own(fn.loc), own(fn.scale))
    if type(fn) in (SpikeAndSlab, LinearNormal, LinearBernoulli):
        return fn._declared()
    if type(fn) is Spin:
        return Declared(families.Spin(), own(fn.logits))
    if type(fn) is OneHot:
        return Declared(fn.family, own(fn.logits))
    if type(fn) is dist.OneHotCategorical:
        logits = (
            own(fn.logits) if "logits" in vars(fn._categorical) else probs_to_logits(own(fn.probs))
        )
        return Declared(families.OneHot(fn.event_shape[0]), logits)
    return None


def _coupled(fn: Any, num_batch_axes: int) -> Declared | None:
    if type(fn) is not dist.Gamma:
        return None
    own = functools.partial(_unexpanded, num_batch_axes)
    return Declared(families.Gamma(), own(fn.rate), own(fn.concentration))


def _prior(fn: Any, num_batch_axes: int) -> priors.Prior | None:
    own = functools.partial(_unexpanded, num_batch_axes)
    if type(fn) is dist.Laplace:
        return priors.Laplace(own(fn.loc), own(fn.scale))
    if type(fn) is dist.StudentT:
        return priors.StudentT(own(fn.loc), own(fn.scale), own(fn.df))
    if type(fn) is dist.Exponential:
        return priors.Exponential(1 / own(fn.rate))
    return fn._prior() if type(fn) is GroupLaplace else None


def _unexpanded(num_batch_axes: int, x: Array) -> Array:
    """Drop the leading batch axes along which `expand` only repeated the parameter."""
    for _ in range(num_batch_axes):
        if x.ndim and (x.stride(0) == 0 or len(x) == 1):
            x = x[0]
    return x


def _is_normalized(fn: Any) -> bool:
    if type(fn) is dist.TransformedDistribution:
        return _is_normalized(_unwrapped(fn.base_dist)[0])
    is_known = type(fn).__module__.startswith(("pyro.distributions", "torch.", "ebmppl."))
    return is_known and not isinstance(fn, dist.ImproperUniform)


def _support(fn: Any) -> Any | None:
    try:
        return None if dist.constraints.is_dependent(fn.support) else fn.support
    except (AttributeError, NotImplementedError):
        return None


def _codec(base: Any, support: Any) -> Codec | None:
    if isinstance(base, dist.Categorical):
        return Index(base.param_shape[-1])
    if isinstance(base, dist.MixtureSameFamily):  # torch has no map onto its own constraint
        shared = base.component_distribution.support
        support = support if any(map(torch.is_tensor, vars(shared).values())) else shared
    try:
        if isinstance(base, dist.Delta) or support.is_discrete:
            return None
        return Bijection(biject_to(support), support)
    except NotImplementedError:
        return None


def distribution(family: families.Family, logits: Array) -> Any:
    if isinstance(family, families.OneHot):
        return OneHot(logits, family.allow_off)
    return Spin(logits) if isinstance(family, families.Spin) else dist.Bernoulli(logits=logits)


def _product(factors: list[Any]) -> Array | None:
    factors = [x for x in factors if torch.is_tensor(x) or not math.isclose(x, 1)]
    return torch.as_tensor(math.prod(factors, start=1.0)) if factors else None
