"""A penalty that draws each unit's mean activity towards a target (Nair and Hinton 2009)."""

from __future__ import annotations

from ebmppl.arrays import Array, backend

_MIN_MEAN = 1e-6


def sparsity_penalty(rates: Array, target: float) -> Array:
    """The sum over units of KL(target ‖ the unit's mean over the rows), up to a constant."""
    xp = backend(rates).xp
    means = xp.clip(rates.reshape((-1, rates.shape[-1])).mean(0), _MIN_MEAN, 1 - _MIN_MEAN)
    return -(target * xp.log(means) + (1 - target) * xp.log1p(-means)).sum()
