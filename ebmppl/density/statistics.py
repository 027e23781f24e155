"""What a coupling takes of a layer, unit by unit."""

from __future__ import annotations

from enum import Enum

from ebmppl.arrays import Array, backend


class Statistic(Enum):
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
