"""Recognition networks: from the visible layers to the factors of the hidden ones."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ebmppl.arrays import Array, Key, Shape, backend, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.room import check_chains
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.errors import quoted
from ebmppl.posteriors import bound, mean_field, outputs
from ebmppl.posteriors.base import (
    Codes,
    Phase,
    Sampler,
    VariationalInference,
    Weights,
    why_no_guide_applies,
)
from ebmppl.posteriors.factors import Factor, Factors, draw, factor_of, means_of
from ebmppl.posteriors.iteration import Budget
from ebmppl.posteriors.networks import MLP, Network, visible_inputs

_DISCRETE_DRAWS = 4


@dataclass(frozen=True)
class Recognition(VariationalInference):
    """Amortized variational inference, whose factors come from a network on the visible layers."""

    num_samples: int | None
    num_refinements: int

    is_network = True

    @property
    def has_smooth_codes(self) -> bool:
        return not self.num_refinements

    def has_jumps(self, posterior: Target) -> bool:
        """Whether any draw has a discrete part, which can't be reparametrized."""
        return any(not layer.family.is_gaussian for layer in posterior.layers)

    def sees(self, batch: Batch) -> set[str]:
        """The visible layers whose values it takes from the batch, whatever they are."""
        return set(batch.visible)

    @abstractmethod
    def walk(
        self, batch: Batch, weights: Weights, value_of: Callable[[str, Factor], Array]
    ) -> Factors:
        """The network's factors, each given the values that `value_of` chose for earlier ones."""

    def why_unsupported(self, posterior: Target) -> str | None:
        for layer in posterior.layers:
            if layer.has_nonnegative_prior:
                return bound.why_unsupported(Target((layer,), (), posterior.offset))
        if (reason := why_no_guide_applies(posterior)) is not None:
            return reason
        if self.num_samples == 1 and self.has_jumps(posterior) and not self.is_analytic(posterior):
            return "the gradient for discrete units compares draws. Set num_samples to 2 or more."
        if self.num_refinements and bound.why_unsupported(posterior):
            return "mean field would refine it, and doesn't apply. Set num_refinements to 0."
        return None

    def factors(self, batch: Batch, weights: Weights) -> Factors:
        factors = self._proposed(batch, weights)
        return (
            self._refined(batch.posterior, batch.rows, factors) if self.num_refinements else factors
        )

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return Codes(means_of(self.factors(batch, weights)))

    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        return self.phase(key, batch, weights).log_mass

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        posterior, rows = batch.posterior, batch.rows
        if not self.is_analytic(posterior):
            return self._sampled_phase(key, posterior, rows, self.sampler(batch, weights))
        own = self._proposed(batch, weights)
        if self.num_refinements:
            # The model learns from the refined factors, and the network from its own bound.
            factors = self._refined(detached(posterior), rows, detached(own))
            lesson = bound.lower_bound(detached(posterior), own)
            log_mass = bound.lower_bound(posterior, factors) + (lesson - detached(lesson))
        else:
            factors, log_mass = own, bound.lower_bound(posterior, own)
        return self.phase_at(log_mass, factors, rows)

    def phase_at(self, log_mass: Array, factors: Factors, rows: Shape) -> Phase:
        """The phase whose codes and draws are those of these factors."""
        return Phase(log_mass, detached(means_of(factors)), lambda key: draw(key, factors, rows))

    def _proposed(self, batch: Batch, weights: Weights) -> Factors:
        """The network's factors, and for a layer that it omits, the conditional at their means."""
        factors = self.walk(batch, weights, lambda name, factor: factor.mean)
        if len(factors) == len(batch.posterior.layers):
            return factors
        rest = batch.posterior.given(means_of(factors)).layers
        return factors | {layer.name: factor_of(layer.family, layer.natural) for layer in rest}

    def _refined(self, posterior: Target, rows: Shape, factors: Factors) -> Factors:
        return mean_field.solve(posterior, rows, Budget(0.0, self.num_refinements), factors)[0]

    def _sampled_phase(self, key: Key, posterior: Target, rows: Shape, sampler: Sampler) -> Phase:
        """Estimate the ELBO and its gradient from draws, both without bias.

        Continuous parts are reparametrized. Discrete ones get the score function, with the other
        draws' mean as a baseline (Kool, van Hoof and Welling 2019).
        """
        count = self.num_samples or (_DISCRETE_DRAWS if self.has_jumps(posterior) else 1)
        fix = "Lower num_samples, or batch_size."
        check_chains(posterior, count * math.prod(rows), fix, "draws")
        values, factors = sampler(key, (count, *rows))
        discrete, continuous = log_probs(factors, values)
        weights = exact.log_mass(posterior.given(values)) - continuous
        if self.has_jumps(posterior):
            weights = weights - detached(discrete)
            advantage = detached(weights - weights.mean(0)) * (count / (count - 1))
            weights = weights + advantage * (discrete - detached(discrete))
        first = {name: detached(x[0]) for name, x in values.items()}
        means = {name: detached(x.mean(0)) for name, x in values.items()}
        return Phase(weights.mean(0), means, lambda key: posterior.drawn_down(key, first, rows))


@dataclass(frozen=True)
class Factorized(Recognition):
    """A recognition network that gives every factor at once."""

    network: Network

    @property
    def draws_its_weights(self) -> bool:
        return isinstance(self.network, MLP)

    def is_analytic(self, posterior: Target) -> bool:
        return bool(self.num_refinements) or bound.is_elbo(posterior)

    def init(self, key: Key, batch: Batch) -> Weights:
        return self.network.init(key, visible_inputs(batch), outputs.total_width(batch.hidden))

    def walk(
        self, batch: Batch, weights: Weights, value_of: Callable[[str, Factor], Array]
    ) -> Factors:
        output = self.network(weights, visible_inputs(batch, self.network))
        return outputs.factors_from(output, batch.hidden, batch.rows)


@dataclass(frozen=True)
class Layerwise(Recognition):
    """A recognition network with each layer linear in those below, as in a Helmholtz machine.

    Above directed layers, it leaves out the layers that can be summed out given the others.
    """

    def is_analytic(self, posterior: Target) -> bool:
        return bool(self.num_refinements)

    def why_unsupported(self, posterior: Target) -> str | None:
        if posterior.remainder is None:
            return super().why_unsupported(posterior)
        return (
            f"a layerwise encoder follows couplings and linear children, but "
            f"{quoted(posterior.remainder.free_sites)} has other terms."
        )

    def init(self, key: Key, batch: Batch) -> Weights:
        weights, xp = Weights(), backend(key).xp
        for layer, below in _upwards(batch):
            key, layer_key = backend(key).split(key)
            inputs = [
                xp.zeros((1, batch.model[name].size), dtype=batch.model.offset.dtype)
                for name in below
            ]
            own = MLP(()).init(layer_key, inputs, outputs.total_width([layer]))
            weights |= {f"{layer.name}.weight": own["weight0"], f"{layer.name}.bias": own["bias0"]}
        return weights

    def walk(
        self, batch: Batch, weights: Weights, value_of: Callable[[str, Factor], Array]
    ) -> Factors:
        xp, values, factors = batch.model.ops.xp, dict(batch.visible), Factors()
        for layer, below in _upwards(batch):
            rows = max((values[name].shape[:-1] for name in below), key=len)
            parts = [xp.broadcast_to(values[n], (*rows, values[n].shape[-1])) for n in below]
            x = xp.concat(parts, axis=-1).reshape((-1, len(weights[f"{layer.name}.weight"])))
            output = x @ weights[f"{layer.name}.weight"] + weights[f"{layer.name}.bias"]
            factors |= outputs.factors_from(output, [layer], tuple(rows))
            values[layer.name] = value_of(layer.name, factors[layer.name])
        return factors

    def sampler(self, batch: Batch, weights: Weights) -> Sampler:
        if self.num_refinements:
            return super().sampler(batch, weights)

        def ancestral(key: Key, shape: Shape) -> tuple[Values, Factors]:
            keys, values = iter(backend(key).split(key, len(batch.hidden))), {}

            def drawn(name: str, factor: Factor) -> Array:
                values[name] = factor.sample(next(keys), (*shape, batch.model[name].size))
                return values[name]

            return values, self.walk(batch, weights, drawn)

        return ancestral


def log_probs(factors: Factors, values: Values) -> tuple[Array, Array]:
    """The log-probabilities of the discrete parts of `values`, and of the continuous parts."""
    discrete, continuous = zip(*(factors[n].log_probs(values[n]) for n in factors), strict=True)
    return total(discrete), total(continuous)


def log_weight(posterior: Target, values: Values, factors: Factors) -> Array:
    """The log importance weight of draws from the factors."""
    return exact.log_mass(posterior.given(values)) - total(log_probs(factors, values))


def _upwards(batch: Batch) -> list[tuple[Layer, list[str]]]:
    """The layers that a layerwise encoder draws, each with the neighbours that come before it."""
    model, done, found = batch.model, set(batch.visible), []
    tops = {x.name: x.size for x in batch.hidden if model.links and not model.link_to(x.name)}
    waiting = [x for x in batch.hidden if x.name not in heaviest_independent_set(model, tops)]
    while waiting:
        reached = [layer for layer in waiting if model.neighbours(layer.name) & done]
        if not reached:
            raise ValueError(f"No path leads from the data to {quoted(x.name for x in waiting)}.")
        below = model.neighbours(reached[0].name) & done
        found.append((reached[0], [name for name in model.names if name in below]))
        done.add(reached[0].name)
        waiting.remove(reached[0])
    return found
