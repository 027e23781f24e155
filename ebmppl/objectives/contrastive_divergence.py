"""Contrastive divergence (Hinton 2002)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.target import Batch
from ebmppl.errors import quoted
from ebmppl.kernels.base import Kernel, advance, start
from ebmppl.objectives.base import Objective, fantasy_log_mass


@dataclass(frozen=True)
class ContrastiveDivergence(Objective):
    """The negative phase is a chain from each row of the data, `num_steps` long."""

    kernel: Kernel
    num_steps: int

    def check(self, batch: Batch) -> None:
        posterior = batch.posterior
        coupled = [name for c in posterior.couplings for name in (c.left, c.right)]
        if tangled := dict.fromkeys([*coupled, *posterior.non_conjugate]):
            raise ValueError(
                "ContrastiveDivergence starts its chains from exact draws of the hidden layers, "
                f"but the units of {quoted(tangled)} are coupled to each other. Use PersistentCD "
                "or ExactLikelihood."
            )

    def negative_phase(self, key: Key, batch: Batch, state: None) -> tuple[Array, Any]:
        start_key, key = backend(key).split(key)
        model = detached(batch.model)
        chains = start(start_key, model, self.kernel, batch.rows, detached(batch.visible))
        _, chains = advance(key, model, self.kernel, chains, self.num_steps, tune=False)
        return fantasy_log_mass(batch, chains.values), None
