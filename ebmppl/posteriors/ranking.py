"""The distinct states at which chains ended, best first."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ebmppl.arrays import Array, to_numpy


@dataclass(frozen=True, eq=False)
class Modes:
    """The most probable states that `find_modes` found, best first.

    Where the model has rows, they come after the first axis, and each has its own modes. A row with
    fewer than the others is padded with its best state, at a log density of −∞ and a count of 0.

    Attributes:
        values: each free site's values, shaped (modes, ...), in int32 for a discrete site.
        log_density: the unnormalized log density of each state, shaped (modes, *rows).
        counts: the number of chains that ended at each state, shaped (modes, *rows).
    """

    values: dict[str, Array]
    log_density: Array
    counts: Array

    def __repr__(self) -> str:
        sites = ", ".join(f"{name}: {tuple(x.shape)}" for name, x in self.values.items())
        best, counts = to_numpy(self.log_density)[0], to_numpy(self.counts)[0]
        if best.ndim:
            return f"Modes({sites}; mean best log density {best.mean():.3f} over {best.size} rows)"
        chains = f"{counts} chain{'s' * int(counts != 1)}"
        return f"Modes({sites}; best log density {best:.3f}, found by {chains})"


def ranked(states: np.ndarray, scores: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """A chain for each of the best distinct states, and the number of chains in that state.

    `states` is shaped (chains, *rows, units) and `scores` (chains, *rows). Both results are shaped
    (modes, *rows), with at most `limit` modes. A row's padding has its best chain and a count of 0.
    """
    chains = np.zeros((min(limit, len(scores)), *scores.shape[1:]), int)
    counts = np.zeros_like(chains)
    for row in np.ndindex(scores.shape[1:]):
        own, by_state = scores[:, *row], dict[bytes, list[int]]()
        for chain in np.argsort(-own, kind="stable"):
            if own[chain] > -np.inf:
                by_state.setdefault(states[chain, *row].tobytes(), []).append(chain)
        chains[:, *row] = np.argmax(own)
        for rank, members in enumerate(list(by_state.values())[:limit]):
            chains[rank, *row], counts[rank, *row] = members[0], len(members)
    is_used = counts.reshape((len(counts), -1)).any(-1)
    return chains[is_used], counts[is_used]
