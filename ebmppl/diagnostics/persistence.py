"""A check of whether the persistent chains of a training run still mix."""

from __future__ import annotations

from typing import Any

import numpy as np

from ebmppl.errors import warn

_LAG = 100
"""The fewest updates between two looks at the chains."""
_MIN_CHAINS = _MIN_UNITS = 16
_NUM_DIRECTIONS, _NUM_ITERATIONS = 3, 20
_MAX_CORRELATION, _PATIENCE = 0.9, 5


class ChainWatch:
    """A monitor that warns when persistent chains stop mixing.

    It compares the chains with where they were, along the directions in which they differ most.
    Chains that mix lose their places along those. Chains stuck in different modes keep them.
    """

    def __init__(self, cure: str) -> None:
        self.autocorrelation = np.nan
        self._cure, self._last_step, self._strikes = cure, -_LAG, 0
        self._last: np.ndarray | None = None

    def saved(self) -> tuple[Any, ...]:
        return float(self.autocorrelation), self._last_step, self._strikes, self._last

    def restore(self, saved: tuple[Any, ...]) -> None:
        self.autocorrelation, self._last_step, self._strikes, self._last = saved

    def is_due(self, step: int) -> bool:
        return step - self._last_step >= _LAG

    def look(self, step: int, chains: np.ndarray) -> None:
        """Compare `chains`, shaped (chains, units), with where they were at the last look.

        It warns once, after several bad looks in a row.
        """
        if self._last is not None and np.isfinite(chains).all():
            self.autocorrelation = _slowest_correlation(self._last, chains)
            is_stuck = self.autocorrelation > _MAX_CORRELATION
            self._strikes = self._strikes + 1 if is_stuck or self._strikes >= _PATIENCE else 0
            if self._strikes == _PATIENCE:
                warn(
                    f"By update {step} the persistent chains have stopped mixing: their "
                    f"autocorrelation over {step - self._last_step} updates is "
                    f"{self.autocorrelation:.2f}. The gradient is then wrong, and the likelihood "
                    f"may fall while the pseudo-likelihood still rises. {self._cure}"
                )
        self._last, self._last_step = chains if np.isfinite(chains).all() else None, step


def _slowest_correlation(before: np.ndarray, after: np.ndarray) -> float:
    """The largest correlation between two looks, along the first look's principal directions.

    It is 1 if nearly every chain is unchanged, in enough units to rule out chance. Otherwise it is
    NaN if the chains are too few.
    """
    if (before == after).all(1).mean() > _MAX_CORRELATION and before.shape[1] >= _MIN_UNITS:
        return 1.0
    if len(before) < _MIN_CHAINS:
        return np.nan
    before, after = before - before.mean(0), after - after.mean(0)
    # Power iteration, with no call to BLAS, whose idle threads would go on spinning beside the
    # host's and slow training by a fifth.
    gram, correlations = np.einsum("iu,ju->ij", before, before), [0.0]
    floor = 1e-6 * gram.trace()
    for _ in range(_NUM_DIRECTIONS):
        if gram.trace() <= floor:
            break
        places = gram[gram.diagonal().argmax()]
        for _ in range(_NUM_ITERATIONS):
            places = _unit((gram * places).sum(1))
        later = (after * (places[:, None] * before).sum(0)).sum(1)
        correlations.append(float((places * _unit(later)).sum()))
        gram = gram - (gram * places * places[:, None]).sum() * places * places[:, None]
    return max(correlations)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / (np.sqrt((x * x).sum()) + 1e-12)
