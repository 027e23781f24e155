"""Mean field: raise the lower bound one layer at a time, each row to its own fixed point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, Shape, detached, tree_map
from ebmppl.density import gaussian
from ebmppl.density.batch import Batch
from ebmppl.density.families import plus
from ebmppl.density.families.base import Natural
from ebmppl.density.graph import sweep_order
from ebmppl.density.priors import ScaleMixture
from ebmppl.density.references import made_proper
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.posteriors import bound
from ebmppl.posteriors.base import Codes, Phase, VariationalInference, Weights, why_no_guide_applies
from ebmppl.posteriors.factors import (
    Factor,
    Factors,
    Gaussian,
    JointGaussian,
    draw,
    factor_for,
    means_of,
)
from ebmppl.posteriors.iteration import Budget, by_row, iterate

_FIRST_STEP = 0.5


@dataclass(frozen=True)
class MeanField(VariationalInference):
    """Mean-field inference, which iterates each row's factors to a fixed point of the bound."""

    budget: Budget
    takes_missing = True

    def why_unsupported(self, posterior: Target) -> str | None:
        return why_no_guide_applies(posterior, takes_clamps=True) or bound.why_unsupported(
            posterior
        )

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        """The positive phase: the lower bound at the factors that maximize it.

        At a fixed point the bound is flat in the factors, so no gradient need pass through them.
        """
        posterior = batch.posterior
        factors, _ = solve(detached(posterior), batch.rows, self.budget.in_training())
        log_mass = bound.lower_bound(posterior, factors)
        return Phase(log_mass, means_of(factors), lambda key: draw(key, factors, batch.rows))

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        factors, is_unconverged = solve(batch.posterior, batch.rows, self.budget)
        return Codes(means_of(factors), is_unconverged)

    def factors(self, batch: Batch, weights: Weights) -> Factors:
        return solve(batch.posterior, batch.rows, self.budget)[0]

    def score(self, key: Key, batch: Batch, weights: Weights) -> Array:
        return self.phase(key, batch, weights).log_mass


class _Covariance(NamedTuple):
    """The posterior covariance of Normal or sparse codes under Normal children.

    It doesn't depend on the data.
    """

    root: Array
    scale: Array
    ascent: Array
    """The inverse of the greatest curvature in the mean, so that a step never overshoots."""


class _Damping(NamedTuple):
    """The state of each row's damped updates: its step size, bound, and last direction."""

    step: Array
    bound: Array
    heading: Values


class _State(NamedTuple):
    factors: Factors
    damping: _Damping | None


def solve(
    target: Target, rows: Shape, budget: Budget, start: Factors | None = None
) -> tuple[Factors, Array]:
    """The factors at a fixed point, and whether each row ran out of steps before reaching it.

    A layer whose units don't interact gets its exact update. One whose units do is updated in
    parallel, as by Goodfellow, Courville and Bengio (2012). Its natural parameters move only part
    of the way, and less far whenever the bound would fall or the means swing back.
    """
    xp = target.ops.xp
    # Under a sparse prior, the fixed covariance could be worse than that of a given start.
    layers = [x for x in target.layers if _is_joint(target, x) and not (start and x.prior)]
    covariances = {layer.name: _covariance(target, layer) for layer in layers}
    factors = {x.name: _first_factor(x) for x in target.layers} | (start or {})
    factors |= {n: Gaussian(factors[n].mean, c.scale) for n, c in covariances.items()}
    factors = tree_map(lambda x: xp.broadcast_to(x, (*rows, x.shape[-1])), factors)
    damped = [n for n in target.names if n not in covariances and _interacts(target, n)]
    damping = None
    if damped:
        first = xp.broadcast_to(bound.lower_bound(target, factors), rows)
        heading = {name: xp.zeros_like(factors[name].mean) for name in damped}
        damping = _Damping(xp.full_like(first, _FIRST_STEP), first, heading)

    def advance(target: Target, state: _State, count: Any) -> tuple[_State, Array]:
        new, distance = _sweep(target, covariances, state)
        return new, distance > budget.tolerance

    narrowed = None if covariances else Target.rows
    state, is_unconverged = iterate(
        advance, target, _State(factors, damping), rows, budget, 1, narrowed
    )
    joint = {
        n: JointGaussian(state.factors[n].mean, c.scale, c.root) for n, c in covariances.items()
    }
    return state.factors | joint, is_unconverged


def _sweep(
    target: Target, covariances: dict[str, _Covariance], state: _State
) -> tuple[_State, Array]:
    """Update every layer once. Also return how far undamped updates would have moved each row."""
    xp, factors, damping = target.ops.xp, dict(state.factors), state.damping
    distances, heading = [], {}
    for name in sweep_order(target):
        layer, old = target[name], factors[name]
        if name in covariances:
            new = factors[name] = _ascended(target, layer, factors, covariances[name])
        else:
            natural = _best_natural(target, layer, factors)
            new = factors[name] = factor_for(layer, natural)
        if damping is not None and name in damping.heading:
            heading[name] = new.mean - old.mean
            factors[name] = factor_for(layer, _between(old.natural, natural, damping.step))
        distances.append(new.distance(old))
    factors = tree_map(lambda x, old: xp.broadcast_to(x, old.shape), factors, state.factors)
    distance = xp.max(xp.stack(distances), axis=0)
    if damping is None:
        return _State(factors, None), distance
    reached = bound.lower_bound(target, factors)
    rounding = 4 * xp.finfo(reached.dtype).eps * (abs(reached) + target.size)
    swings = total((heading[n] * damping.heading[n]).sum(-1) for n in heading) < 0
    step = xp.where(swings, 0.7 * damping.step, xp.clip(1.2 * damping.step, max=1.0))
    taken = _State(factors, _Damping(step, reached, heading))
    refused = _State(state.factors, damping._replace(step=0.5 * damping.step))
    return by_row(reached >= damping.bound - rounding, taken, refused), distance


def _between(old: Natural, new: Natural, step: Array) -> Natural:
    return tree_map(lambda a, b: a + step[..., None] * (b - a), old, new)


def _best_natural(target: Target, layer: Layer, factors: Factors) -> Natural:
    """The natural parameters of each unit's best factor, if no other unit changed."""
    own, natural = factors[layer.name], _under_the_rest(target, layer, factors)
    for link in target.links_from(layer.name):
        gradient, precision = bound.link_derivatives(link, factors)
        curvature = link.curvature(precision)
        linear = link.pulled_back(gradient) + curvature * own.mean
        natural = plus(natural, layer.family.quadratic(linear, curvature))
    return natural


def _under_the_rest(target: Target, layer: Layer, factors: Factors) -> Natural:
    """A layer's natural parameters under every term but those of its children."""
    own, name = factors[layer.name], layer.name
    natural = target.conditional(name, means_of(factors)).natural
    if (coupling := target.self_coupling(name)) is not None:
        natural = plus(natural, {"linear": coupling.field_from(name, own.mean)})
    if isinstance(layer.prior, ScaleMixture):
        precision = layer.prior.precision_at(bound.mean_squares(layer.prior, own))
        natural = plus(natural, layer.family.quadratic(precision * layer.prior.loc, precision))
    return natural


def _ascended(target: Target, layer: Layer, factors: Factors, covariance: _Covariance) -> Factor:
    """Move a jointly Normal layer's mean by one preconditioned gradient step on the bound."""
    mean, (linear, precision) = factors[layer.name].mean, _under_the_rest(target, layer, factors)
    links = target.links_from(layer.name)
    pulls = [link.pulled_back(bound.link_derivatives(link, factors)[0]) for link in links]
    gradient = total([linear - precision * mean, *pulls])
    return Gaussian(mean + gaussian.times(gradient, covariance.ascent), covariance.scale)


def _interacts(target: Target, name: str) -> bool:
    return bool(target.links_from(name)) or target.self_coupling(name) is not None


def _is_joint(target: Target, layer: Layer) -> bool:
    """Whether a layer gets a full covariance: it is Normal and free, with dense Normal children."""
    links = target.links_from(layer.name)
    is_plain = layer.family.is_gaussian and target.self_coupling(layer.name) is None
    are_dense = bool(links) and all(x.is_normal and x.pattern is None for x in links)
    return is_plain and are_dense and layer.mask is None


def _covariance(target: Target, layer: Layer) -> _Covariance:
    gram = total(link.gram() for link in target.links_from(layer.name))
    identity, own = target.ops.asarray(np.eye(layer.size), gram), layer.natural.precision
    if (link := target.link_to(layer.name)) is not None:
        own = own + link.precision

    def root_with(precision: Array) -> Array:
        return gaussian.root_of(gram + (own + precision)[..., None] * identity)

    prior = layer.prior if isinstance(layer.prior, ScaleMixture) else None
    root = steepest = root_with(0.0 if prior is None else prior.base_precision)
    variance = (root * root).sum(-2)
    if prior is not None:
        steepest = root_with(prior.precision_at(variance))
    return _Covariance(root, variance**0.5, steepest.mT @ steepest)


def _first_factor(layer: Layer) -> Factor:
    if isinstance(layer.prior, ScaleMixture):
        return Gaussian(layer.prior.loc, layer.prior.base_precision**-0.5)
    return factor_for(layer, made_proper(layer, 1.0).natural)
