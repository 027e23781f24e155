"""What every objective is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.target import Values
from ebmppl.density.terms import Layer
from ebmppl.posteriors.base import MAX_TRAINING_BITS, Guided, Inference, Phase, Summed


class Step(NamedTuple):
    loss: Array
    """For each row, a figure to lower. Its value may mean nothing, but its gradient does."""
    state: Any
    codes: Values
    """The guide's, with no gradient."""


class Objective(ABC):
    """A rule that learns a model's parameters."""

    is_in_nats: ClassVar[bool] = True
    """Whether a sound loss is of the size of a log-likelihood."""
    sums_gaps: ClassVar[bool] = True
    """Whether it can work on rows with gaps as they are."""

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

    @abstractmethod
    def step(self, key: Key, batch: Batch, guide: Guided, state: Any) -> Step: ...


class TwoPhase(Objective):
    """Estimates the gradient of the negative log-likelihood.

    A guide supplies the positive phase, and the objective the negative one.
    """

    def step(self, key: Key, batch: Batch, guide: Guided, state: Any) -> Step:
        positive_key, negative_key = backend(key).split(key)
        phase = guide.inference.phase(positive_key, batch, guide.weights)
        negative, state = self.negative_phase(negative_key, batch, phase, state)
        return Step(negative - phase.log_mass, state, phase.means)

    @abstractmethod
    def negative_phase(self, key: Key, batch: Batch, phase: Phase, state: Any) -> tuple[Array, Any]:
        """A figure whose gradient estimates that of log Z; the new state."""


class ChainFree(Objective):
    """A loss of the free energy alone, in which log Z cancels."""

    sums_gaps = False

    def check(self, batch: Batch, inference: Inference) -> None:
        check_undirected(self, batch)
        name, plan = type(self).__name__, exact.plan(batch.posterior)
        if plan.num_states > 2**MAX_TRAINING_BITS:
            raise ValueError(
                f"{name} needs the exact free energy, but each row's would be a sum over {plan}. "
                "Use ebm.PersistentCD with a guide, such as ebm.MeanFieldGuide(model)."
            )
        if not isinstance(inference, Summed):
            raise ValueError(
                f"{name} sums the hidden layers out, so it has no use for a guide. Leave the guide "
                "out, or use ebm.PersistentCD."
            )
        for site in batch.visible:
            if (reason := self.obstacle(batch.model[site])) is not None:
                kind = type(batch.model[site].family).__name__
                found = "real-valued" if kind == "Normal" else kind
                raise ValueError(f"Site {site!r} is {found}, but {name} {reason}")

    @abstractmethod
    def obstacle(self, visible: Layer) -> str | None:
        """Why it doesn't apply to this layer and what does, if it doesn't."""

    @abstractmethod
    def loss(self, key: Key, batch: Batch) -> Array:
        """For each row."""

    def step(self, key: Key, batch: Batch, guide: Guided, state: None) -> Step:
        return Step(self.loss(key, batch), None, {})


def check_undirected(objective: Objective, batch: Batch) -> None:
    if batch.log_z is not None:
        raise ValueError(
            f"{type(objective).__name__} is a way around an unknown log Z, but this model is "
            "directed, so its log Z is constant. Use ebm.ExactLikelihood(), with any guide."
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
