"""Herding (Welling 2009), with hidden layers too (Gelfand, Chen, van der Maaten, Welling 2010)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, Shape, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.graph import sweep_order
from ebmppl.density.shift import Shift
from ebmppl.density.target import Target, Values
from ebmppl.kernels.ascent import climbed_layer
from ebmppl.kernels.base import Info, Kernel, Tune, batch_shape_of

_MAX_VALUES = 2**28


class HerdingState(NamedTuple):
    """The state of `Herding`: the last values, the data, and each chain's weights and errors."""

    values: Values
    data: Values
    shift: Shift
    """The change in each chain's weights from the model's."""
    owed: Shift
    """The data's moments less the samples', summed over the `count` steps since warm-up."""
    count: Array


@dataclass(frozen=True)
class Herding(Kernel[HerdingState, Batch | None]):
    """Find a state of high score w·φ, then add the data's mean φ to w and take the state's away.

    The weights stay bounded, and so the moments meet as 1/T, provided that each state scores at
    least the data's mean. A climb from the last state may stop short of that, so another starts
    from the best row of the data, which can't.

    The units in φ are centered. That spans the same moments, but keeps pairs from dragging on
    single units.
    """

    step_size: float
    num_steps: int

    is_invariant = can_be_a_block = False

    def init(self, target: Target, values: Values, data: Batch | None) -> HerdingState:
        assert data is not None
        chains, (num_rows,) = batch_shape_of(values), data.rows
        if math.prod(chains) * num_rows * target.size > _MAX_VALUES:
            raise ValueError(
                f"Herding scores every row in every chain at every step, and {math.prod(chains)} "
                f"chains of {num_rows} rows with {target.size} units are too many. Use fewer "
                "chains (one is enough), or fewer rows."
            )
        visible = {name: values[name] for name in data.visible}
        zero, count = Shift.zero(target, chains), target.ops.asarray(np.zeros(()), target.offset)
        values = visible | self._completed(target.ops.key(0), target, visible, chains)
        return HerdingState(values, data.visible, zero, zero, count)

    def step(
        self, key: Key, target: Target, state: HerdingState, tune: Tune
    ) -> tuple[HerdingState, Info]:
        xp, chains = target.ops.xp, batch_shape_of(state.values)
        shape, means = (*chains, *batch_shape_of(state.data)), _means(target, state.data, chains)
        current = state.shift.centered(target, means).applied_to(target)
        rows = state.data | self._completed(key, current, state.data, shape)
        scores = current.log_density(rows)
        starts = tree_map(
            lambda last, row: xp.concat([last[..., None, :], row], axis=-2),
            state.values,
            _best(target, rows, scores),
        )
        tops = self._climbed(key, current, starts)
        heights = current.log_density(tops)
        top = _best(target, tops, heights)

        def contrast(shifted: Target) -> Array:
            return shifted.log_density(rows).mean(-1) - shifted.log_density(top)[..., 0]

        difference = state.shift.moments(target, contrast)
        push = target.ops.grad(
            lambda shift: shift.centered(target, means).dot(difference), state.shift
        )
        kept = 1 - tune * 1.0
        owed, count = state.owed.pushed(difference, kept, kept), kept * (state.count + 1)
        values = {name: x[..., 0, :] for name, x in top.items()}
        new = HerdingState(
            values, state.data, state.shift.pushed(push, self.step_size), owed, count
        )
        return new, {
            "lp": target.log_density(values),
            "moment_error": owed.largest(chains) / xp.where(count > 0, count, 1.0),
            "herded": xp.broadcast_to(count, chains),
            "score_margin": xp.max(heights, axis=-1) - scores.mean(-1),
        }

    def _completed(self, key: Key, target: Target, visible: Values, shape: Shape) -> Values:
        """The hidden layers' best values for each row; a local best, if they are coupled."""
        ops, posterior = target.ops, target.given(visible)
        zero = ops.asarray(np.zeros(()), target.offset)
        blank = {x.name: ops.xp.broadcast_to(zero, (*shape, x.size)) for x in posterior.layers}
        return self._climbed(key, posterior, blank)

    def _climbed(self, key: Key, target: Target, values: Values) -> Values:
        """Climb from `values` by coordinate ascent, which never lowers the score."""

        def sweep(_: Any, values: Values) -> Values:
            values = dict(values)
            for name in sweep_order(target):
                values[name] = climbed_layer(key, target, values, name)
            return values

        return target.ops.loop(self.num_steps if target.couplings else 1, sweep, values)


def _means(target: Target, data: Values, chains: Shape) -> Values:
    """The data's means, and for hidden layers the middle of their states."""
    means = {name: x.mean(0) for name, x in data.items()}
    for layer in target.layers:
        if layer.family.states is not None and layer.name not in data:
            middle = np.tile(layer.family.states.mean(0), layer.num_groups)
            means[layer.name] = target.ops.asarray(middle, target.offset)
    return {name: x[None] if chains else x for name, x in means.items()}


def _best(target: Target, rows: Values, scores: Array) -> Values:
    """The row of highest score in each chain, with its axis kept."""
    xp = target.ops.xp
    is_best = xp.arange(scores.shape[-1]) == xp.argmax(scores, axis=-1, keepdims=True)
    return tree_map(lambda x: xp.astype(is_best, x.dtype)[..., None, :] @ x, rows)
