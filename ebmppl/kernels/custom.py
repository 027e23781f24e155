"""Kernels that people write for themselves."""

from __future__ import annotations

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ebmppl.arrays import Key, tree_map
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import ChainState, Info, PlainKernel, Tune


class Transition(ABC):
    """A Markov transition of your own, for `ebm.CustomKernel(model, transition)` on either host.

    Attributes:
        is_reversible: set it if `move` satisfies detailed balance, as one Metropolis–Hastings
            update does. `TemperedTransitions` and partly clamped sites need that.
    """

    is_reversible: bool = False

    @abstractmethod
    def move(self, key: Key, target: Target, values: Values) -> Values:
        """Draw new values in a way that leaves `target` invariant.

        Args:
            key: a random key for `target.ops`. Split it before each use.
            target: the density, with `log_density(values)` and the array functions `ops`.
            values: floats by site name, shaped (..., units). Every position along the leading
                axes is an independent copy: a chain, a row of data, or a temperature.
        """


@dataclass(frozen=True)
class Custom(PlainKernel):
    """The kernel that runs a person's own `Transition`."""

    transition: Transition = field(compare=False)
    identity: Hashable
    """The transition's class and settings. Kernels that are equal in these share compiled code."""

    @classmethod
    def of(cls, transition: Transition) -> Custom:
        """Wrap a copy of `transition`, since compiled code would not see later changes to it."""
        try:
            settings: Hashable = pickle.dumps(transition.__getstate__())
        except (pickle.PicklingError, AttributeError, TypeError):
            settings = object()
        return cls(copy.deepcopy(transition), (type(transition), settings))

    def reversed(self) -> Custom:
        self._check_reversible("TemperedTransitions runs a kernel backwards", "ParallelTempering")
        return self

    def step(
        self, key: Key, target: Target, state: ChainState, tune: Tune
    ) -> tuple[ChainState, Info]:
        ops, old = target.ops, state.values
        new = self.transition.move(key, target, dict(old))
        shapes = {name: tuple(x.shape) for name, x in old.items()}
        if not isinstance(new, Mapping) or {n: tuple(x.shape) for n, x in new.items()} != shapes:
            raise ValueError(
                f"{type(self.transition).__name__}.move must return a dict of arrays with the "
                f"shapes that it was given: {shapes}."
            )
        values = {name: ops.asarray(new[name], x) for name, x in old.items()}
        for layer in target.layers:
            if layer.mask is not None:
                self._check_reversible("A move that breaks a clamp is undone", "whole sites")
                x = values[layer.name]
                holds = (layer.pinned(x) == x).all(-1)[..., None]
                values = tree_map(lambda a, b, holds=holds: ops.xp.where(holds, a, b), values, old)
        return ChainState(values, {}), {"lp": target.log_density(values)}

    def _check_reversible(self, why: str, alternative: str) -> None:
        if not self.transition.is_reversible:
            raise ValueError(
                f"{why}, which is right only if it satisfies detailed balance. If "
                f"{type(self.transition).__name__} does, set is_reversible = True on it; if not, "
                f"use {alternative}."
            )
