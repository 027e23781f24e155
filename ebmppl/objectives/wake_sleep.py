"""Wake-sleep (Hinton, Dayan, Frey and Neal 1995), and up-down (Hinton, Osindero and Teh 2006)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_chains
from ebmppl.density.target import Values, total
from ebmppl.errors import quoted
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import Objective, Step, fantasy_log_mass
from ebmppl.objectives.contrastive_divergence import ContrastiveDivergence
from ebmppl.posteriors.amortized import Recognition, log_probs, log_weight
from ebmppl.posteriors.base import Inference, Phase, WeightedInference


@dataclass(frozen=True)
class WakeSleep(Objective):
    """Wake-sleep: the model learns from the guide's draws, and the guide from the model's.

    The guide draws given the data. An undirected top is trained by contrastive divergence, and its
    chains begin the model's draws, or dreams.
    """

    num_samples: int
    num_steps: int

    default_guide = "network"

    def check(self, batch: Batch, inference: Inference) -> None:
        if not isinstance(inference, Recognition) or inference.num_refinements:
            raise ValueError(
                "WakeSleep trains a recognition network, so it needs ebm.AmortizedGuide(model), "
                "with no refinements: under SVI, as objective.guide(guide)."
            )
        if not batch.hidden and batch.log_z is not None:
            raise ValueError(
                "WakeSleep learns to infer hidden layers, but the data observe every site. Use "
                "ebm.ExactLikelihood()."
            )
        if unseen := [name for name in batch.visible if name not in inference.sees(batch)]:
            raise ValueError(
                f"WakeSleep shows the guide the model's own draws of {quoted(unseen)}, so the "
                "model must observe an argument there unchanged. Reshape or encode the data "
                "beforehand."
            )
        if not batch.visible.keys().isdisjoint(batch.core.names):
            raise ValueError(
                "WakeSleep draws the visible layers from the top down, but here they have "
                "couplings, factors or a scale. Use PersistentCD or ExactLikelihood."
            )
        if batch.log_z is not None and (rest := batch.model.remainder) is not None:
            earlier = takewhile(lambda x: x.name not in rest.children, batch.model.layers)
            roots = [x.name for x in earlier if x.prior is not None or not x.is_bare]
            if unfit := [name for name in rest.sites if name not in roots]:
                raise ValueError(
                    f"WakeSleep can't draw {quoted(unfit)} from the top down, since whatever a "
                    "network takes must be a plain top layer. Use ebm.ExactLikelihood()."
                )

    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: None) -> Step:
        assert isinstance(guide.inference, Recognition)
        ops, network = backend(key), guide.inference
        wake_key, top_key, sleep_key = ops.split(key, 3)
        sampler = network.sampler(batch, detached(guide.weights))
        count = self.num_samples * math.prod(batch.rows)
        check_chains(batch.posterior, count, "Lower num_samples, or batch_size.", "draws")
        values, factors = detached(sampler(wake_key, (self.num_samples, *batch.rows)))
        # With several draws, this weighs them as Bornschein and Bengio (2015) do.
        weights = log_weight(batch.posterior, values, factors)
        wake = ops.logsumexp(weights, 0) - math.log(self.num_samples)

        codes = {name: x[0] for name, x in values.items()}
        log_z, top = self.negative_phase(top_key, batch, Phase(wake, codes), None)
        dream = detached(batch.model).drawn_down(sleep_key, top, batch.rows)
        seen = replace(batch, visible={name: dream[name] for name in batch.visible})
        guesses = network.walk(seen, guide.weights, lambda name, factor: dream[name])
        sleep = total(log_probs(guesses, dream))
        return Step(log_z - wake - (sleep - detached(sleep)), None, codes)

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: Any
    ) -> tuple[Array, Values]:
        """Return the term for log Z and, in place of a state, the ends of the top's chains."""
        if not batch.core.layers:
            return batch.core.offset, {}
        top = ContrastiveDivergence(BlockGibbs(), self.num_steps).chains_from(
            key, batch, phase.means
        )
        return fantasy_log_mass(batch, top), top
