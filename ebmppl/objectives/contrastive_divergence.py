"""Contrastive divergence (Hinton 2002)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values
from ebmppl.errors import quoted
from ebmppl.kernels.base import advance, start
from ebmppl.objectives.base import fantasy_log_mass
from ebmppl.objectives.contrastive import Contrastive
from ebmppl.posteriors.base import Inference, Phase, Summed


@dataclass(frozen=True)
class ContrastiveDivergence(Contrastive):
    """CD-k, whose negative phase is a chain of `num_steps` steps from each row of the data."""

    num_steps: int

    sums_missing = False

    def check(self, batch: Batch, inference: Inference) -> None:
        super().check(batch, inference)
        posterior = batch.posterior
        coupled = [name for c in posterior.couplings for name in (c.left, c.right)]
        parents = [link.parent for link in posterior.links]
        tangled = dict.fromkeys([*coupled, *parents, *posterior.non_conjugate])
        if tangled and isinstance(inference, Summed):
            raise ValueError(
                "ContrastiveDivergence starts its chains from exact draws of the hidden layers, "
                f"but the units of {quoted(tangled)} are coupled to each other. Use PersistentCD "
                "or ExactLikelihood, or give a guide to draw from."
            )

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: None
    ) -> tuple[Array, Any]:
        draw_key, key = backend(key).split(key)
        chains = self.chains_from(key, batch, phase.drawn(draw_key))
        return fantasy_log_mass(batch, chains) + self.adjustments.loss(batch, phase, chains), None

    def chains_from(self, key: Key, batch: Batch, hidden: Values) -> Values:
        """Run chains on the model's core from the rows and `hidden`, and return their ends."""
        (start_key, key), core = backend(key).split(key), detached(batch.core)
        given = {name: x for name, x in (batch.visible | hidden).items() if name in core.names}
        chains = start(start_key, core, self.kernel, batch.rows, detached(given))
        return advance(key, core, self.kernel, chains, self.num_steps, tune=False)[1].values
