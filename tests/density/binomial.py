"""A unit family that the package lacks, written as a contributor would: one file, and no more.

It has a base measure, its square is not itself, and its draws may not fit in a byte.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ebmppl.arrays import backend, to_numpy
from ebmppl.density.families.finite import Finite, log_odds


@dataclass(frozen=True)
class Binomial(Finite):
    total_count: int

    distributions: ClassVar = {"Binomial": ("logits",), "BinomialLogits": ("logits",)}
    support = "a whole number from 0 to total_count"
    has_integer_draws = True

    @classmethod
    def of(cls, distribution):
        counts = np.unique(to_numpy(distribution.total_count))
        return cls(int(counts[0])) if len(counts) == 1 else None

    @property
    def states(self):
        return np.arange(self.total_count + 1.0)[:, None]

    def log_base_measure(self, x):
        lgamma, count = backend(x).lgamma, self.total_count
        return math.lgamma(count + 1) - lgamma(x + 1) - lgamma(count - x + 1)

    def matching_bias(self, moments):
        share = moments.mean / self.total_count
        return log_odds(share, 1 - share, moments.size)
