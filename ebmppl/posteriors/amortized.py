"""A network from the visible layers to the factors of the hidden ones."""

from __future__ import annotations

from dataclasses import dataclass

from ebmppl.arrays import Array, Key, Shape, detached
from ebmppl.density import exact
from ebmppl.density.families import Normal
from ebmppl.density.priors import Exponential
from ebmppl.density.target import Batch, Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.posteriors import bound, mean_field, outputs
from ebmppl.posteriors.base import Codes, Phase, VariationalInference, Weights, clamp_obstacle
from ebmppl.posteriors.factors import Factors, Gaussian, draw, means_of
from ebmppl.posteriors.networks import Network
from ebmppl.posteriors.settling import Budget

_DISCRETE_DRAWS = 4


@dataclass(frozen=True)
class Amortized(VariationalInference):
    network: Network
    num_samples: int | None
    num_refinements: int

    def obstacle(self, posterior: Target) -> str | None:
        for layer in posterior.layers:
            if isinstance(layer.prior, Exponential):
                return bound.obstacle(Target((layer,), (), posterior.offset))
        has_jumps = any(not isinstance(layer.family, Normal) for layer in posterior.layers)
        if self.num_samples == 1 and has_jumps and not bound.is_elbo(posterior):
            return "the gradient for discrete units compares draws. Set num_samples to 2 or more."
        if self.num_refinements and (found := bound.obstacle(posterior)):
            return (
                f"mean field refines it, and {found.rsplit(' Use ', 1)[0]} Set num_refinements=0."
            )
        return clamp_obstacle(posterior)

    def init(self, key: Key, batch: Batch) -> Weights:
        return self.network.init(key, _inputs(batch), outputs.total_width(_hidden(batch)))

    def proposed(self, batch: Batch, weights: Weights) -> Factors:
        """The network's own factors, before any refinement."""
        output = self.network(weights, _inputs(batch))
        return outputs.factors_from(output, _hidden(batch), batch.rows)

    def factors(self, batch: Batch, weights: Weights) -> Factors:
        factors = self.proposed(batch, weights)
        return (
            self._refined(batch.posterior, batch.rows, factors) if self.num_refinements else factors
        )

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return Codes(means_of(self.factors(batch, weights)))

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        posterior, factors = batch.posterior, self.proposed(batch, weights)
        if not self.num_refinements:
            elbo = self._elbo(key, posterior, batch.rows, factors)
            return Phase(elbo, detached(means_of(factors)), factors)
        # The model learns from the refined factors, and the network from its own bound.
        refined = self._refined(detached(posterior), batch.rows, detached(factors))
        own = self._elbo(key, detached(posterior), batch.rows, factors)
        elbo = bound.lower_bound(posterior, refined) + (own - detached(own))
        return Phase(elbo, means_of(refined), refined)

    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        return self.phase(key, batch, weights).log_mass

    def _refined(self, posterior: Target, rows: Shape, factors: Factors) -> Factors:
        return mean_field.solve(posterior, rows, Budget(0.0, self.num_refinements), factors)[0]

    def _elbo(self, key: Key, posterior: Target, rows: Shape, factors: Factors) -> Array:
        """In closed form where there is one. Otherwise both it and its gradient are unbiased.

        Continuous parts are reparametrized. Discrete ones get the score function, with the other
        draws' mean as a baseline (Kool, van Hoof and Welling 2019).
        """
        if bound.is_elbo(posterior):
            return bound.lower_bound(posterior, factors)
        is_smooth = all(isinstance(factor, Gaussian) for factor in factors.values())
        count = self.num_samples or (1 if is_smooth else _DISCRETE_DRAWS)
        values = draw(key, factors, (count, *rows))
        discrete, continuous = log_probs(factors, values)
        log_joint = exact.log_mass(posterior.given(values))
        if is_smooth:
            return (log_joint - continuous).mean(0)
        weights = log_joint - continuous - detached(discrete)
        advantage = detached(weights - weights.mean(0)) * (count / (count - 1))
        return (weights + advantage * (discrete - detached(discrete))).mean(0)


def log_probs(factors: Factors, values: Values) -> tuple[Array, Array]:
    """Those of the discrete parts of all the layers, and of the continuous parts."""
    discrete, continuous = zip(*(factors[n].log_probs(values[n]) for n in factors), strict=True)
    return total(discrete), total(continuous)


def log_weights(key: Key, posterior: Target, factors: Factors, shape: Shape) -> tuple[Array, Array]:
    """The log density at draws of the factors, and their own, with no gradient through a draw."""
    values = detached(draw(key, factors, shape))
    return exact.log_mass(posterior.given(values)), total(log_probs(factors, values))


def _hidden(batch: Batch) -> list[Layer]:
    return [layer for layer in batch.model.layers if layer.name not in batch.visible]


def _inputs(batch: Batch) -> list[Array]:
    visible = [layer for layer in batch.model.layers if layer.name in batch.visible]
    return [batch.visible[layer.name].reshape((-1, *layer.shape)) for layer in visible]
