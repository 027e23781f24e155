"""What every objective is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density import exact
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.target import Batch, Values
from ebmppl.posteriors.base import Guided, Inference, Phase, Summed


class Step(NamedTuple):
    loss: Array
    """For each row, a figure whose gradient stands for that of its negative log-likelihood."""
    state: Any
    codes: Values
    """The guide's, with no gradient."""


class Objective(ABC):
    """A rule that estimates the gradient of the negative log-likelihood.

    A guide supplies the positive phase, and the objective the negative one.
    """

    @property
    def unguided(self) -> Inference:
        """The positive phase when there is no guide."""
        return Summed()

    @abstractmethod
    def check(self, batch: Batch, inference: Inference) -> None:
        """Raise, with the reason and an alternative, if the rule doesn't apply to this model."""

    def init(self, key: Key, batch: Batch) -> Any:
        """The state to carry from step to step, or None."""
        return None

    def step(self, key: Key, batch: Batch, guide: Guided, state: Any) -> Step:
        positive_key, negative_key = backend(key).split(key)
        phase = guide.inference.phase(positive_key, batch, guide.weights)
        negative, state = self.negative_phase(negative_key, batch, phase, state)
        return Step(negative - phase.log_mass, state, phase.means)

    @abstractmethod
    def negative_phase(self, key: Key, batch: Batch, phase: Phase, state: Any) -> tuple[Array, Any]:
        """A figure whose gradient estimates that of log Z; the new state."""


def check_undirected(objective: Objective, batch: Batch) -> None:
    if batch.log_z is not None:
        raise ValueError(
            f"{type(objective).__name__} runs chains to find the gradient of log Z, but this model "
            "is directed, so its log Z is constant. Use ebm.ExactLikelihood(), with any guide."
        )


def fantasy_log_mass(batch: Batch, values: Values) -> Array:
    """The log mass of chains, with as many hidden units as can be summed out afresh.

    So no statistic pairs a new v with a stale h.
    """
    core = batch.core
    hidden = {layer.name: layer.size for layer in core.layers if layer.name not in batch.visible}
    summed = heaviest_independent_set(core, hidden)
    return exact.log_mass(
        core.given(detached({n: values[n] for n in core.names if n not in summed}))
    )
