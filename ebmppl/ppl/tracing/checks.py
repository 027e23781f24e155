"""Checks on the numbers in a model and its data. Values that JAX is tracing are passed over."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import to_numpy, tree_leaves, tree_map
from ebmppl.density import propriety
from ebmppl.density.families import Family
from ebmppl.density.target import Target
from ebmppl.errors import quoted, warn
from ebmppl.ppl.tracing.pins import check_pins
from ebmppl.ppl.tracing.trace import ModelTrace, Site


def check_data(trace: ModelTrace, first_row: int = 0, allows_missing: bool = False) -> set[str]:
    """Refuse clamped values outside their site's support, and arguments that aren't finite.

    Returns the sites whose data have missing values, if those are allowed.
    """
    incomplete = set()
    for site in trace.sites.values():
        family = site.info.declared.family if site.info.declared else None
        values = _readable(trace, site.given if site.partial is None else site.partial)
        if values is None or site.info.is_factor:
            continue
        if site.info.is_index and family is not None:
            check_labels(site, values, first_row)
            family = None
        if site.partial is not None:
            _check_partial(site.name, family, values)
        elif allows_missing and np.isnan(values).any() and id(site.given) in map(id, trace.arrays):
            _check_partial(site.name, family, values, first_row)
            incomplete.add(site.name)
        else:
            check_values(site.name, family, values, first_row)
            _check_support(trace, site, first_row)
    observed = {id(site.given) for site in trace.sites.values()}
    for position, array in enumerate(trace.arrays, start=1):
        values = None if id(array) in observed else _readable(trace, array)
        if values is not None and np.isnan(values).any():
            raise ValueError(
                f"The model's array argument number {position} holds NaN, first at "
                f"{_first(np.isnan(values), first_row)}. Fill in or drop those rows: only an "
                "argument that is passed unchanged as obs= can have missing values."
            )
    check_pins(trace, first_row)
    return incomplete


def check_whole_data(trace: ModelTrace, user: str) -> None:
    """Run `check_data` for a `user` that has no option for missing values."""
    for site in trace.sites.values():
        values = None if site.info.is_factor else _readable(trace, site.given)
        if values is not None and site.partial is None and (is_nan := np.isnan(values)).any():
            raise ValueError(
                f"Site {site.name!r} got {is_nan.sum()} NaN values, the first at "
                f"{_first(is_nan, 0)}, but {user} needs whole rows. Drop those rows, or fill "
                "them in."
            )
    check_data(trace)


def check_values(name: str, family: Family | None, values: np.ndarray, first_row: int = 0) -> None:
    """Refuse values for the site `name` unless all lie in the support of its family."""
    if not np.isfinite(values).all():
        is_wrong = ~np.isfinite(values)
        raise ValueError(
            f"Site {name!r} got {is_wrong.sum()} NaN or infinite values, the first at "
            f"{_first(is_wrong, first_row)}. Drop those rows. Or, to treat NaN as unobserved, pass "
            'missing="marginalize" to fit, encode or a score, and use ebm.clamp for sampling.'
        )
    if family is None or (is_inside := family.contains(np.atleast_1d(values))).all():
        return
    first, noun = _first(~is_inside, first_row), "group" if family.event_dim else "value"
    raise ValueError(
        f"Site {name!r} is {family.name}, so its values are {family.support}, but the data range "
        f"from {values.min():g} to {values.max():g}, and the {noun} at {first} is not "
        f"one of those. {family.advice(values)}"
    )


def check_labels(site: Site, values: np.ndarray, first_row: int = 0) -> None:
    """Refuse any of a `Categorical` site's values that is neither one of its labels nor NaN."""
    count = site.info.layer_shape[-1]
    is_wrong = (values < 0) | (values >= count) | (np.nan_to_num(values) % 1 != 0)
    if is_wrong.any():
        raise ValueError(
            f"Site {site.name!r} is Categorical, so its values are whole numbers from 0 to "
            f"{count - 1}, but the data range from {np.nanmin(values):g} to {np.nanmax(values):g}, "
            f"and the value at {_first(is_wrong, first_row)} is not one of those. Number the "
            "classes from 0, and mark a missing label by NaN."
        )


def check_target(target: Target) -> None:
    """Refuse a model that has no finite total mass."""
    ops = target.ops
    if not all(map(ops.is_concrete, tree_leaves(target))):
        return
    opaque = () if target.remainder is None else (*target.non_conjugate, *target.remainder.children)
    for layer in target.layers:
        if not _is_finite(target, (layer.natural, layer.prior)):
            raise ValueError(
                f"The parameters of site {layer.name!r} hold NaN or infinity. Check its bias and "
                "any covariates. Only a Bernoulli or Spin site's own bias can be infinite, or a "
                "OneHot's or Categorical's at minus infinity; to pin other units, use ebm.clamp."
            )
        if layer.prior is None and not target.link_to(layer.name):
            natural = tree_map(ops.to_numpy, layer.natural)
            layer.family.check(layer.name, natural, is_whole=layer.name not in opaque)
    for coupling in target.couplings:
        if not _is_finite(target, coupling):
            raise ValueError(
                f"The weight between {coupling.left!r} and {coupling.right!r} holds NaN or "
                "infinity. Check the parameters that it is made of."
            )
    scales = [(link.child, link.scale) for link in target.links if link.is_normal]
    for name, scale in scales + [(x.name, x.prior.scale) for x in target.layers if x.prior]:
        if not (ops.to_numpy(scale) > 0).all():
            raise ValueError(f"The scale of site {name!r} must be above 0, but it is not.")
    for link in target.links:
        if link.is_normal and link.value is None and (ops.to_numpy(link.precision) <= 0).any():
            raise ValueError(
                f"The model is improper: the Normal site {link.child!r} is masked out in some "
                "rows, or has an infinite scale, so it can't be normalized. Leave those rows out."
            )
        if not _is_finite(target, replace(link, value=None)):
            raise ValueError(
                f"The weight, bias or scale of site {link.child!r} holds NaN or infinity. Check "
                "the parameters that it is made of."
            )
    if not propriety.is_proper(target):
        raise ValueError(propriety.why_improper(target))


def warn_if_untrained(trace: ModelTrace, what: str = "model") -> None:
    """Warn of any params that still have their initial values. `what` is "model" or "guide"."""
    warn_of_initial_values([name for name, x in trace.params.items() if not x.is_bound], what)
    if names := trace.left_behind:
        warn(
            f"The weights {quoted(names[:3])} are as they were before ebm.fit, which trains a copy "
            f"of a network, so this {what} may be untrained. Use result.{what}, or put the trained "
            "weights into the network with ebm.update_module(module, result.params)."
        )


def warn_of_initial_values(names: list[str], what: str) -> None:
    if names:
        warn(
            f"The params {quoted(names)} have their initial values, so this {what} may be "
            f"untrained. Use result.{what} from ebm.fit, or ebm.with_params({what}, params)."
        )


def warn_of_log_z(unnormalized: Iterable[tuple[str, str]]) -> None:
    """Warn of each factor that looks like a prior whose normalizer depends on a free site."""
    for factor, site in unnormalized:
        warn(
            f"The factor {factor!r} looks like a prior on a hidden layer, and depends on the free "
            f"site {site!r}. The model's density leaves out that prior's log Z, so the draws of "
            f"{site!r} are not a posterior. Use ebm.Exchange(model), unless you mean it as one "
            "more layer."
        )


def _is_finite(target: Target, tree: Any) -> bool:
    return all(np.isfinite(target.ops.to_numpy(x)).all() for x in tree_leaves(tree))


def _check_support(trace: ModelTrace, site: Site, first_row: int) -> None:
    """Refuse values outside the support of a site of no known family, if its bounds are fixed."""
    support = site.info.support
    if support is None or not _has_fixed_bounds(support):
        return
    is_inside = _readable(trace, support.check(trace.host.ops.asarray(site.given)))
    if is_inside is not None and not is_inside.all():
        raise ValueError(
            f"Site {site.name!r} is {site.info.label}, whose support is {support}, but its value "
            f"at {_first(~is_inside, first_row)} lies outside that. Recode the data, or declare "
            "the site with another distribution."
        )


def _has_fixed_bounds(support: Any) -> bool:
    """Whether a host's constraint holds no array, which might depend on a site."""
    return all(
        _has_fixed_bounds(x) if hasattr(x, "check") else not hasattr(x, "shape")
        for x in vars(support).values()
    )


def _check_partial(
    name: str, family: Family | None, values: np.ndarray, first_row: int = 0
) -> None:
    """Check the known entries of incomplete values, and refuse a group that is partly known."""
    if family is None:
        check_values(name, None, np.where(np.isnan(values), 0, values), first_row)
        return
    groups = family.grouped(np.atleast_1d(values))
    missing = np.isnan(groups)
    if (missing.any(-1) != missing.all(-1)).any():
        raise ValueError(
            f"Site {name!r} is {family.name}, but only a part of a group is known. "
            "Give each group either all its values or all NaN."
        )
    filler = np.clip(1.0, *family.bounds) if family.states is None else family.states[0]
    check_values(name, family, np.where(missing, filler, groups).reshape(values.shape), first_row)


def _readable(trace: ModelTrace, x: Any) -> np.ndarray | None:
    """A NumPy array of `x`, or None if it is None or JAX is tracing it."""
    ops = trace.host.ops
    if x is None or not ops.is_concrete(x):
        return None
    return to_numpy(x)


def _first(wrong: np.ndarray, first_row: int) -> str:
    index = np.argwhere(np.atleast_1d(wrong))[0]
    index[0] += first_row
    return f"index {tuple(index.tolist())}"
