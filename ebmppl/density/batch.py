"""Rows of data, and the model that is to explain them."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, array_tree
from ebmppl.density.references import made_proper
from ebmppl.density.target import Target, Values
from ebmppl.density.terms import Layer


@array_tree
@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of data, with the unclamped `model` that is to explain them.

    With covariates, the model's arrays have a row axis, as the data do.
    """

    model: Target
    visible: Values
    has_covariates: bool = field(metadata={"static": True})
    log_z: Array | None = None
    """The log partition function of a directed model, or else None.

    It is known at once, since every layer of such a model is normalized given its parents.
    """
    known: Values = field(default_factory=dict)
    """A mask of the known entries of each visible layer that has missing ones, which stand at 0."""
    inputs: Any = None
    """The model's arguments and params, if a caller's own guide or penalty is to see them."""

    @property
    def core(self) -> Target:
        """The part of the model that log Z depends on."""
        return self.model.core() if self.log_z is None else Target((), (), self.log_z)

    @functools.cached_property
    def posterior(self) -> Target:
        """The target over the unobserved units that bear on each row, given that row.

        Its mass is exp(−free energy).
        """
        return self.unobserved(self.leaves).core()

    @property
    def hidden(self) -> tuple[Layer, ...]:
        """The posterior's layers that aren't visible, as the model has them."""
        return tuple(self.model[name] for name in self.posterior.names if name not in self.visible)

    @property
    def rows(self) -> Shape:
        return np.broadcast_shapes(*(tuple(x.shape[:-1]) for x in self.visible.values()))

    @property
    def whole(self) -> Batch:
        """A batch of the same form, as it would be with no missing values."""
        return replace(self, known={}) if self.known else self

    def without_missing(self) -> Batch:
        """The batch with each missing unit removed from its row's model.

        Such a unit is clamped at 0, where it has no conditional and puts no field on the others.
        """
        model = self.model
        if not self.known:
            return self
        are_discrete = all(model[name].family.is_discrete for name in self.known)
        if model.remainder is not None or model.links or not are_discrete:
            raise ValueError(
                'missing="omit" removes discrete units from their couplings, but this model has '
                'other terms, or real values are missing. Use missing="marginalize".'
            )
        layers = (model[n].clamped(self.visible[n], ~known) for n, known in self.known.items())
        return replace(self, model=model.with_layers(layers), has_covariates=True, known={})

    @property
    def leaves(self) -> list[str]:
        """The linear children that have missing values on which nothing depends."""
        links = [self.model.link_to(name) for name in self.known]
        needed = self.model.core().names if links else ()
        children = [x.child for x in links if x is not None and x.child not in needed]
        return [name for name in children if not self.model.links_from(name)]

    def unobserved(self, summed: Collection[str] = ()) -> Target:
        """The model given the rows.

        Layers with missing values stay, partly clamped, except for the leaves in `summed`.
        """
        if not self.known:
            return self.model.given(self.visible)
        kept = [name for name in self.known if name not in summed]
        model = self.model.with_layers(self._clamped(name) for name in kept)
        links = (
            replace(x, known=self.known[x.child]) if x.child in summed else x for x in model.links
        )
        fixed = {name: x for name, x in self.visible.items() if name not in kept}
        return replace(model, links=tuple(links)).given(fixed)

    def filled(self, key: Key) -> Values:
        """The rows with any valid values in their missing entries, for chains to start from."""
        values = dict(self.visible)
        for name in self.known:
            key, layer_key = self.model.ops.split(key)
            values[name] = made_proper(self._clamped(name), 1.0).sample(layer_key, self.rows)
        return values

    def core_rows(self, key: Key) -> Values:
        """The `filled` rows of the visible layers in the core, with one axis of rows."""
        filled, names = self.filled(key), self.core.names
        return {n: x.reshape((-1, x.shape[-1])) for n, x in filled.items() if n in names}

    def _clamped(self, name: str) -> Layer:
        return self.model[name].clamped(self.visible[name], self.known[name])
