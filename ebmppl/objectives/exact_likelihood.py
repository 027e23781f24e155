"""Maximum likelihood with an exact partition function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.objectives.base import TwoPhase
from ebmppl.posteriors.base import Inference, Phase, Summed


@dataclass(frozen=True)
class ExactLikelihood(TwoPhase):
    """Maximum likelihood, whose negative phase is the exact log Z."""

    has_meaningful_loss = True

    @property
    def unguided(self) -> Inference:
        return Summed(exact.MAX_BITS)

    def check(self, batch: Batch, inference: Inference) -> None:
        fix = "Use PersistentCD or ContrastiveDivergence, or a smaller layer."
        exact.check_feasible(batch.core, "ExactLikelihood", fix)

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: None
    ) -> tuple[Array, Any]:
        return exact.log_mass(batch.core), None
