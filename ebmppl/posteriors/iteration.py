"""Iterate on a batch of rows until each has converged. A row that has is left alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ebmppl.arrays import Array, Shape, backend, tree_leaves, tree_map

P = TypeVar("P")
S = TypeVar("S")

_NARROWING, _MIN_ROWS = 4, 64
_SPARE_IN_TRAINING = 0.05


@dataclass(frozen=True)
class Budget:
    """The limits at which an iteration stops."""

    tolerance: float
    max_steps: int
    spare: float = 0.0
    """The share of the rows that may stay unconverged. At 0, no row's result depends on others."""

    @property
    def waits_for_all(self) -> bool:
        """Whether the iteration goes on until every row has converged.

        That needs a positive tolerance: at 0, every row takes every step.
        """
        return self.tolerance > 0 and not self.spare

    def in_training(self) -> Budget:
        """The budget for a training step, which leaves the slowest few rows unconverged.

        They would take most of the time, and barely change the gradient.
        """
        return replace(self, spare=_SPARE_IN_TRAINING)


def iterate(
    advance: Callable[[P, S, Any], tuple[S, Array]],
    problem: P,
    state: S,
    rows: Shape,
    budget: Budget,
    stride: int = 1,
    narrowed: Callable[[P, Array], P] | None = None,
) -> tuple[S, Array]:
    """Advance `state` to convergence. Return it, and whether each row was still moving.

    Args:
        advance: takes up to `stride` steps, and says which rows have yet to converge.
        state: arrays that all start with the axes `rows`.
        narrowed: gives the problem for some rows. With it, the stragglers go on in a small batch.
    """
    ops = backend(tree_leaves(state)[0])
    xp = ops.xp

    def run(problem: P, state: S, is_moving: Array, done: Any) -> tuple[S, Array]:
        size = math.prod(is_moving.shape)
        narrows = (
            narrowed and len(rows) == 1 and budget.waits_for_all and size >= _NARROWING * _MIN_ROWS
        )
        left = size // _NARROWING if narrows else int(budget.spare * size)

        def goes_on(carry: tuple[S, Array, Any]) -> Array:
            return (carry[1].sum() > left) & (carry[2] < budget.max_steps)

        def step(carry: tuple[S, Array, Any]) -> tuple[S, Array, Any]:
            old, was_moving, done = carry
            count = xp.clip(budget.max_steps - done, max=stride)
            new, is_moving = advance(problem, old, count)
            return by_row(was_moving, new, old), was_moving & is_moving, done + count

        state, is_moving, done = ops.loop_while(goes_on, step, (state, is_moving, done))
        if not (narrows and narrowed):
            return state, is_moving
        order = xp.argsort(xp.astype(~is_moving, xp.int32))
        slow, fast = (_taken((state, is_moving), part) for part in (order[:left], order[left:]))
        slow = run(narrowed(problem, order[:left]), *slow, done)
        return _taken(tree_map(lambda *parts: xp.concat(parts), slow, fast), xp.argsort(order))

    return run(problem, state, xp.ones(rows, dtype=xp.bool), xp.asarray(0))


def by_row(is_first: Array, first: S, second: S) -> S:
    """Select each row from `first` where `is_first` holds, and from `second` elsewhere."""
    where = backend(is_first).xp.where
    return tree_map(
        lambda a, b: where(is_first if a.ndim == is_first.ndim else is_first[..., None], a, b),
        first,
        second,
    )


def _taken(tree: S, index: Array) -> S:
    return tree_map(lambda x: backend(x).take(x, index, axis=0), tree)
