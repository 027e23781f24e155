"""What the contrastive objectives can add to the plain gradient."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ebmppl.arrays import Array, backend, detached, tree_map
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.shift import Shift
from ebmppl.density.target import Target, Values, total
from ebmppl.errors import check_fraction, check_positive
from ebmppl.objectives.base import fantasy_log_mass
from ebmppl.posteriors.base import Inference, Phase, Summed
from ebmppl.posteriors.sparsity import sparsity_penalty


@dataclass(frozen=True)
class Adjustments:
    """The optional terms of a contrastive objective: enhanced gradient, sparsity, weight decay."""

    enhanced_gradient: bool = False
    sparsity_target: float | None = None
    sparsity_weight: float = 1.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if self.sparsity_target is not None:
            check_fraction("sparsity_target", self.sparsity_target)
        for name in ("sparsity_weight", "weight_decay"):
            if getattr(self, name) != 0:
                check_positive(name, getattr(self, name))

    def check(self, batch: Batch, inference: Inference) -> None:
        posterior = batch.posterior
        if self.weight_decay and not batch.model.couplings:
            raise ValueError(
                "weight_decay acts on couplings between layers, but this model has none. Give the "
                "optimizer a weight decay, or put a factor on the params outside the plate."
            )
        if self.sparsity_target is None:
            return
        if not _switched(batch):
            raise ValueError(
                "sparsity_target is for hidden units that are on or off, but this model has none "
                "with an exact conditional. Leave it out."
            )
        is_tangled = posterior.couplings or posterior.links or posterior.remainder
        if is_tangled and isinstance(inference, Summed):
            raise ValueError(
                "sparsity_target needs the hidden units' means, and here they depend on each "
                "other. Give a guide, such as ebm.MeanFieldGuide(model)."
            )

    def loss(self, batch: Batch, phase: Phase, chains: Values) -> Array | float:
        """The term that the adjustments add to each row's loss."""
        terms: list[Array] = [0.0]
        if self.enhanced_gradient:
            terms.append(_enhancement(batch, phase, chains))
        if self.sparsity_target is not None:
            for name in _switched(batch):
                rates = _rates(batch.posterior, name, phase.means)
                terms.append(self.sparsity_weight * sparsity_penalty(rates, self.sparsity_target))
        for c in batch.model.couplings if self.weight_decay else ():
            copies = 2 if c.is_self and c.pattern is None else 1  # of each pair's weight
            terms.append(0.5 * self.weight_decay / copies * (c.weight * c.weight).sum())
        return total(terms)


def _switched(batch: Batch) -> list[str]:
    """The hidden layers whose units are on or off, and have an exact conditional."""
    posterior, names = batch.posterior, [x.name for x in batch.hidden if x.family.has_switch]
    return [n for n in names if n not in posterior.non_conjugate and not posterior.links_from(n)]


def _rates(posterior: Target, name: str, means: Values) -> Array:
    """The probability that each unit is on, given the row and the other hidden units' means."""
    layer = posterior.conditional(name, means)
    if (coupling := posterior.self_coupling(name)) is not None:
        layer = layer.shifted(coupling.field_from(name, means[name]))
    return layer.family.on_probability(layer.natural)


def _enhancement(batch: Batch, phase: Phase, chains: Values) -> Array:
    """A term of value 0, whose gradient turns the plain one into the enhanced one.

    That is the gradient for units centered halfway between their means under the data and under
    the model, mapped back to the plain biases (Cho, Raiko and Ilin 2011).
    """
    fixed, zero = detached(batch), Shift.zero(batch.model)
    model = fixed.model
    positive = zero.moments(
        model, lambda t: exact.log_mass(replace(fixed, model=t).posterior.given(phase.means)).mean()
    )
    negative = zero.moments(
        model, lambda t: fantasy_log_mass(replace(fixed, model=t), chains).mean()
    )
    plain = positive.pushed(negative, -1)
    middle = tree_map(lambda a, b: (a + b) / 2, positive.units, negative.units)
    centered = model.ops.grad(lambda shift: shift.centered(model, middle).dot(plain), zero)
    extra = centered.centered(model, middle).pushed(plain, -1)
    linears = {layer.name: layer.natural.linear for layer in batch.model.layers}
    term = -extra.dot(Shift(linears, tuple(c.weight for c in batch.model.couplings)))
    return term - backend(term).stop_gradient(term)
