"""Inverse temperatures from 0 to 1, which space themselves so that every gap is equally hard."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ebmppl.arrays import Array, backend
from ebmppl.kernels.base import Tune
from ebmppl.kernels.metropolis import gain

_MAX_GROWTH = math.log(10)
"""The log of the greatest ratio of a gap to the one below it.

Parallel tempering divides a log density by β and multiplies it by the gap above, which would
otherwise magnify its rounding error.
"""


class Ladder(NamedTuple):
    """Inverse temperatures, held as the logs of their relative gaps, with a count of updates."""

    log_gaps: Array
    count: Array

    @classmethod
    def even(cls, size: int, like: Array) -> Ladder:
        ops = backend(like)
        return cls(ops.asarray(np.zeros(size - 1), like), ops.asarray(np.zeros(()), like))

    @property
    def betas(self) -> Array:
        xp = backend(self.log_gaps).xp
        heights = xp.cumulative_sum(xp.exp(self.log_gaps), include_initial=True)
        return xp.concat([heights[:-1] / heights[-1], xp.ones_like(heights[:1])])

    def adapted(self, costs: Array, tune: Tune) -> Ladder:
        """Narrow the gaps whose cost, between 0 and 1 and shaped (gaps, ...), is above the mean.

        The update is linear in the costs, so noisy ones from a single chain will do.
        """
        if tune is False:
            return self
        xp, costs = backend(costs).xp, costs.reshape((len(costs), -1)).mean(-1)
        excess = (costs - costs.mean()) / (1 + 2 * costs.mean())
        log_gaps = self.log_gaps - 2 * tune * gain(self.count) * excess
        log_gaps = xp.maximum(log_gaps, xp.concat([log_gaps[1:], log_gaps[-1:]]) - _MAX_GROWTH)
        return Ladder(log_gaps - xp.max(log_gaps), self.count + tune)
