"""Persistent contrastive divergence (Younes 1999; Tieleman 2008)."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ebmppl.arrays import Array, Key, backend, detached, to_numpy
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_chains
from ebmppl.density.target import Values
from ebmppl.kernels.base import advance, compiled_start
from ebmppl.objectives.base import fantasy_log_mass
from ebmppl.objectives.contrastive import Contrastive
from ebmppl.posteriors.base import Inference, Phase

MANY_STEPS = 10
"""The number of steps between updates that lets slowly mixing chains keep up with the model."""


@dataclass(frozen=True)
class PersistentCD(Contrastive):
    """Persistent CD, whose negative phase is a set of chains that run on as the params change."""

    num_chains: int
    num_steps: int
    jumps: bool = field(default=False, kw_only=True)
    """Whether the chains also jump between modes. The kernel is then `BlockGibbs`."""

    is_persistent = True
    momentum = 0.0
    """Adam's β₁ is 0: the chains already lag the params, and with momentum the two oscillate."""

    def rate_factor(self, batch: Batch) -> float:
        """The factor that shrinks the learning rate as the share of missing values grows.

        Missing values follow the params at once and chains lag, so updates feed on updates.
        """
        count = sum(int((~to_numpy(known)).sum()) for known in batch.known.values())
        known_share = 1 - count / sum(math.prod(x.shape) for x in batch.visible.values())
        return super().rate_factor(batch) * known_share ** (2 if self.num_steps < MANY_STEPS else 1)

    @property
    def mixing_advice(self) -> str:
        if self.jumps:
            return "Jumps between modes don't free them. Use fewer hidden units or a lower rate."
        return self.kernel.mixing_advice

    @property
    def needs_jumps(self) -> bool:
        return self.jumps

    def for_each_of(self, num_processes: int) -> Self:
        """Share the chains among the processes, rounding up so that all have the same shapes."""
        return replace(self, num_chains=math.ceil(self.num_chains / num_processes))

    def check(self, batch: Batch, inference: Inference) -> None:
        super().check(batch, inference)
        if batch.has_covariates:
            raise ValueError(
                f"{type(self).__name__} has one set of chains for all rows, but the model differs "
                "from row to row: it has covariates (arguments not passed unchanged as obs=), or "
                "a mask or clamp for each row. Use ContrastiveDivergence or ExactLikelihood."
            )

    def init(self, key: Key, batch: Batch) -> Any:
        """Start the chains from rows of the data, which lie nearer the model than noise does."""
        batch = detached(batch)
        check_chains(batch.core, self.num_chains)
        rows = backend(key).asarray(np.arange(self.num_chains) % math.prod(batch.rows))
        core = batch.core
        missing_key, key = backend(key).split(key) if batch.known else (key, key)
        visible = {name: x for name, x in batch.filled(missing_key).items() if name in core.names}
        given = {name: x.reshape((-1, x.shape[-1]))[rows] for name, x in visible.items()}
        data = Batch(core, visible, has_covariates=False)
        return compiled_start(key, core, self.kernel, (self.num_chains,), given, data)

    def negative_phase(self, key: Key, batch: Batch, phase: Phase, state: Any) -> tuple[Array, Any]:
        core = detached(batch.core)
        _, state = advance(key, core, self.kernel, state, self.num_steps, tune=True)
        return self._from_chains(batch, phase, state.values), state

    def _from_chains(self, batch: Batch, phase: Phase, chains: Values) -> Array:
        return fantasy_log_mass(batch, chains).mean() + self.adjustments.loss(batch, phase, chains)
