"""What every objective is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Self

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.target import Values
from ebmppl.density.terms import Layer
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.posteriors.base import MAX_TRAINING_BITS, Inference, Phase, Summed, WeightedInference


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
    sums_missing: ClassVar[bool] = True
    """Whether it can work on rows with gaps as they are."""

    is_persistent: ClassVar[bool] = False
    """Whether it carries chains from step to step."""
    has_meaningful_loss: ClassVar[bool] = False
    """Whether the value of its loss says how good the fit is, as a contrastive one doesn't."""

    # What `fit` chooses for it when the caller doesn't.

    default_guide: ClassVar[Literal["if needed", "network", "none"]] = "if needed"
    """The guide: one only if the hidden layers can't be summed, a recognition network, or none."""
    momentum: ClassVar[float] = 0.9
    """Adam's β₁."""

    @property
    def centers_itself(self) -> bool:
        """Whether its gradient is centered already, and needs plain gradient steps to stay so."""
        return False

    def rate_factor(self, batch: Batch) -> float:
        """The factor by which the usual learning rate should shrink on these data."""
        return 1.0

    def sweep_cost(self, batch: Batch) -> int:
        """Roughly, what one Gibbs sweep of the model costs, counted in this objective's updates."""
        return 1

    @property
    def mixing_advice(self) -> str | None:
        """What to try if its persistent chains stop mixing; None if it has none."""
        return None

    def for_each_of(self, num_processes: int) -> Self:
        """The part of the objective that each of several processes runs."""
        return self

    # The rule itself.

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
    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: Any) -> Step: ...


class TwoPhase(Objective):
    """Estimates the gradient of the negative log-likelihood.

    A guide supplies the positive phase, and the objective the negative one.
    """

    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: Any) -> Step:
        positive_key, negative_key = backend(key).split(key)
        phase = guide.inference.phase(positive_key, batch, guide.weights)
        negative, state = self.negative_phase(negative_key, batch, phase, state)
        return Step(negative - phase.log_mass, state, phase.means)

    @abstractmethod
    def negative_phase(self, key: Key, batch: Batch, phase: Phase, state: Any) -> tuple[Array, Any]:
        """A figure whose gradient estimates that of log Z; the new state."""


class ChainFree(Objective):
    """A loss of the free energy alone, in which log Z cancels."""

    sums_missing = False
    has_meaningful_loss = True
    default_guide = "none"

    def sweep_cost(self, batch: Batch) -> int:
        """HMC is dear beside the updates of an objective that runs none itself."""
        return BlockGibbs().num_leapfrog_steps if batch.core.needs_hmc else 1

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
            if (reason := self.why_unsupported(batch.model[site])) is not None:
                family = batch.model[site].family
                found = "real-valued" if family.is_gaussian else family.name
                raise ValueError(f"Site {site!r} is {found}, but {name} {reason}")

    @abstractmethod
    def why_unsupported(self, visible: Layer) -> str | None:
        """Why it doesn't apply to this layer and what does, if it doesn't."""

    @abstractmethod
    def loss(self, key: Key, batch: Batch) -> Array:
        """For each row."""

    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: None) -> Step:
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
