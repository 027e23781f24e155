"""Encoders that learn to predict the mode of a layer of sparse codes in one pass."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.batch import Batch
from ebmppl.density.links import Link
from ebmppl.density.target import Target, Values
from ebmppl.density.terms import Layer
from ebmppl.posteriors import encoders, modes
from ebmppl.posteriors.base import Codes, Phase, PointInference, Weights
from ebmppl.posteriors.iteration import Budget, by_row
from ebmppl.posteriors.networks import MLP, Network
from ebmppl.posteriors.stages import Stage


class Rescaled(NamedTuple):
    """An encoder in other units, with what multiplies its weights and what is added to them."""

    encoder: ModeEncoder
    gains: dict[str, Array | float]
    shifts: dict[str, float]


@dataclass(frozen=True)
class ModeEncoder(PointInference):
    """An encoder that learns to predict the posterior mode of one layer of codes."""

    budget: Budget
    """The budget for finding the codes that the encoder learns from."""
    num_refinements: int

    finds_modes = has_smooth_codes = True

    @abstractmethod
    def predicted(self, batch: Batch, layer: Layer, link: Link, weights: Weights) -> Array:
        """The encoder's prediction of the codes, from the link's observed child."""

    @abstractmethod
    def in_units(self, columns: Array, code: float) -> Rescaled:
        """The encoder for data and codes that are these multiples of standardized ones."""

    def why_unsupported(self, posterior: Target) -> str | None:
        if len(posterior.layers) == len(posterior.links) == 1:
            return modes.Mode(self.budget).why_unsupported(posterior)
        return (
            "it needs one hidden layer, whose value goes unchanged to one observed "
            "ebm.LinearNormal."
        )

    def smooth_codes(self, batch: Batch, weights: Weights) -> Values:
        """The encoder's own codes, before any refinement."""
        (layer,), (link,) = batch.posterior.layers, batch.posterior.links
        guess = self.predicted(batch, layer, link, weights)
        return {layer.name: guess if layer.prior is None else layer.prior.inside(guess)}

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        posterior, start = batch.posterior, self.smooth_codes(batch, weights)
        if not self.num_refinements:
            return Codes(start)
        end = modes.solve(posterior, batch.rows, Budget(0.0, self.num_refinements), start).means
        return Codes(by_row(posterior.log_density(end) > posterior.log_density(start), end, start))

    def _phase(self, batch: Batch, weights: Weights, alpha: float, pulls: bool) -> Phase:
        """The positive phase: log p(x, h) − α/2 · |h − f(x)|² at the best h, for the encoder f.

        The second term takes part in the choice of h only if `pulls`.
        """
        posterior = batch.posterior
        (layer,), (link,), fixed = posterior.layers, posterior.links, detached(posterior)
        guess = self.predicted(batch, detached(layer), self._seen(link), weights)
        start = detached(guess)
        if pulls:
            pull = layer.family.quadratic(alpha * start, alpha + 0 * layer.natural.precision)
            fixed = fixed.with_layers([fixed.layers[0].plus(detached(pull))])
        budget, first = self.budget.in_training(), {layer.name: start}
        codes = modes.solve(fixed, batch.rows, budget, first).means
        error = ((codes[layer.name] - guess) ** 2).sum(-1)
        return Phase(posterior.log_density(codes) - 0.5 * alpha * error, codes)

    def _seen(self, link: Link) -> Link:
        """The link as the encoder may use it."""
        return detached(link)


@dataclass(frozen=True)
class PSD(ModeEncoder):
    """Predictive sparse decomposition (Kavukcuoglu, Ranzato and LeCun 2008)."""

    alpha: float
    encoder: str
    is_tied: bool
    code_unit: float = 1.0
    """The unit in which `alpha` weighs the error in the codes."""

    def in_units(self, columns: Array, code: float) -> Rescaled:
        gains = {"weight": 1 / columns, "gain": code}
        return Rescaled(replace(self, code_unit=code), gains, {"log_slope": -math.log(code)})

    def init(self, key: Key, batch: Batch) -> Weights:
        """The encoder's initial weights.

        They are small enough that tanh starts out nearly linear, and few codes are shrunk to 0.
        """
        (link,), xp = batch.posterior.links, batch.model.ops.xp
        squares = (link.weight * link.weight).reshape((len(link.weight), -1)).sum(-1)
        scales, ones = 0.25 / xp.where(squares > 0, squares, 1.0), xp.ones_like(squares)
        weights = {"bias": 0 * ones, "gain": ones}
        if self.encoder == "shrink":
            weights["log_threshold"] = -2 * ones
        if self.is_tied:
            return weights | {"log_slope": xp.log(scales)}
        return weights | {"weight": _each_atom(link.weight, scales)}

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        return self._phase(batch, weights, self.alpha / self.code_unit**2, pulls=True)

    def predicted(self, batch: Batch, layer: Layer, link: Link, weights: Weights) -> Array:
        return self.stage(link, weights)(link.value)

    def stage(self, link: Link, weights: Weights) -> Stage:
        exp = backend(link.weight).xp.exp
        weight = (
            _each_atom(link.weight, exp(weights["log_slope"]))
            if self.is_tied
            else weights["weight"]
        )
        stage = Stage.up(link, weight, weights["bias"], self.encoder).centered(link.bias)
        if self.encoder == "shrink":
            stage = replace(stage, threshold=link.for_units(exp(weights["log_threshold"])))
        return replace(stage, gain=link.for_units(weights["gain"]))

    def _seen(self, link: Link) -> Link:
        return replace(detached(link), weight=link.weight)


@dataclass(frozen=True)
class NetworkPSD(ModeEncoder):
    """Predictive sparse decomposition whose encoder is any network."""

    alpha: float
    network: Network
    code_unit: float = 1.0

    is_network = True

    @property
    def draws_its_weights(self) -> bool:
        return isinstance(self.network, MLP)

    def in_units(self, columns: Array, code: float) -> Rescaled:
        """The network takes and gives raw values, so only α follows the units."""
        return Rescaled(replace(self, code_unit=code), {}, {})

    def init(self, key: Key, batch: Batch) -> Weights:
        return encoders.first_weights(self.network, key, batch)

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        return self._phase(batch, weights, self.alpha / self.code_unit**2, pulls=True)

    def predicted(self, batch: Batch, layer: Layer, link: Link, weights: Weights) -> Array:
        return encoders.codes(self.network, weights, batch)[layer.name]


@dataclass(frozen=True)
class LISTA(ModeEncoder):
    """Learned iterative shrinkage and thresholding (Gregor and LeCun 2010)."""

    num_layers: int

    def in_units(self, columns: Array, code: float) -> Rescaled:
        return Rescaled(self, {"weight": code / columns}, {"log_step": 2 * math.log(code)})

    def why_unsupported(self, posterior: Target) -> str | None:
        if (found := super().why_unsupported(posterior)) is not None:
            return found
        (layer,), (link,) = posterior.layers, posterior.links
        is_sharp = layer.is_bare and layer.prior is not None and layer.prior.is_sharp
        is_plain = link.is_normal and link.precision.ndim == 1 and link.pattern is None
        if is_sharp and is_plain and posterior.remainder is None:
            return None
        return (
            "it unrolls shrinkage, which needs a Laplace, GroupLaplace or Exponential prior and no "
            "other term, a plain matrix, and a Normal child whose scale all rows share. Use "
            "ebm.PSDGuide(model)."
        )

    def init(self, key: Key, batch: Batch) -> Weights:
        """The initial weights: ISTA's, with a step of 1 / the Gram matrix's largest eigenvalue."""
        (link,), ops = batch.posterior.links, batch.model.ops
        gram = link.gram()
        step = 1 / ops.xp.linalg.eigvalsh(gram)[-1]
        log_steps = ops.xp.log(step) + ops.asarray(np.zeros((self.num_layers, len(gram))), gram)
        weights = {"weight": step * link.weight * link.precision, "log_step": log_steps}
        if self.num_layers == 1:
            return weights
        return weights | {"lateral": ops.asarray(np.eye(len(gram)), gram) - step * gram}

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        return self._phase(batch, weights, 1.0, pulls=False)

    def predicted(self, batch: Batch, layer: Layer, link: Link, weights: Weights) -> Array:
        assert layer.prior is not None
        steps = backend(link.value).xp.exp(weights["log_step"])
        predictor = (link.value - link.bias) @ weights["weight"].mT
        codes = layer.prior.shrunk(predictor, steps[0])
        for i in range(1, self.num_layers):
            codes = layer.prior.shrunk(predictor + codes @ weights["lateral"], steps[i])
        return codes


def _each_atom(weight: Array, factors: Array) -> Array:
    return weight * factors.reshape((-1, *(1,) * (weight.ndim - 1)))
