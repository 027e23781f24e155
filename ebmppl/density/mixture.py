"""A mixture of references, which can cover separate modes as no single one can."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ebmppl.arrays import Array, array_tree, tree_map
from ebmppl.density.target import Target, Values, total


@array_tree
@dataclass(frozen=True, eq=False)
class Mixture:
    """The density Σₖ aₖ qₖ(x), where each qₖ is normalized and has independent units.

    The path  Σₖ aₖ qₖ(x)^(1 − β) p(x)^β  leads from it at β = 0 to a target p at β = 1. Given k,
    that is a geometric path, so conjugate layers stay conjugate. And a run that stays in one mode
    all the way still gets the right weight.
    """

    components: Target
    """The components, as the copies of one target. Only its natural parameters differ by copy."""
    log_shares: Array
    """log aₖ, shaped (..., components), so that each chain may have its own."""

    def log_densities(self, values: Values) -> Array:
        """log qₖ(x) for every component, shaped (..., components)."""
        terms = [self.components.offset]
        for layer in self.components.layers:
            x = values[layer.name]
            terms.append(layer.family.pairwise_tilt(layer.natural, x))
            terms.append(replace(layer, is_bare=True).score(x)[..., None])
        return total(terms)

    def chosen(self, index: Array) -> Target:
        """A target with one copy for each entry of `index`, which is that component."""
        ops = self.components.ops

        def take(x: Array) -> Array:
            return ops.take(x, index, axis=0)

        layers = (x.with_natural(tree_map(take, x.natural)) for x in self.components.layers)
        return Target(tuple(layers), (), take(self.components.offset))
