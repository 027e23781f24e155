"""Wake-sleep (Hinton, Dayan, Frey and Neal 1995)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.target import Batch, total
from ebmppl.errors import quoted
from ebmppl.objectives.base import Objective, Step
from ebmppl.posteriors.amortized import Amortized, log_probs, log_weights
from ebmppl.posteriors.base import Guided, Inference, Phase
from ebmppl.posteriors.factors import means_of


@dataclass(frozen=True)
class WakeSleep(Objective):
    """The model learns from the guide's draws given the data, and the guide from the model's."""

    num_samples: int

    def check(self, batch: Batch, inference: Inference) -> None:
        if not isinstance(inference, Amortized) or inference.num_refinements:
            raise ValueError(
                "WakeSleep trains a recognition network, so it needs ebm.AmortizedGuide(model), "
                "with no refinements: under SVI, as objective.guide(guide)."
            )
        if batch.log_z is None:
            raise ValueError(
                "WakeSleep draws from the model from the top down, but this one has couplings, "
                "factors or scaled sites. Use PersistentCD or ExactLikelihood."
            )
        if (rest := batch.model.remainder) is not None:
            earlier = takewhile(lambda x: x.name not in rest.children, batch.model.layers)
            roots = [x.name for x in earlier if x.prior is not None or not x.is_bare]
            if unfit := [name for name in rest.sites if name not in roots]:
                raise ValueError(
                    f"WakeSleep can't draw {quoted(unfit)} from the top down, since whatever a "
                    "network takes must be a plain top layer. Use ebm.ExactLikelihood()."
                )

    def step(self, key: Key, batch: Batch, guide: Guided, state: None) -> Step:
        assert isinstance(guide.inference, Amortized)
        ops, network = backend(key), guide.inference
        wake_key, sleep_key = ops.split(key)
        factors = detached(network.proposed(batch, guide.weights))
        shape = (self.num_samples, *batch.rows)
        log_joint, log_q = log_weights(wake_key, batch.posterior, factors, shape)
        # With several draws, this weighs them as Bornschein and Bengio (2015) do.
        wake = ops.logsumexp(log_joint - log_q, 0) - math.log(self.num_samples)

        dream = detached(batch.model).drawn_down(sleep_key, {}, batch.rows)
        seen = replace(batch, visible={name: dream[name] for name in batch.visible})
        sleep = total(log_probs(network.proposed(seen, guide.weights), dream))
        return Step(batch.log_z - wake - (sleep - detached(sleep)), None, means_of(factors))

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: None
    ) -> tuple[Array, Any]:
        return batch.log_z, None
