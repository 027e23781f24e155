"""Maximum a posteriori codes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ebmppl.arrays import Array, Key, Shape, compiled, detached
from ebmppl.density import gaussian
from ebmppl.density.batch import Batch
from ebmppl.density.priors import Exponential, Laplace
from ebmppl.density.target import Target, Values
from ebmppl.posteriors import active_set, proximal, splitting
from ebmppl.posteriors.base import Codes, Phase, PointInference, Weights, why_no_guide_applies
from ebmppl.posteriors.iteration import Budget, by_row


@dataclass(frozen=True)
class Mode(PointInference):
    """MAP inference, which finds the mode of each row's posterior."""

    budget: Budget
    finds_modes = takes_missing = True

    def why_unsupported(self, posterior: Target) -> str | None:
        if unfit := [x for x in posterior.layers if not x.family.is_gaussian]:
            return f"{unfit[0].name!r} is {unfit[0].family.name}, so no gradient leads to its mode."
        return why_no_guide_applies(posterior)

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        posterior = batch.posterior
        codes = solve(detached(posterior), batch.rows, self.budget.in_training()).means
        return Phase(posterior.log_density(codes), codes)

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return solve(batch.posterior, batch.rows, self.budget)

    def native_codes(self, batch: Batch) -> Codes | None:
        model = batch.model
        may_apply = model.remainder is None and any(x.prior is not None for x in model.layers)
        return self.codes(batch, {}) if may_apply and active_set.applies(batch.posterior) else None


@dataclass(frozen=True)
class LocalMode(Mode):
    """Local coordinate coding (Yu, Zhang and Gong 2009), in which far atoms cost more to use."""

    locality: float
    takes_missing = finds_modes = False
    """Its penalty keeps the atoms among the rows, so they need no fixed length."""

    def why_unsupported(self, posterior: Target) -> str | None:
        priors, links = [x.prior for x in posterior.layers], posterior.links
        is_one = len(priors) == len(links) == 1 and links[0].is_normal and links[0].pattern is None
        if (
            is_one
            and isinstance(priors[0], Laplace | Exponential)
            and getattr(priors[0], "group_size", 1) == 1
        ):
            return super().why_unsupported(posterior)
        return "locality needs one layer of Laplace or Exponential codes, under a plain matrix."

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        posterior = batch.posterior
        local = self._local(detached(posterior))
        codes = solve(local, batch.rows, self.budget.in_training()).means
        ((name, h),), loc = codes.items(), getattr(posterior.layers[0].prior, "loc", 0.0)
        penalty = (abs(h - loc) * self._costs(posterior)).sum(-1)
        return Phase(posterior.log_density({name: h}) - penalty, codes)

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return solve(self._local(batch.posterior), batch.rows, self.budget)

    def _costs(self, posterior: Target) -> Array:
        """locality · |row − atom|² for each row and atom, in units of the noise."""
        (link,) = posterior.links
        x = link.value - link.bias
        squares = (link.precision * x * x).sum(-1)[..., None] + link.curvature(link.precision)
        return self.locality * abs(squares - 2 * link.pulled_back(link.precision * x))

    def _local(self, posterior: Target) -> Target:
        """The posterior under a prior whose scale, for each row, holds those costs too."""
        (layer,) = posterior.layers
        prior: Any = layer.prior
        scale = 1 / (1 / prior.scale + self._costs(posterior))
        return posterior.with_layers([replace(layer, prior=replace(prior, scale=scale))])


def solve(target: Target, rows: Shape, budget: Budget, start: Values | None = None) -> Codes:
    """The mode of each copy, by the fastest method that applies."""
    if start is not None or not active_set.applies(target):
        return _solve_by_arrays(target, rows, budget, start)
    means, is_solved = active_set.solve(target, rows, budget)
    found = Codes(means, target.ops.asarray(~is_solved))
    if is_solved.all():
        return found
    return by_row(found.is_unconverged, _compiled_solve(target, rows, budget, means), found)


def _solve_by_arrays(target: Target, rows: Shape, budget: Budget, start: Values | None) -> Codes:
    xp = target.ops.xp
    if target.non_conjugate or any(link.pattern for link in target.links):
        method = splitting if splitting.applies(target) else proximal
        return Codes(*method.solve(target, rows, budget, start))
    joint = gaussian.joint(target, target.layers)
    return Codes(joint.split(xp.broadcast_to(joint.mean, (*rows, target.size))))


_compiled_solve = compiled("rows", "budget")(_solve_by_arrays)
