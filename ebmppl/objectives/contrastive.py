"""What the objectives that run chains share."""

from __future__ import annotations

from dataclasses import dataclass, field

from ebmppl.density.batch import Batch
from ebmppl.kernels.base import Kernel
from ebmppl.objectives.adjustments import Adjustments
from ebmppl.objectives.base import TwoPhase, check_undirected
from ebmppl.posteriors.base import Inference


@dataclass(frozen=True)
class Contrastive(TwoPhase):
    """An objective whose negative phase comes from chains that `kernel` runs."""

    kernel: Kernel
    adjustments: Adjustments = field(default=Adjustments(), kw_only=True)

    @property
    def centers_itself(self) -> bool:
        return self.adjustments.enhanced_gradient

    def check(self, batch: Batch, inference: Inference) -> None:
        check_undirected(self, batch)
        self.adjustments.check(batch, inference)
