"""Read NumPyro's distributions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.distribution import Unit
from numpyro.distributions.transforms import biject_to

from ebmppl.arrays import Array, Shape
from ebmppl.density import families, priors
from ebmppl.numpyro.directed import GroupLaplace, LinearBernoulli, LinearNormal, SpikeAndSlab
from ebmppl.numpyro.distributions import OneHot, Spin
from ebmppl.ppl.codecs import Bijection, Codec, Index
from ebmppl.ppl.host import Declared, Description, Message


class DeferredUnit(Unit):
    """A factor that is computed only if its log-probability is asked for."""

    def __init__(self, shape: Shape, compute: Callable[[], Array]) -> None:
        self._compute = compute
        dist.Distribution.__init__(self, shape, (0,), validate_args=False)

    @property
    def log_factor(self) -> Array:
        return self._compute()


def describe(message: Message, earlier: Mapping[str, Message]) -> Description:
    outer = message["fn"]
    base, masks, masks_units = _unwrapped(outer)
    plates = [(earlier.get(frame.name), frame.size) for frame in message["cond_indep_stack"]]
    row_weight = math.prod(plate["args"][0] / size for plate, size in plates if plate is not None)
    scale = message["scale"]
    factors = [] if scale is None else [scale / row_weight]
    factors += [jnp.asarray(mask, float) for mask in masks]
    label = type(base).__name__.removesuffix("Logits").removesuffix("Probs")
    declared = None if masks_units else _declared(base)
    is_factor = isinstance(base, Unit)
    support = None if declared or is_factor else _support(outer)
    return Description(
        label=f"{label} with a mask on its units" if masks_units else label,
        declared=declared,
        codec=None if support is None else _codec(base, support),
        support=None if masks_units else support,
        plates=frozenset(frame.name for frame in message["cond_indep_stack"]),
        batch_shape=(*message["kwargs"].get("sample_shape", ()), *outer.batch_shape),
        event_shape=tuple(outer.event_shape),
        strength=_product(factors),
        row_weight=row_weight,
        is_factor=is_factor,
        is_normalized=not masks_units and _is_normalized(base),
        drive=base._drive() if declared and type(base) in (LinearNormal, LinearBernoulli) else None,
        prior=None if masks_units else _prior(base),
        coupled=None if masks_units else _coupled(base),
    )


def _unwrapped(fn: Any) -> tuple[Any, list[Any], bool]:
    """The distribution inside the wrappers, their masks, and whether one is within an event."""
    masks, masks_units, event_dim = [], False, fn.event_dim
    while type(fn) in (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append(fn._mask)
            masks_units |= fn.event_dim < event_dim and jnp.ndim(fn._mask) > 0
        fn = fn.base_dist
    return fn, [] if masks_units else masks, masks_units


def _declared(fn: Any) -> Declared | None:
    """Types must match exactly: a subclass may have another density."""
    if type(fn) in (dist.BernoulliLogits, dist.BernoulliProbs):
        return Declared(families.Bernoulli(), fn.logits)
    if type(fn) is dist.Normal:
        return Declared(families.Normal(), fn.loc, fn.scale)
    if type(fn) in (SpikeAndSlab, LinearNormal, LinearBernoulli):
        return fn._declared()
    if type(fn) is Spin:
        return Declared(families.Spin(), fn.logits)
    if type(fn) is OneHot:
        return Declared(fn.family, fn.logits)
    return None


def _coupled(fn: Any) -> Declared | None:
    is_gamma = type(fn) is dist.Gamma
    return Declared(families.Gamma(), fn.rate, fn.concentration) if is_gamma else None


def _prior(fn: Any) -> priors.Prior | None:
    if type(fn) is dist.Laplace:
        return priors.Laplace(fn.loc, fn.scale)
    if type(fn) is dist.StudentT:
        return priors.StudentT(fn.loc, fn.scale, fn.df)
    if type(fn) is dist.Exponential:
        return priors.Exponential(1 / jnp.asarray(fn.rate))
    return fn._prior() if type(fn) is GroupLaplace else None


def _is_normalized(fn: Any) -> bool:
    if type(fn) is dist.TransformedDistribution:
        return _is_normalized(_unwrapped(fn.base_dist)[0])
    is_known = type(fn).__module__.startswith(("numpyro.distributions", "ebmppl."))
    return is_known and not isinstance(fn, dist.ImproperUniform)


def _support(fn: Any) -> Any | None:
    try:
        return None if dist.constraints.is_dependent(fn.support) else fn.support
    except (AttributeError, NotImplementedError):
        return None


def _codec(base: Any, support: Any) -> Codec | None:
    if isinstance(base, dist.CategoricalLogits | dist.CategoricalProbs):
        return Index(base.probs.shape[-1])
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
    factors = [x for x in factors if not (isinstance(x, float) and math.isclose(x, 1))]
    return jnp.asarray(math.prod(factors)) if factors else None
