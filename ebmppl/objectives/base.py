"""The interface of an objective, and the bases of the two-phase and the chain-free ones."""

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
    """The result of one step of an objective."""

    loss: Array
    """The loss of each row. Its value may mean nothing, but its gradient is the one to descend."""
    state: Any
    codes: Values
    """The guide's codes, with no gradient."""


class Objective(ABC):
    """A training objective: a loss for a model's parameters, and any state that it carries."""

    is_in_nats: ClassVar[bool] = True
    """Whether a sound loss is of the size of a log-likelihood."""
    sums_missing: ClassVar[bool] = True
    """Whether it can sum missing values out, and so take incomplete rows as they are."""
    can_omit_missing: ClassVar[bool] = False
    """Whether it can train on rows from which the missing units have been removed."""

    fits_a_density: ClassVar[bool] = True
    """Whether the model is meant to end up as the data's distribution, and so is judged as one."""

    is_persistent: ClassVar[bool] = False
    """Whether it carries chains from step to step."""
    has_meaningful_loss: ClassVar[bool] = False
    """Whether the value of its loss says how good the fit is. A contrastive loss doesn't."""

    # What `fit` chooses for it when the caller doesn't.

    default_guide: ClassVar[Literal["if needed", "network", "none"]] = "if needed"
    """The default guide: one only if the hidden layers can't be summed, a network, or none."""
    momentum: ClassVar[float] = 0.9
    """The default for Adam's β₁."""

    @property
    def centers_itself(self) -> bool:
        """Whether its gradient is centered already, and needs plain gradient steps to stay so."""
        return False

    def rate_factor(self, batch: Batch) -> float:
        """The factor by which the usual learning rate should shrink on these data."""
        return 1.0

    def sweep_cost(self, batch: Batch) -> int:
        """The rough cost of one Gibbs sweep of the model, counted in this objective's updates."""
        return 1

    @property
    def mixing_advice(self) -> str | None:
        """Advice for when the persistent chains stop mixing, or None if there are none."""
        return None

    @property
    def shortcut_advice(self) -> str | None:
        """Advice for a poor density, if the chains weren't meant to sample all of the model."""
        return None

    @property
    def needs_jumps(self) -> bool:
        """Whether the training loop is to make its chains jump between modes."""
        return False

    def for_each_of(self, num_processes: int) -> Self:
        """The part of the objective that each of several processes runs."""
        return self

    # The objective itself.

    @property
    def unguided(self) -> Inference:
        """The inference that supplies the positive phase when there is no guide."""
        return Summed()

    @abstractmethod
    def check(self, batch: Batch, inference: Inference) -> None:
        """Raise, with the reason and an alternative, if the objective doesn't suit this model."""

    def init(self, key: Key, batch: Batch) -> Any:
        """The initial state to carry from step to step, or None."""
        return None

    @abstractmethod
    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: Any) -> Step:
        """Compute the loss on a batch, and advance the state."""


class TwoPhase(Objective):
    """An objective that estimates the gradient of the negative log-likelihood in two phases.

    A guide supplies the positive phase, and the objective the negative one.
    """

    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: Any) -> Step:
        positive_key, negative_key = backend(key).split(key)
        phase = guide.inference.phase(positive_key, batch, guide.weights)
        negative, state = self.negative_phase(negative_key, batch, phase, state)
        return Step(negative - phase.log_mass, state, phase.means)

    @abstractmethod
    def negative_phase(self, key: Key, batch: Batch, phase: Phase, state: Any) -> tuple[Array, Any]:
        """Return a term whose gradient estimates that of log Z, and the new state."""


class ChainFree(Objective):
    """An objective that runs no chains: its loss needs only free energies, so log Z cancels."""

    sums_missing = False
    has_meaningful_loss = True
    default_guide = "none"

    def sweep_cost(self, batch: Batch) -> int:
        """The cost of a sweep in updates: one, or one for each leapfrog step if it needs HMC."""
        return BlockGibbs().num_leapfrog_steps if batch.core.needs_hmc else 1

    def check(self, batch: Batch, inference: Inference) -> None:
        check_undirected(self, batch)
        name, plan = type(self).__name__, exact.plan(batch.posterior)
        if plan.num_states > 2**MAX_TRAINING_BITS:
            raise ValueError(
                f"{name} needs the exact free energy, but each row's would be a sum over {plan}. "
                "Use ebm.PersistentCD with a guide, or leave both for ebm.fit to choose."
            )
        if not isinstance(inference, Summed):
            raise ValueError(
                f"{name} sums the hidden layers out, so it has no use for a guide. Leave the guide "
                "out, or use ebm.PersistentCD."
            )
        for site in batch.visible:
            batch.model[site].family.check_can_vary()
            if (reason := self.why_unsupported(batch.model[site])) is not None:
                family = batch.model[site].family
                found = "real-valued" if family.is_gaussian else family.name
                raise ValueError(f"Site {site!r} is {found}, but {name} {reason} {_instead(batch)}")

    @abstractmethod
    def why_unsupported(self, visible: Layer) -> str | None:
        """Say why the objective doesn't apply to this layer, or return None."""

    @abstractmethod
    def loss(self, key: Key, batch: Batch) -> Array:
        """The loss of each row."""

    def step(self, key: Key, batch: Batch, guide: WeightedInference, state: None) -> Step:
        return Step(self.loss(key, batch), None, {})


def _instead(batch: Batch) -> str:
    """Advice on an objective that applies to all of the visible layers together."""
    families = [batch.model[name].family for name in batch.visible]
    if all(family.is_discrete for family in families):
        return "Use ebm.PseudoLikelihood()."
    if all(family.is_gaussian for family in families):
        return "Use ebm.ScoreMatching() or ebm.NoiseContrastive()."
    return f"Use ebm.{'ContrastiveDivergence' if batch.has_covariates else 'PersistentCD'}."


def check_undirected(objective: Objective, batch: Batch) -> None:
    """Refuse a directed model, whose log Z is already known."""
    if batch.log_z is not None:
        raise ValueError(
            f"{type(objective).__name__} is a way around an unknown log Z, but this model is "
            "directed, so its log Z is constant. Use ebm.ExactLikelihood(), with any guide."
        )


def fantasy_log_mass(batch: Batch, values: Values) -> Array:
    """The log mass of chains, with as many hidden units as can be summed out afresh.

    Summing them out means that no statistic pairs a new v with a stale h.
    """
    core = batch.core
    hidden = {layer.name: layer.size for layer in core.layers if layer.name not in batch.visible}
    summed = heaviest_independent_set(core, hidden)
    return exact.log_mass(
        core.given(detached({n: values[n] for n in core.names if n not in summed}))
    )
