"""Persistent contrastive divergence with fast weights (Tieleman and Hinton 2009)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ebmppl.arrays import Array, Key, detached
from ebmppl.density import exact, shift
from ebmppl.density.batch import Batch
from ebmppl.density.shift import Shift
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import KernelState, advance
from ebmppl.objectives.base import fantasy_log_mass
from ebmppl.objectives.persistent_cd import PersistentCD
from ebmppl.posteriors.base import Inference, Phase


class FastChains(NamedTuple):
    """The state of `FastPersistentCD`: its chains, and the fast weights that they run under."""

    chains: KernelState
    fast: Shift

    @property
    def values(self) -> Values:
        return self.chains.values


@dataclass(frozen=True)
class FastPersistentCD(PersistentCD):
    """Persistent CD whose chains run under extra weights, which learn quickly and fade quickly."""

    step_size: float | None
    decay: float

    def check(self, batch: Batch, inference: Inference) -> None:
        super().check(batch, inference)
        if batch.model.links:
            raise ValueError(
                "FastPersistentCD has fast weights for couplings only, but this model has directed "
                "layers too. Use PersistentCD."
            )
        if (reason := shift.why_unsupported(batch.model)) is not None:
            raise ValueError(f"FastPersistentCD {reason} Use PersistentCD.")

    def init(self, key: Key, batch: Batch) -> FastChains:
        return FastChains(super().init(key, batch), Shift.zero(batch.model))

    def negative_phase(
        self, key: Key, batch: Batch, phase: Phase, state: FastChains
    ) -> tuple[Array, FastChains]:
        fixed = detached(batch)
        hurried = state.fast.applied_to(fixed.model)
        _, chains = advance(key, hurried, self.kernel, state.chains, self.num_steps, tune=True)

        def contrast(model: Target) -> Array:
            shifted = replace(fixed, model=model)
            negative = fantasy_log_mass(shifted, chains.values).mean()
            return exact.log_mass(shifted.posterior.given(phase.means)).mean() - negative

        # Every weight adds to a unit's field, so a larger model needs smaller steps.
        step_size = self.step_size or min(0.05, 2.5 / batch.model.size)
        fast = state.fast.pushed(state.fast.moments(fixed.model, contrast), step_size, self.decay)
        return self._from_chains(batch, phase, chains.values), FastChains(chains, fast)
