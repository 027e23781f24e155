"""The statistics of a layer's units on which a coupling can act."""

from __future__ import annotations

from enum import Enum

from ebmppl.arrays import Array, backend


class Statistic(Enum):
    """A function of each unit that a coupling can take: x, x², or whether x ≠ 0."""

    VALUE = "value"
    SQUARE = "square"
    SPIKE = "spike"

    def of(self, x: Array) -> Array:
        if self is Statistic.SPIKE:
            return backend(x).xp.astype(x != 0, x.dtype)
        return x * x if self is Statistic.SQUARE else x

    def increment(self, field: Array) -> dict[str, Array]:
        """The term field · statistic, as an addition to a layer's natural parameters."""
        if self is Statistic.SPIKE:
            return {"gate": field}
        return {"precision": -2 * field} if self is Statistic.SQUARE else {"linear": field}


VALUES = Statistic.VALUE, Statistic.VALUE
