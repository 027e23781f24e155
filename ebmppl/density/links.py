"""The directed term of a log density: a layer that is drawn given a linear function of another."""

from __future__ import annotations

from dataclasses import dataclass, field

from ebmppl.arrays import Array, array_tree, backend, tree_map
from ebmppl.density.families import Increment, Linear
from ebmppl.density.families.normal import HALF_LOG_TWO_PI, Normal
from ebmppl.density.operators import Operator, Stencil


def linear_predictor(codes: Array, weight: Array, bias: Array, pattern: Operator | None) -> Array:
    """Return codes @ weight + bias, where the weight may have structure, or its own batch axes."""
    if pattern is not None:
        return pattern.times(weight, codes) + bias
    return (codes @ weight if weight.ndim == 2 else (codes[..., None] * weight).sum(-2)) + bias


@array_tree
@dataclass(frozen=True, eq=False)
class Link:
    """The term strength · log p(child | η), with the linear predictor η = parent @ weight + bias.

    The child is Normal(η, scale), or Bernoulli with the logits η if there is no scale. A row of
    `weight` is an atom. Once the child is fixed it is no layer, and `value` holds it.
    """

    parent: str = field(metadata={"static": True})
    child: str = field(metadata={"static": True})
    weight: Array
    bias: Array
    scale: Array | None
    value: Array | None = None
    strength: Array | None = None
    pattern: Stencil | None = field(default=None, metadata={"static": True})
    """The structure of the weight if it is a convolution, whose atoms are its filters."""
    known: Array | None = None
    """A mask of the known entries of `value`, if it has missing ones, which are summed out."""

    @property
    def matrix(self) -> Array:
        return self.weight if self.pattern is None else self.pattern.dense(self.weight)

    @property
    def is_normal(self) -> bool:
        return self.scale is not None

    @property
    def precision(self) -> Array:
        """The term's greatest curvature in the linear predictor of each unit of the child."""
        unit = 0.25 + 0 * self.bias if self.scale is None else self.scale**-2
        return self.scaled(unit)

    def scaled(self, per_unit: Array) -> Array:
        """Multiply each child unit's value by the strength, or by 0 if the unit is missing."""
        per_unit = per_unit if self.known is None else self.known * per_unit
        return per_unit if self.strength is None else self.strength[..., None] * per_unit

    def predictor(self, parent: Array) -> Array:
        """The linear predictor of each unit of the child."""
        if self.pattern is None:
            return backend(parent).affine(parent, self.weight, self.bias)
        return self._times(self.weight, parent) + self.bias

    def pulled_back(self, per_unit: Array) -> Array:
        """Map values from the child's units to the parent's, through the transposed weight."""
        return self._times(self.weight, per_unit, transposed=True)

    def curvature(self, precision: Array) -> Array:
        """The diagonal of weight · diag(precision) · weight'."""
        return self._times(self.weight * self.weight, precision, transposed=True)

    def predictor_variance(self, variance: Array) -> Array:
        """The variance of each linear predictor, when the parent's units vary independently."""
        return self._times(self.weight * self.weight, variance)

    def gram(self) -> Array:
        """The matrix weight · diag(precision) · weight'."""
        matrix = self.matrix
        return (matrix * self.precision[..., None, :]) @ matrix.mT

    def for_units(self, per_atom: Array) -> Array:
        """Repeat each filter's value wherever that filter is placed."""
        return per_atom if self.pattern is None else self.pattern.for_units(per_atom)

    def _times(self, weight: Array, x: Array, transposed: bool = False) -> Array:
        if self.pattern is None:
            return x @ (weight.mT if transposed else weight)
        return self.pattern.times(weight, x, transposed)

    def log_prob(self, predictor: Array, x: Array) -> Array:
        """The link's term for the child's value `x`, given its linear predictor."""
        ops = backend(predictor)
        if self.scale is None:
            units = x * predictor - ops.softplus(predictor)
        else:
            units = -0.5 * ((x - predictor) / self.scale) ** 2 - (
                ops.xp.log(self.scale) + HALF_LOG_TWO_PI
            )
        whole = (units if self.known is None else self.known * units).sum(-1)
        return whole if self.strength is None else self.strength * whole

    def increment(self, predictor: Array) -> Increment:
        """The term as an addition to the child's natural parameters, up to `log_prob` at 0."""
        natural = Normal().natural(predictor, self.scale) if self.is_normal else Linear(predictor)
        return tree_map(self.scaled, natural._asdict())
