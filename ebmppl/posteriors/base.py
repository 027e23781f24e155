"""The interface of an inference method: the part of a guide that doesn't depend on a host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ebmppl.arrays import Array, Key, Shape, array_tree, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target, Values
from ebmppl.errors import quoted
from ebmppl.posteriors.factors import Factors, draw, has_factor

Weights = dict[str, Array]
"""A guide's own learned arrays."""

Sampler = Callable[[Key, Shape], tuple[Values, Factors]]
"""A function that gives draws and their factors. Layers left out are to be summed over."""

MAX_TRAINING_BITS = 14
"""The most bits of hidden state to enumerate in training.

Hidden layers are summed for every row at every step, so their limit is tighter than log Z's.
"""


class Phase(NamedTuple):
    """The positive phase of learning."""

    log_mass: Array
    """The value to raise for each row, which stands for the log of the posterior's total mass."""
    means: Values
    """The codes, with no gradient; empty if the hidden layers were summed out."""
    draw: Callable[[Key], Values] | None = None
    """A function that draws the hidden layers, or None unless the guide gives distributions."""

    def drawn(self, key: Key) -> Values:
        """A value for each hidden layer that has codes, inside its support."""
        return self.means if self.draw is None else detached(self.draw(key))


class Codes(NamedTuple):
    """The hidden layers' inferred values for a batch of rows."""

    means: Values
    is_unconverged: Array | None = None
    """Whether each row failed to converge, or None if nothing was iterated."""


class Inference(ABC):
    """A method of inferring the hidden layers. Instances hold settings only, and are hashable."""

    metric: ClassVar[str]
    """The name of the metric that `score` less log Z gives."""
    finds_modes: ClassVar[bool] = False
    """Whether the model learns at the posterior's mode, where a free scale would run away."""
    takes_missing: ClassVar[bool] = False
    """Whether it sees the data only through the posterior, so never reads a missing value as 0."""
    uses_noise: ClassVar[bool] = True
    """Whether the size of a Normal site's scale matters to its codes."""

    @property
    def is_network(self) -> bool:
        """Whether its codes are a network's outputs, from the raw values of the visible layers."""
        return False

    @property
    def has_smooth_codes(self) -> bool:
        """Whether it has `smooth_codes`, as no iteration does."""
        return False

    @property
    def is_tied_network(self) -> bool:
        """Whether that network's weights are the model's own."""
        return False

    @property
    def draws_its_weights(self) -> bool:
        """Whether `init` gives fresh weights, as opposed to a caller's, which may be trained."""
        return True

    @abstractmethod
    def why_unsupported(self, posterior: Target) -> str | None:
        """Say why this method doesn't apply to the posterior and what does, or return None."""

    def init(self, key: Key, batch: Batch) -> Weights:
        return {}

    @abstractmethod
    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        """The positive phase of a training step."""

    @abstractmethod
    def codes(self, batch: Batch, weights: Weights) -> Codes: ...

    def smooth_codes(self, batch: Batch, weights: Weights) -> Values:
        """The codes, with their gradient in the model's params and in the weights."""
        return self.codes(batch, weights).means

    def native_codes(self, batch: Batch) -> Codes | None:
        """The codes, if a native loop finds them. Ask before entering compiled code."""
        return None

    @abstractmethod
    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        """A measure of how well the codes explain each row, in nats and without log Z."""


class PointInference(Inference):
    """An inference method that gives one value for each hidden layer."""

    metric = "log_joint"

    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        return batch.posterior.log_density(self.codes(batch, weights).means)


class VariationalInference(Inference):
    """An inference method that gives a distribution, and with it a lower bound."""

    metric = "elbo"

    @abstractmethod
    def factors(self, batch: Batch, weights: Weights) -> Factors:
        """The approximate posterior: one independent factor for each hidden layer."""

    def is_analytic(self, posterior: Target) -> bool:
        """Whether its bound is `lower_bound` at its factors."""
        return True

    def sampler(self, batch: Batch, weights: Weights) -> Sampler:
        factors = self.factors(batch, weights)
        return lambda key, shape: (draw(key, factors, shape), factors)


@dataclass(frozen=True)
class Summed(Inference):
    """Exact inference, which sums the hidden layers out and needs no guide."""

    max_bits: int = MAX_TRAINING_BITS
    metric, takes_missing = "log_likelihood", True
    has_smooth_codes = True

    def why_unsupported(self, posterior: Target) -> str | None:
        if (plan := exact.plan(posterior)).num_states <= 2**self.max_bits:
            return None
        return (
            "The hidden units are coupled to each other or to missing values, or compete to "
            f"explain the data, so each row would need a sum over {plan}; the limit is "
            f"2^{self.max_bits} states."
        )

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        return Phase(self.score(key, batch, weights), {})

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return Codes(exact.means(batch.posterior, batch.rows))

    def smooth_codes(self, batch: Batch, weights: Weights) -> Values:
        return exact.means(batch.posterior, batch.rows, keeps_gradient=True)

    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        return exact.log_mass(batch.posterior)


@array_tree
@dataclass(frozen=True, eq=False)
class WeightedInference:
    """An inference method, together with its learned weights."""

    inference: Inference = field(metadata={"static": True})
    weights: Weights


def why_no_guide_applies(posterior: Target, takes_clamps: bool = False) -> str | None:
    """Say why no guide can handle this posterior, or return None."""
    if not posterior.layers:
        return "the data observe every site, so there is nothing to infer."
    clamped = [x for x in posterior.layers if x.mask is not None]
    if names := [x.name for x in clamped if not takes_clamps or x.prior is not None]:
        return f"{quoted(names)} is partly clamped."
    if unfit := [x for x in posterior.layers if not has_factor(x.family)]:
        return f"{unfit[0].name!r} is {unfit[0].family.name}, for which no guide has a form."
    if names := [c.left for c in posterior.couplings if not c.is_bilinear]:
        return f"{quoted(names)} is coupled to another hidden layer through a square or a spike."
    return None
