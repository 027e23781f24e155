"""R-hat and effective sample size for each unit, from ArviZ."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

_BLOCK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class UnitStatistics:
    """One entry for each unit of a site, flattened.

    A unit that never changes has NaN for both figures, where ArviZ would credit it with a full
    ESS. One that changes only from chain to chain has an infinite R-hat, and an ESS of 0.
    """

    r_hat: np.ndarray
    ess: np.ndarray
    chain_moves: np.ndarray
    """For each chain, whether any unit changed in it."""

    @property
    def varying(self) -> np.ndarray:
        return ~np.isnan(self.ess)


def unit_statistics(draws: np.ndarray) -> UnitStatistics:
    """For finite draws shaped (chain, draw, ...), with at least 4 draws."""
    draws = draws.reshape((*draws.shape[:2], -1))
    low, high = draws.min(1), draws.max(1)
    moves = (low != high).any(0)
    stuck_apart = ~moves & (low.min(0) != high.max(0))
    r_hat, ess = np.where(stuck_apart, np.inf, np.nan), np.where(stuck_apart, 0, np.nan)
    units = np.flatnonzero(moves)
    step = max(1, _BLOCK_VALUES // draws[..., 0].size)
    for first in range(0, len(units), step):
        block = units[first : first + step]
        r_hat[block], ess[block] = _from_arviz(np.moveaxis(draws[..., block], -1, 0))
    return UnitStatistics(r_hat, ess, (low != high).any(1))


def _from_arviz(units: np.ndarray) -> tuple[list[float], list[float]]:
    """For draws shaped (unit, chain, draw)."""
    import arviz

    r_hats, sizes = [], []
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for x in np.ascontiguousarray(units, dtype=np.float64):
            # Ranks of two values are only a change of scale, and folding them leaves a constant.
            is_binary = ((x == x.min()) | (x == x.max())).all()
            halves = x if len(x) > 1 else x[0, : x.size // 2 * 2].reshape(2, -1)
            r_hats.append(float(arviz.rhat(halves, method="split" if is_binary else "rank")))
            sizes.append(float(arviz.ess(x, method="mean" if is_binary else "bulk")))
    return r_hats, sizes
