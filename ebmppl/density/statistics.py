"""What a coupling takes of a layer, unit by unit."""

from __future__ import annotations

from enum import Enum

from ebmppl.arrays import Array, backend
from ebmppl.density.families import Family, Natural, Normal, SpikeAndSlab


class Statistic(Enum):
    VALUE = "value"
    SQUARE = "square"
    SPIKE = "spike"

    def of(self, x: Array) -> Array:
        if self is Statistic.SPIKE:
            return backend(x).xp.astype(x != 0, x.dtype)
        return x * x if self is Statistic.SQUARE else x

    def natural(self, field: Array) -> Natural:
        """The term field · statistic, as an addition to a layer's natural parameters."""
        if self is Statistic.SPIKE:
            return Natural(None, gate=field)
        return Natural(None, -2 * field) if self is Statistic.SQUARE else Natural(field)

    def suits(self, family: Family) -> bool:
        """Whether a field on it leaves a layer in this family."""
        kinds = {Statistic.VALUE: Family, Statistic.SQUARE: Normal, Statistic.SPIKE: SpikeAndSlab}
        return isinstance(family, kinds[self])


VALUES = Statistic.VALUE, Statistic.VALUE
