"""Rank each row above a corrupted copy of itself (Collobert and Weston 2008)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ebmppl.arrays import Array, Key, backend
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.terms import Layer
from ebmppl.objectives.base import ChainFree


@dataclass(frozen=True)
class MarginRanking(ChainFree):
    """The hinge loss on the gap between the free energies of a row and of its corrupted copy."""

    margin: float
    corruption_level: float

    fits_a_density = False

    def why_unsupported(self, visible: Layer) -> str | None:
        return None

    def loss(self, key: Key, batch: Batch) -> Array:
        if math.prod(batch.rows) < 2:
            raise ValueError("MarginRanking takes values from other rows, so a batch needs two.")
        names = sorted(batch.visible)
        keys = backend(key).split(key, len(names))
        rivals = {
            n: self._corrupted(k, batch, batch.model[n]) for n, k in zip(names, keys, strict=True)
        }
        gap = exact.log_mass(batch.posterior) - exact.log_mass(batch.model.given(rivals).core())
        return batch.model.ops.xp.where(gap < self.margin, self.margin - gap, 0.0)

    def _corrupted(self, key: Key, batch: Batch, layer: Layer) -> Array:
        """A layer's rows, in which some groups of units have their values from other rows."""
        ops, x = backend(key), batch.visible[layer.name].reshape((-1, layer.size))
        (donor_key, group_key), shape = ops.split(key), (len(x), layer.num_groups)
        own = ops.asarray(np.arange(len(x))[:, None])
        shifts = 1 + ops.asarray(ops.uniform(donor_key, shape, x) * (len(x) - 1), own) % (
            len(x) - 1
        )
        groups = layer.family.grouped(x)
        donors = ops.xp.broadcast_to(((own + shifts) % len(x))[..., None], groups.shape)
        ranks, count = ops.uniform(group_key, shape, x), round(self.corruption_level * shape[1])
        is_changed = ranks <= ops.xp.sort(ranks, axis=-1)[:, max(count, 1) - 1, None]
        others = ops.xp.take_along_axis(groups, donors, axis=0)
        changed = ops.xp.where(is_changed[..., None], others, groups)
        return layer.pinned(changed.reshape(batch.visible[layer.name].shape))
