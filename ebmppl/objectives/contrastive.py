"""What the objectives that run chains share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ebmppl.density.batch import Batch
from ebmppl.density.remainder import MANY_WEIGHTS
from ebmppl.kernels.base import Kernel
from ebmppl.kernels.langevin import Langevin
from ebmppl.objectives.adjustments import Adjustments
from ebmppl.objectives.base import TwoPhase, check_undirected
from ebmppl.posteriors.base import Inference

_LEAST_RATE = 0.03

SHORT_RUNS = (
    "Chains that are unadjusted, bounded or restarted train an energy only where they go, so it "
    "may still give good draws by the same steps. For a density, raise num_steps, restart less "
    "often, and give the site a distribution that covers the data and little else."
)


@dataclass(frozen=True)
class Contrastive(TwoPhase):
    """An objective whose negative phase comes from chains that `kernel` runs."""

    kernel: Kernel
    adjustments: Adjustments = field(default=Adjustments(), kw_only=True)

    @property
    def centers_itself(self) -> bool:
        return self.adjustments.enhanced_gradient

    @property
    def shortcut_advice(self) -> str | None:
        return SHORT_RUNS if self.kernel.is_approximate and not self.kernel.is_invariant else None

    def rate_factor(self, batch: Batch) -> float:
        """Short steps along a gradient can't follow an energy whose many weights all move."""
        core = batch.core
        is_neural = core.needs_hmc and not (core.couplings or core.links)
        is_slow = isinstance(self.kernel, Langevin) or (self.needs_jumps and is_neural)
        if core.remainder is None or not is_slow:
            return 1.0
        return max(
            _LEAST_RATE, math.sqrt(MANY_WEIGHTS / max(core.remainder.num_weights, MANY_WEIGHTS))
        )

    def check(self, batch: Batch, inference: Inference) -> None:
        check_undirected(self, batch)
        self.adjustments.check(batch, inference)
