"""Updates of some layers with the others held fixed. Each leaves the target invariant."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

from ebmppl.arrays import Key
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import Info, Tune
from ebmppl.kernels.conditional import redraw
from ebmppl.kernels.parents import redraw_parent


class Move(ABC):
    """An update of some layers given the rest. It is reversible, unless it overrides `reversed`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The key of the move's tuning in the kernel's state."""

    def init(self, values: Values) -> Any:
        """The move's first tuning, or None if it has none."""
        return None

    def reversed(self) -> Self:
        return self

    @abstractmethod
    def __call__(
        self, key: Key, target: Target, values: Values, tuning: Any, tune: Tune
    ) -> tuple[Values, Any, Info]:
        """Make the move, and return the layers that changed, the new tuning and the statistics."""


@dataclass(frozen=True)
class ExactDraw(Move):
    """A Gibbs update of one conjugate layer."""

    site: str
    is_reversed: bool = False

    @property
    def name(self) -> str:
        return f"draw_{self.site}"

    def reversed(self) -> Self:
        return replace(self, is_reversed=not self.is_reversed)

    def __call__(
        self, key: Key, target: Target, values: Values, tuning: None, tune: Tune
    ) -> tuple[Values, None, Info]:
        layer, coupling = target.conditional(self.site, values), target.self_coupling(self.site)
        if links := target.links_from(self.site, values):
            x = redraw_parent(key, layer, links, values[self.site], self.is_reversed)
        else:
            x, _ = redraw(key, layer, coupling, values[self.site], self.is_reversed)
        return {self.site: x}, None, {}


def given_the_rest(target: Target, values: Values, sites: tuple[str, ...]) -> Target:
    """The density of `sites` up to a constant, which is dropped so as not to swamp differences."""
    conditional = target.given({name: x for name, x in values.items() if name not in sites})
    return replace(conditional, offset=target.ops.asarray(0, target.offset))
