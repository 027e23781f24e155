"""Warn of data whose units a model can't follow, whatever its params."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from ebmppl.arrays import to_numpy
from ebmppl.density.remainder import MANY_WEIGHTS
from ebmppl.density.statistics import Statistic
from ebmppl.errors import quoted, warn
from ebmppl.objectives.base import Objective
from ebmppl.objectives.score_matching import OnScores
from ebmppl.ppl.training.preparation import Start
from ebmppl.ppl.training.units.change import Units
from ebmppl.ppl.training.units.columns import MAX_OFFSET, MAX_RATIO, Columns, odd_sites
from ebmppl.ppl.training.units.conversion import Conversion
from ebmppl.ppl.training.units.terms import LOC, SCALE, WEIGHT, Term

ROWS_ARE_CODES = ContextVar("ebmppl_rows_are_codes", default=False)
"""Whether the rows are the codes of a layer below, which no caller could standardize."""

_MAX_SIGNAL = 100
"""The factor by which data may be wider than a linear site's noise. Its codes explain the rest."""
_MAX_STEP_RATIO = _MAX_INPUT = 30


def warn_of_mismatch(
    start: Start, conversion: Conversion, sites: dict[str, Columns], has_noise: bool
) -> None:
    """Warn once for each site that can't suit its columns.

    Unless `has_noise`, a site's scale only weighs its squared error, and may have any size.
    """
    for name, columns in sites.items():
        if columns.varies.any() and (
            found := list(_findings(start, conversion, name, columns, has_noise))
        ):
            _warn(
                f"The model can't follow the units of the data for {name!r}: {'; and '.join(found)}"
                ". Standardize the columns, as sklearn.preprocessing.StandardScaler does."
            )


def warn_of_tied_encoder(sites: dict[str, Columns]) -> None:
    """Warn of data whose units would pull an encoder and a decoder apart, if the two are tied."""
    for name, columns in sites.items():
        size = np.hypot(columns.scale, columns.mean)[columns.varies].max(initial=0)
        if size and not 1 / MAX_RATIO < size < MAX_RATIO:
            _warn(
                f"The data for {name!r} have values of about {size:.3g}, but tied weights need "
                "them to be about 1. Standardize the columns, or set tied=False."
            )


def warn_of_code_units(sites: dict[str, Columns]) -> None:
    """Warn that a network's scales start near 1, where the codes have the size of the data."""
    for name, columns in sites.items():
        if not 1 / MAX_RATIO < columns.typical < MAX_RATIO:
            _warn(
                f"The data for {name!r} have a standard deviation of {columns.typical:.3g}, and so "
                "will their codes, but AmortizedGuide's scales suit one near 1. Standardize the "
                "columns, or leave the guide out."
            )


def warn_of_uneven_loss(objective: Objective, start: Start) -> None:
    """Warn that a loss on the score weighs each column by the inverse square of its unit."""
    for name, columns in odd_sites(start).items() if isinstance(objective, OnScores) else ():
        if columns.are_uneven():
            least, greatest = columns.extremes()
            _warn(
                f"The data for {name!r} have standard deviations from {least:.3g} to "
                f"{greatest:.3g}, so {type(objective).__name__} will all but ignore the wide "
                "columns. Standardize the columns, or leave the objective out."
            )


def warn_of_own_steps(units: Units) -> None:
    """Warn that a caller's optimizer takes its steps in the params' raw units."""
    factors = {name: _furthest(to_numpy(x)) for (name, _), x in units.gains.items()}
    if names := [name for name, factor in factors.items() if factor > _MAX_STEP_RATIO]:
        _warn(
            f"In the units of these data, the params {quoted(names)} need steps up to "
            f"{max(factors.values()):.3g} times larger or smaller than usual, and only the default "
            "optimizer adapts to that. Pass learning_rate in place of optimizer, or standardize "
            "the columns."
        )


def _findings(
    start: Start, conversion: Conversion, name: str, columns: Columns, has_noise: bool
) -> Iterator[str]:
    target, loc = start.traced.target, Term(name, LOC)
    link, scale = target.link_to(name), conversion.term(Term(name, SCALE))
    # Elsewhere, the site's own Normal is only a broad factor, and other terms set the scale.
    sets_scale = link is not None or not (name in target.non_conjugate or target.has_movable_scales)
    if has_noise and sets_scale and Term(name, SCALE) in conversion.rigid:
        ratio = np.median((columns.scale / scale)[columns.is_telling])
        if not 1 / MAX_RATIO < ratio < (MAX_RATIO if link is None else _MAX_SIGNAL):
            yield (
                f"they have a standard deviation of {columns.typical:.3g}, but the site's scale is "
                f"held near {np.median(scale):.3g}"
            )
    rest, size = target.remainder, np.hypot(columns.scale, columns.mean).max()
    is_input = name in target.non_conjugate and link is None and not start.traced.batch.hidden
    if is_input and rest is not None and rest.num_weights > MANY_WEIGHTS and size > _MAX_INPUT:
        yield f"its network gets values of about {size:.3g}"
    couplings = [
        Term(coupling, WEIGHT)
        for coupling, x in start.traced.trace.couplings.items()
        if name in (x.left.source, x.right.source)
    ]
    is_tied = columns.are_uneven() and not conversion.missed.isdisjoint(couplings)
    if is_tied or (sets_scale and columns.are_uneven(scale)):
        yield (
            "their standard deviations run from {:.3g} to {:.3g}, but it treats the columns alike"
        ).format(*columns.extremes())
    offset = 0.0
    if any(x.touches(name) and x.statistic(name) is Statistic.SQUARE for x in target.couplings):
        offset = columns.offset()
    elif name in target.non_conjugate and link is None:
        pass  # its factors can move it
    elif not conversion.setters(loc) and not (link and target[link.parent].has_nonnegative_prior):
        offset = columns.offset(conversion.term(loc))
    if offset > MAX_OFFSET:
        yield f"they lie {offset:.3g} standard deviations from a center that it can't move"


def _furthest(gains: np.ndarray) -> float:
    """The factor by which the median gain, or the largest, differs from 1."""
    return float(max(gains.max(), 1 / np.median(gains)))


def _warn(message: str) -> None:
    if not ROWS_ARE_CODES.get():
        warn(message)
