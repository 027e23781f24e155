"""Checks on the numbers in a model and its data. Values that JAX is tracing are passed over."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import tree_leaves, tree_map
from ebmppl.density import propriety
from ebmppl.density.families import Bernoulli, Family, Gamma, Normal, OneHot, SpikeAndSlab, Spin
from ebmppl.density.target import Target
from ebmppl.errors import quoted, warn
from ebmppl.ppl.pins import check_pins
from ebmppl.ppl.recording import Recording

_MAX_ROUNDING = 0.01
"""The rounding error in a Normal unit's log density, in nats, above which we warn."""


def check_data(recording: Recording, first_row: int = 0, allows_gaps: bool = False) -> set[str]:
    """Refuse clamped values outside their site's support, and arguments that aren't finite.

    Returns the sites whose data have gaps, if those are allowed.
    """
    gappy = set()
    for site in recording.sites.values():
        family = site.about.declared.family if site.about.declared else None
        values = _readable(recording, site.given if site.partial is None else site.partial)
        if values is None or site.about.is_factor:
            continue
        if site.partial is not None:
            _check_partial(site.name, family, values)
        elif allows_gaps and np.isnan(values).any() and id(site.given) in map(id, recording.arrays):
            _check_partial(site.name, family, values, first_row)
            gappy.add(site.name)
        else:
            check_values(site.name, family, values, first_row)
    observed = {id(site.given) for site in recording.sites.values()}
    for position, array in enumerate(recording.arrays, start=1):
        values = None if id(array) in observed else _readable(recording, array)
        if values is not None and np.isnan(values).any():
            raise ValueError(
                f"The model's array argument number {position} holds NaN, first at "
                f"{_first(np.isnan(values), first_row)}. Fill in or drop those rows: only an "
                "argument that is passed unchanged as obs= can have gaps."
            )
    check_pins(recording, first_row)
    return gappy


def check_values(name: str, family: Family | None, values: np.ndarray, first_row: int = 0) -> None:
    """Refuse values for the site `name` unless all lie in the support of its family."""
    if not np.isfinite(values).all():
        gaps = ~np.isfinite(values)
        raise ValueError(
            f"Site {name!r} got {gaps.sum()} NaN or infinite values, the first at "
            f"{_first(gaps, first_row)}. To treat NaN as unobserved, pass "
            'missing="marginalize", or for sampling use ebm.clamp. Or else drop those rows.'
        )
    if family is None or isinstance(family, Normal) or family.contains(np.atleast_1d(values)).all():
        return
    kind, low, high = type(family).__name__, values.min(), values.max()
    found = f"the data range from {low:g} to {high:g}"
    if isinstance(family, OneHot):
        wrong = ~family.contains(values)
        found += f", and the group at {_first(wrong, first_row)} is not such a vector"
        fix = "Encode labels with np.eye(num_classes)[labels]."
    elif isinstance(family, SpikeAndSlab):
        found, fix = "some pools are partly 0", "Check pool_size."
    elif isinstance(family, Gamma):
        fix = "Shift or drop the rows that hold 0 or less."
    elif isinstance(family, Spin):
        fix = "For 0/1 data, pass 2.0 * data - 1, or declare the layer Bernoulli."
    elif isinstance(family, Bernoulli) and (low, high) in [(-1, 1), (-1, -1)]:
        fix = "For -1/+1 data, pass (data + 1) / 2, or declare the layer with ebm.Spin."
    else:
        found += ", with other values between" if (low, high) == (0, 1) else ""
        fix = "For grey levels, pass preprocess=ebm.binarize to fit, or call ebm.binarize(0, data)."
    raise ValueError(
        f"Site {name!r} is {kind}, so its values are {family.support}, but {found}. {fix}"
    )


def check_target(target: Target) -> None:
    """Refuse a model that has no finite total mass."""
    ops = target.ops
    if not all(map(ops.is_concrete, tree_leaves(target))):
        return
    opaque = () if target.remainder is None else (*target.non_conjugate, *target.remainder.children)
    for layer in target.layers:
        linear, precision, _, power = tree_map(ops.to_numpy, layer.natural)
        if not _is_finite(target, (layer.natural, layer.prior)):
            raise ValueError(
                f"The parameters of site {layer.name!r} hold NaN or infinity. Check its bias and "
                "any covariates. Only a Bernoulli or Spin site's own bias can be infinite, or a "
                "OneHot's at minus infinity; to pin other units, use ebm.clamp."
            )
        if precision is not None and layer.prior is None and not target.link_to(layer.name):
            _check_normal(layer.name, linear, precision, is_whole=layer.name not in opaque)
        if power is not None and (power <= -1).any():
            raise ValueError(f"The concentration of site {layer.name!r} must be above 0.")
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
        raise ValueError(
            "The model is improper, or can't be shown not to be: it can't be normalized if its "
            f"couplings leave {quoted(x.name for x in propriety.at_risk(target))} a precision that "
            "is not positive definite, or a rate that is not positive, as these may. Shrink those "
            "weights, or the layers' scales."
        )


def warn_if_untrained(recording: Recording) -> None:
    if unbound := [name for name, param in recording.params.items() if not param.is_bound]:
        warn(
            f"The params {quoted(unbound)} have their initial values, so this model may be "
            "untrained. Use result.model from ebm.fit, or ebm.with_params(model, params)."
        )


def _is_finite(target: Target, tree: Any) -> bool:
    return all(np.isfinite(target.ops.to_numpy(x)).all() for x in tree_leaves(tree))


def _check_normal(name: str, linear: np.ndarray, precision: np.ndarray, is_whole: bool) -> None:
    if is_whole and (precision <= 0).any():
        raise ValueError(
            f"The model is improper: it can't be normalized, because the Normal site {name!r} is "
            "masked out, has an infinite scale, or is coupled too strongly to itself."
        )
    squared_distance = float((linear * linear / np.where(precision > 0, precision, np.inf)).max())
    if squared_distance * np.finfo(linear.dtype).eps > _MAX_ROUNDING:
        warn(
            f"The loc of site {name!r} lies {squared_distance**0.5:.0f} scales from 0, so its log "
            f"density is inexact in {linear.dtype}. Standardize the data, or use float64."
        )


def _check_partial(
    name: str, family: Family | None, values: np.ndarray, first_row: int = 0
) -> None:
    if family is None:
        check_values(name, None, np.where(np.isnan(values), 0, values), first_row)
        return
    groups = family.grouped(np.atleast_1d(values))
    gaps = np.isnan(groups)
    if (gaps.any(-1) != gaps.all(-1)).any():
        raise ValueError(
            f"Site {name!r} is {type(family).__name__}, but only a part of a group is known. "
            "Give each group either all its values or all NaN."
        )
    filler = 1.0 if family.states is None else family.states[0]
    check_values(name, family, np.where(gaps, filler, groups).reshape(values.shape), first_row)


def _readable(recording: Recording, x: Any) -> np.ndarray | None:
    ops = recording.host.ops
    if x is None or not ops.is_concrete(x):
        return None
    return ops.to_numpy(x) if ops.is_array(x) else np.asarray(x)


def _first(wrong: np.ndarray, first_row: int) -> str:
    index = np.argwhere(np.atleast_1d(wrong))[0]
    index[0] += first_row
    return f"index {tuple(index.tolist())}"
