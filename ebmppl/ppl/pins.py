"""Discrete units that an infinite bias holds in one state."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ebmppl.arrays import Array, backend
from ebmppl.density.families import NEVER, OneHot
from ebmppl.density.terms import Layer
from ebmppl.ppl import site_terms
from ebmppl.ppl.recording import Recording, Site


def pinned_sites(recording: Recording) -> set[str]:
    return {
        name for name, site in recording.sites.items() if np.isinf(_bias(recording, site)).any()
    }


def check_pins(recording: Recording, first_row: int) -> None:
    """Refuse values that have no probability."""
    ops = recording.host.ops
    for site in recording.sites.values():
        bias, values = _bias(recording, site), site.partial if site.is_free else site.value
        if np.isinf(bias).any() and values is not None and ops.is_concrete(values):
            values = ops.to_numpy(values)
            is_wrong = np.where(bias > 0, values < 1, values == 1) & np.isinf(bias)
            if is_wrong.any():
                index = np.argwhere(np.atleast_1d(is_wrong))[0]
                index[0] += first_row
                raise ValueError(
                    f"Site {site.name!r} has a unit that an infinite bias pins, but its value at "
                    f"index {tuple(index.tolist())} is in the other state, which is impossible. "
                    "Drop that row, or make the bias finite."
                )


def made_finite(site: Site, like: Array) -> Site:
    """A pinned binary unit gets a bias of 0, whose normalizer `pinned` takes back."""
    assert site.about.declared is not None
    declared = site.about.declared
    ops = backend(like)
    bias = ops.asarray(declared.bias, like)
    if isinstance(declared.family, OneHot):
        bias = ops.xp.where(bias == -math.inf, NEVER, bias)
    else:
        bias = ops.xp.where(ops.xp.isinf(bias), 0.0, bias)
    return replace(site, about=replace(site.about, declared=declared._replace(bias=bias)))


def pinned(layer: Layer, site: Site, like: Array) -> tuple[Layer, Array]:
    """The layer of `made_finite(site)` with its pins, and what they add to its constant."""
    assert site.about.declared is not None
    if isinstance(layer.family, OneHot):
        return layer, like
    assert layer.family.states is not None
    ops, (off, on) = backend(like), layer.family.states.ravel().tolist()
    bias = site_terms.flat(site.about.declared.bias, layer.shape, like)
    mask = ops.xp.isinf(bias)
    gain = math.log(2) * ops.asarray(mask, like).sum(-1)
    strength = site_terms.strength(site, like)
    if strength is not None:
        mask, gain = mask & (strength[..., None] > 0), strength * gain
    return layer.clamped(off + (on - off) * ops.asarray(bias > 0, like), mask), gain


def _bias(recording: Recording, site: Site) -> np.ndarray:
    """That of a plain discrete site, where it can be read."""
    ops, declared = recording.host.ops, site.about.declared
    if declared is None or declared.family.states is None or site.about.drive is not None:
        return np.zeros(())
    if not ops.is_concrete(declared.bias):
        return np.zeros(())
    return ops.to_numpy(declared.bias) if ops.is_array(declared.bias) else np.asarray(declared.bias)
