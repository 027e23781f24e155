"""Maximum likelihood with an exact partition function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key
from ebmppl.density import exact
from ebmppl.density.target import Batch
from ebmppl.objectives.base import Objective


@dataclass(frozen=True)
class ExactLikelihood(Objective):
    """The negative phase is log Z itself, so the loss is the negative log-likelihood."""

    def check(self, batch: Batch) -> None:
        fix = "Use PersistentCD or ContrastiveDivergence, or a smaller layer."
        exact.check_feasible(batch.model, "ExactLikelihood", fix)

    def negative_phase(self, key: Key, batch: Batch, state: None) -> tuple[Array, Any]:
        return exact.log_mass(batch.model), None
