"""L2, L1 and group penalties on a model's params."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from ebmppl.arrays import Array, Shape, backend, tree_leaves
from ebmppl.errors import check_positive


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """The penalty  l2 · Σ θ² + l1 · Σ |θ| + group · Σ ‖θ_g‖  on one param θ, with groups g.

    `fit` and every objective take a dict of these by param name, as `penalty`. It counts once
    against the sum of all the rows' losses, as a prior would.

    In `fit`, `l1` and `group` leave entries and whole groups at exactly 0, unless the param has a
    constraint. The host's `SVI` follows their subgradients, which only brings those close to 0.

    Args:
        l2: the strength of the ridge penalty. It is a Normal prior of variance 1 / (2 · l2).
        l1: the strength of the lasso penalty (Tibshirani 1996).
        group: the strength of the group lasso penalty (Yuan and Lin 2006).
        group_shape: the shape of the blocks that tile the param, each of which is a group. -1
            spans a whole axis, so (-1, 1) makes a group of each column of a matrix.
    """

    l2: float = 0.0
    l1: float = 0.0
    group: float = 0.0
    group_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("l2", "l1", "group"):
            x = getattr(self, name)
            is_zero = isinstance(x, numbers.Real) and x == 0
            object.__setattr__(self, name, 0.0 if is_zero else check_positive(name, x))
        if (sides := self.group_shape) is None:
            if self.group:
                raise ValueError(
                    "group needs group_shape, the shape of one group: (-1, 1) for each column of a "
                    "matrix, or (q, q) for each of its q x q blocks."
                )
            return
        if not isinstance(sides, tuple | list) or not all(
            isinstance(n, numbers.Integral) and (n > 0 or n == -1) for n in sides
        ):
            raise ValueError(
                "group_shape must be a tuple with a positive integer or -1 for each axis of the "
                f"param, but it is {sides!r:.60}."
            )
        object.__setattr__(self, "group_shape", tuple(map(int, sides)))

    def __repr__(self) -> str:
        given = ((x.name, getattr(self, x.name)) for x in fields(self))
        return f"Penalty({', '.join(f'{name}={x}' for name, x in given if x)})"


Penalties: TypeAlias = Mapping[str, Penalty]
"""A penalty for each of some params, by name."""


AnyPenalties: TypeAlias = Mapping[str, Penalty | Callable[..., Array]]
"""The option `penalty`: `Penalties`, and a function for the codes of each of some hidden sites."""


def on_params(penalty: AnyPenalties) -> dict[str, Penalty]:
    return {name: x for name, x in penalty.items() if isinstance(x, Penalty)}


def on_codes(penalty: AnyPenalties) -> dict[str, Callable[..., Array]]:
    return {name: x for name, x in penalty.items() if not isinstance(x, Penalty)}


def checked_penalties(penalty: Any) -> AnyPenalties:
    """Return the option `penalty` as a dict, or refuse it."""
    if penalty is None:
        return {}
    if not isinstance(penalty, Mapping) or not all(
        isinstance(x, Penalty) or (callable(x) and x is not Penalty) for x in penalty.values()
    ):
        raise TypeError(
            "penalty must be a dict with a Penalty for each param that it names, such as "
            f"{{'W': ebm.Penalty(l2=1.0)}}, or a function for a hidden site, but it is "
            f"{penalty!r:.80}."
        )
    return dict(penalty)


def total_penalty(penalties: Penalties, params: Mapping[str, Any]) -> Array | float:
    """The sum of the penalties on `params`. At a kink, its gradient is 0."""
    terms = []
    for name, penalty in penalties.items():
        for x in tree_leaves(params[name]):
            if penalty.l2:
                terms.append(penalty.l2 * (x * x).sum())
            if penalty.l1 or penalty.group:
                terms.append((x * subgradient(penalty, x)).sum())
    return sum(terms, 0.0)


def subgradient(penalty: Penalty, x: Array) -> Array:
    """The smallest subgradient of the L1 and group terms. Its product with `x` is their value."""
    ops = backend(x)
    x = ops.stop_gradient(x)
    result = penalty.l1 * ops.xp.sign(x)
    if penalty.group:
        norms = _group_norms(penalty, x)
        result = result + penalty.group * x / ops.xp.where(norms > 0, norms, 1.0)
    return result


def proximal(penalty: Penalty, x: Array, step: Array) -> Array:
    """The θ that minimizes the L1 and group terms plus Σ (θ − x)² / (2 · step).

    `step` must be the same throughout a group. Shrinking the entries and then the groups is exact
    (Friedman, Hastie and Tibshirani 2010).
    """
    ops = backend(x)
    if penalty.l1:
        x = ops.soft_threshold(x, step * penalty.l1)
    if penalty.group:
        norms, width = _group_norms(penalty, x), step * penalty.group
        x = ops.xp.where(norms > width, x * (1 - width / norms), 0.0)
    return x


def group_sides(penalty: Penalty, shape: Shape) -> Shape | None:
    """The shape of a group in a param of this shape, or None if the groups don't tile it."""
    if penalty.group_shape is None or len(penalty.group_shape) != len(shape):
        return None
    sides = tuple(
        n if side == -1 else side for side, n in zip(penalty.group_shape, shape, strict=True)
    )
    return None if any(n % side for side, n in zip(sides, shape, strict=True)) else sides


def group_size(penalty: Penalty, shape: Shape) -> int:
    return math.prod(group_sides(penalty, shape) or ())


def over_groups(penalty: Penalty, x: Array, reduce: Callable[..., Array]) -> Array:
    """Give each entry the result of a reduction, such as `xp.sum`, over its group."""
    sides = group_sides(penalty, x.shape)
    assert sides is not None
    tiled = tuple(k for side, n in zip(sides, x.shape, strict=True) for k in (n // side, side))
    reduced = reduce(x.reshape(tiled), axis=tuple(range(1, len(tiled), 2)), keepdims=True)
    return backend(x).xp.broadcast_to(reduced, tiled).reshape(x.shape)


def _group_norms(penalty: Penalty, x: Array) -> Array:
    xp = backend(x).xp
    return over_groups(penalty, x * x, lambda *a, **k: xp.sqrt(xp.sum(*a, **k)))
