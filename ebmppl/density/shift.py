"""Changes to a target's biases and weights, for the kernels that push them about."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ebmppl.arrays import Array, Shape, backend, tree_leaves, tree_map
from ebmppl.density.self_coupling import symmetrized
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Coupling


class Shift(NamedTuple):
    """A value for each unit and for each coupled pair: a change in weight, or a moment.

    Where each chain has its own, the target's values need an axis of rows after the chains' axes.
    """

    units: Values
    pairs: tuple[Array, ...]

    @classmethod
    def zero(cls, target: Target, chains: Shape = ()) -> Shift:
        def zeros(*shape: int) -> Array:
            rows = (1,) if chains and len(shape) == 1 else ()
            return target.ops.xp.broadcast_to(zero, (*chains, *rows, *shape))

        zero = target.ops.asarray(np.zeros(()), target.offset)
        units = {layer.name: zeros(layer.size) for layer in target.layers}
        return cls(units, tuple(zeros(*coupling.weight.shape) for coupling in target.couplings))

    def applied_to(self, target: Target) -> Target:
        """Add the shift to the biases and weights of `target`."""

        def moved(coupling: Coupling, change: Array) -> Coupling:
            if coupling.is_self and coupling.pattern is None:
                change = symmetrized(target[coupling.left], change)
            return replace(coupling, weight=coupling.weight + change)

        layers = tuple(layer.shifted(self.units[layer.name]) for layer in target.layers)
        couplings = tuple(map(moved, target.couplings, self.pairs))
        return replace(target, layers=layers, couplings=couplings)

    def centered(self, target: Target, means: Values) -> Shift:
        """A shift with these changes in weight, made to act on units less their `means`."""
        units = dict(self.units)
        for coupling in self.applied_to(_without_weights(target)).couplings:
            for name in dict.fromkeys((coupling.left, coupling.right)):
                mean = means[coupling.other(name)]
                units[name] = units[name] - coupling.field_from(coupling.other(name), mean)
        return Shift(units, self.pairs)

    def moments(self, target: Target, score: Callable[[Target], Array]) -> Shift:
        """The gradient of `score` on the shifted target. For a log density, those are moments."""
        return target.ops.grad(lambda shift: score(shift.applied_to(target)), self)

    def pushed(self, direction: Shift, step_size: float, decay: float = 1.0) -> Shift:
        """Return decay · self + step_size · direction."""
        return tree_map(lambda old, push: decay * old + step_size * push, self, direction)

    def dot(self, other: Shift) -> Array:
        return total(tree_leaves(tree_map(lambda a, b: (a * b).sum(), self, other)))

    def largest(self, chains: Shape) -> Array:
        """The greatest magnitude in each chain."""
        xp = backend(tree_leaves(self)[0]).xp
        each = [xp.max(abs(x).reshape((*chains, -1)), axis=-1) for x in tree_leaves(self)]
        return xp.max(xp.stack(each), axis=0)


def why_unsupported(target: Target) -> str | None:
    """The reason why a kernel may not push this target's weights about, or None if it may."""
    if target.has_movable_scales:
        return "pushes weights about freely, which could turn a precision or a rate negative."
    return None


def _without_weights(target: Target) -> Target:
    couplings = tuple(replace(c, weight=0 * c.weight) for c in target.couplings)
    return replace(target, couplings=couplings)
