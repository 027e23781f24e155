"""Persistent chains that take turns, and restart from noise (Du and Mordatch 2019)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from ebmppl.arrays import Array, Key, backend, compiled, detached, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_chains
from ebmppl.density.target import Target
from ebmppl.kernels.base import ChainState, PlainKernel
from ebmppl.objectives.contrastive import SHORT_RUNS
from ebmppl.objectives.persistent_cd import PersistentCD
from ebmppl.posteriors.base import Phase


@dataclass(frozen=True)
class ReplayBuffer(PersistentCD):
    """Persistent CD on a queue of chains. An update runs the first few, and puts them last."""

    kernel: PlainKernel
    buffer_size: int
    restart_rate: float

    @property
    def mixing_advice(self) -> None:  # type: ignore[override]
        """None, since no place in the queue holds one chain whose mixing could be watched."""

    @property
    def shortcut_advice(self) -> str | None:
        return SHORT_RUNS if self.restart_rate else super().shortcut_advice

    def for_each_of(self, num_processes: int) -> Self:
        own = super().for_each_of(num_processes)
        return replace(own, buffer_size=math.ceil(self.buffer_size / num_processes))

    def init(self, key: Key, batch: Batch) -> ChainState:
        """Fill the queue with noise if chains restart from that, and otherwise with rows."""
        if not self.restart_rate:
            return PersistentCD.init(replace(self, num_chains=self.buffer_size), key, batch)
        check_chains(batch.core, self.buffer_size, "Lower buffer_size.")
        return _compiled_fresh(key, detached(batch.core), self.kernel, self.buffer_size)

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: ChainState
    ) -> tuple[Array, Any]:
        ops, count = backend(key), self.num_chains
        key, noise_key, choice_key = ops.split(key, 3)
        chains = tree_map(lambda x: x[:count], state)
        if self.restart_rate:
            noise = _fresh(noise_key, detached(batch.core), self.kernel, count).values
            restarts = ops.uniform(choice_key, (count, 1), batch.model.offset) < self.restart_rate
            values = tree_map(lambda old, new: ops.xp.where(restarts, new, old), chains[0], noise)
            chains = chains._replace(values=values)
        term, chains = super().negative_phase(key, batch, phase, chains)
        return term, tree_map(lambda rest, new: ops.xp.concat([rest[count:], new]), state, chains)


def _fresh(key: Key, target: Target, kernel: PlainKernel, count: int) -> ChainState:
    return kernel.init(target, kernel.noise(key, target, (count,)), None)


_compiled_fresh = compiled("kernel", "count")(_fresh)
