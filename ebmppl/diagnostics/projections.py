"""The directions along which the state changes most slowly.

Every unit can look well mixed while a pattern spread thinly over many of them never changes. The
directions are fitted to the first half of each chain and judged on the second, or with so many
units, chance alone would supply a slow one.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import scipy.linalg

_NUM_PROJECTIONS, _NUM_CANDIDATES = 3, 20
_STRETCHES_A_CHAIN, _MAX_STRETCHES = 8, 800
_MAX_ROWS = 20_000
MIN_DRAWS = 4 * _STRETCHES_A_CHAIN


def slowest_projections(sites: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Project the second half of the draws onto the slowest directions.

    The result is shaped (chain, draw, direction), or is None if the draws or units are too few, or
    nothing varies.
    """
    flat = [x.reshape((*x.shape[:2], -1)) for x in sites.values()]
    num_chains, num_draws = flat[0].shape[:2]
    if num_draws < MIN_DRAWS or sum(x.shape[-1] for x in flat) < 2:
        return None
    half = num_draws // 2 // _STRETCHES_A_CHAIN * _STRETCHES_A_CHAIN
    early = [x[: _MAX_STRETCHES // _STRETCHES_A_CHAIN, :half] for x in flat]
    stride = max(1, len(early[0]) * half * sum(x.shape[-1] for x in flat) // (500 * _MAX_ROWS))
    rows = [x[:, ::stride].reshape((-1, x.shape[-1])) for x in early]
    centre = np.concatenate([x.mean(0) for x in rows])
    # Discrete units keep their own scale, or the rarest would be mostly magnified noise.
    scale = np.concatenate([x.std(0) if x.dtype.kind == "f" else np.ones(x.shape[1]) for x in rows])
    scale[scale == 0] = 1

    def standardized(parts: list[np.ndarray]) -> np.ndarray:
        return (np.concatenate(parts, axis=-1) - centre) / scale

    stretches = [x.reshape((len(x), _STRETCHES_A_CHAIN, -1, x.shape[-1])).mean(2) for x in early]
    slow = standardized(stretches).reshape((-1, len(centre)))
    powers, mixes = (x[..., -_NUM_CANDIDATES:] for x in np.linalg.eigh(slow @ slow.T))
    if powers[-1] <= 1e-12:
        return None
    keep = powers > 1e-6 * powers[-1]
    candidates = slow.T @ mixes[:, keep] / np.sqrt(powers[keep])
    seen = standardized(rows) @ candidates
    total = seen.T @ seen / len(seen)
    ridge = 1e-3 * (np.trace(total) / len(total) + 1e-6) * np.eye(len(total))
    best = scipy.linalg.eigh(np.diag(powers[keep]), total + ridge)[1][:, ::-1][:, :_NUM_PROJECTIONS]
    directions = candidates @ best
    late = ([x[chain, num_draws // 2 :] for x in flat] for chain in range(num_chains))
    return np.stack([standardized(parts) @ directions for parts in late])
