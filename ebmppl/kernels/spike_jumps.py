"""Switch the pools of a spike-and-slab layer that isn't conjugate on and off."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend
from ebmppl.density.references import made_proper
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import Info, Tune
from ebmppl.kernels.metropolis import acceptance, accepted
from ebmppl.kernels.moves import Move, given_the_rest

_MAX_JUMPS = 10


@dataclass(frozen=True)
class SpikeJumps(Move):
    """Propose a random pool afresh from the layer's own distribution, a few times over.

    No gradient leads from a spike to its slab. HMC moves the slabs that are on.
    """

    site: str

    @property
    def name(self) -> str:
        return f"jump_{self.site}"

    def __call__(
        self, key: Key, target: Target, values: Values, tuning: None, tune: Tune
    ) -> tuple[Values, None, Info]:
        ops, conditional = backend(key), given_the_rest(target, values, (self.site,))
        source, start = made_proper(conditional[self.site], 1.0), values[self.site]
        count, batch_shape = min(source.num_groups, _MAX_JUMPS), tuple(start.shape[:-1])
        pools = ops.asarray(np.arange(source.size) // source.family.group_size, start)

        def log_weight(x: Array) -> Array:
            return conditional.log_density({self.site: x}) - source.score(x)

        def jump(_: Any, carry: tuple[Key, Array, Array]) -> tuple[Key, Array, Array]:
            (key, pick_key, draw_key, accept_key), (_, x, rate) = ops.split(carry[0], 4), carry
            pick = ops.xp.floor(source.num_groups * ops.uniform(pick_key, (*batch_shape, 1), x))
            y = ops.xp.where(pools == pick, source.sample(draw_key, batch_shape), x)
            probability = acceptance(log_weight(y) - log_weight(x))
            return key, accepted(accept_key, probability, y, x), rate + probability / count

        _, x, rate = ops.loop(count, jump, (key, start, ops.xp.zeros_like(start[..., 0])))
        return {self.site: x}, None, {f"acceptance_{self.name}": rate}
