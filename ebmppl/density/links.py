"""The directed term of a log density: a layer that is drawn given a linear function of another."""

from __future__ import annotations

from dataclasses import dataclass, field

from ebmppl.arrays import Array, array_tree, backend, tree_map
from ebmppl.density.families import HALF_LOG_TWO_PI, Bernoulli, Natural, Normal


def driven(codes: Array, weight: Array, bias: Array) -> Array:
    """codes @ weight + bias, where the weight may have batch axes of its own."""
    return (codes @ weight if weight.ndim == 2 else (codes[..., None] * weight).sum(-2)) + bias


@array_tree
@dataclass(frozen=True, eq=False)
class Link:
    """The term strength · log p(child | drive), where drive = parent @ weight + bias.

    The child is Normal(drive, scale), or Bernoulli with those logits if there is no scale. A row
    of `weight` is an atom. Once the child is fixed it is no layer, and `value` holds it.
    """

    parent: str = field(metadata={"static": True})
    child: str = field(metadata={"static": True})
    weight: Array
    bias: Array
    scale: Array | None
    value: Array | None = None
    strength: Array | None = None

    @property
    def is_normal(self) -> bool:
        return self.scale is not None

    @property
    def precision(self) -> Array:
        """For each unit of the child, the greatest curvature of the term in its drive."""
        unit = 0.25 + 0 * self.bias if self.scale is None else self.scale**-2
        return self.scaled(unit)

    def scaled(self, per_unit: Array) -> Array:
        return per_unit if self.strength is None else self.strength[..., None] * per_unit

    def drive(self, parent: Array) -> Array:
        return backend(parent).affine(parent, self.weight, self.bias)

    def pulled_back(self, per_unit: Array) -> Array:
        """From the child's units to the parent's, through the transposed weight."""
        return per_unit @ self.weight.mT

    def curvature(self, precision: Array) -> Array:
        """The diagonal of weight · diag(precision) · weight'."""
        return precision @ (self.weight * self.weight).mT

    def drive_variance(self, variance: Array) -> Array:
        """That of each unit's drive, when the parent's units vary independently."""
        return variance @ (self.weight * self.weight)

    def gram(self) -> Array:
        return (self.weight * self.precision[..., None, :]) @ self.weight.mT

    def log_prob(self, drive: Array, x: Array) -> Array:
        """The term, for the child's value `x`."""
        ops = backend(drive)
        if self.scale is None:
            units = x * drive - ops.softplus(drive)
        else:
            units = -0.5 * ((x - drive) / self.scale) ** 2 - (
                ops.xp.log(self.scale) + HALF_LOG_TWO_PI
            )
        return units.sum(-1) if self.strength is None else self.strength * units.sum(-1)

    def natural(self, drive: Array) -> Natural:
        """The term as the child's natural parameters, up to `log_prob` at 0."""
        family = Normal() if self.is_normal else Bernoulli()
        return tree_map(self.scaled, family.natural(drive, self.scale))
