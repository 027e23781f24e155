"""Train a guide against a model that is frozen."""

from __future__ import annotations

from dataclasses import dataclass

from ebmppl.arrays import Array, Key
from ebmppl.density.batch import Batch
from ebmppl.objectives.base import TwoPhase
from ebmppl.posteriors.base import Inference, Phase


@dataclass(frozen=True)
class GuideOnly(TwoPhase):
    """The objective that trains a guide alone.

    Log Z doesn't depend on a guide's weights, so there is no negative phase.
    """

    def check(self, batch: Batch, inference: Inference) -> None:
        """Accept any model, since this objective applies wherever the guide does."""

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: None
    ) -> tuple[Array, None]:
        return 0.0, None
