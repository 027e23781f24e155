"""Nested R-hat (Margossian et al. 2024), for many short chains.

Chains that share a start make up a superchain. Once they have forgotten it, the superchains agree,
however little each chain moves among its few draws. ArviZ 0.23 has no such function.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ebmppl.errors import check_count

_MANY_CHAINS, _FEW_DRAWS = 64, 100
_MIN_ACTIVE = 5


def are_many_and_short(num_chains: int, num_draws: int) -> bool:
    return num_chains >= _MANY_CHAINS and num_draws < _FEW_DRAWS


def check_superchains(num_superchains: Any, num_chains: int) -> int:
    """Return `num_superchains` as an integer, if it is 2 or more and each gets two chains."""
    count = check_count("num_superchains", num_superchains, minimum=2)
    if 2 * count > num_chains:
        raise ValueError(
            f"num_superchains is {count}, but each needs at least two of the {num_chains} chains."
        )
    return count


def superchain_ids(num_chains: int, num_superchains: int) -> np.ndarray:
    """The superchain of each chain. Consecutive chains share one."""
    return np.arange(num_chains) * num_superchains // num_chains


def nested_statistics(draws: np.ndarray, num_superchains: int) -> tuple[np.ndarray, np.ndarray]:
    """Nested R-hat, and an ESS from the spread of the chains' means, for (chain, draw, unit)."""
    firsts = np.searchsorted(superchain_ids(len(draws), num_superchains), range(num_superchains))
    members = firsts[:, None] + np.arange(len(draws) // num_superchains)
    means = draws.mean(1, dtype=np.float64)
    within = draws.var(1, ddof=1) if draws.shape[1] > 1 else np.zeros_like(means)
    spread = (means[members].var(1, ddof=1) + within[members].mean(1)).mean(0)
    r_hat = np.sqrt(1 + means[members].mean(1).var(0, ddof=1) / spread)
    ess = len(draws) * np.minimum(draws.var((0, 1)) / means.var(0), draws.shape[1])
    # A unit that stirs in only a few chains puts them in one superchain by chance too often.
    is_rare = (means != np.median(means, axis=0)).sum(0) < _MIN_ACTIVE
    return np.where(is_rare & np.isfinite(r_hat), np.nan, r_hat), ess


def nested_limit(false_alarm_rate: float, num_chains: int, num_superchains: int) -> float:
    """The largest nested R-hat that chance allows.

    At worst each chain's draws are all alike, and then R-hat² is 1 + F / M.
    """
    from scipy.stats import f

    size = num_chains // num_superchains
    ratio = f.isf(false_alarm_rate, num_superchains - 1, num_superchains * (size - 1))
    return float(np.sqrt(1 + ratio / size))
