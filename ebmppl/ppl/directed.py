"""Which statements of a model can be held as directed structure, and not as a remainder."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from ebmppl.ppl.recording import Recording, Site


def sparse_priors(recording: Recording, candidates: list[Site]) -> tuple[str, ...]:
    """Those with a sparse prior that are codes of a linear site, or could have exact zeros."""
    parents = {site.parent for site in recording.sites.values()}
    coupled = {x.source for pairing in recording.pairings.values() for x in pairing.operands}

    def qualifies(site: Site) -> bool:
        prior, codec = site.about.prior, site.about.codec
        if prior is None or codec is None or not (site.is_free and _is_plain(site)):
            return False
        is_wanted = site.name in parents or (prior.is_sharp and codec.is_identity)
        return is_wanted and site.name not in coupled

    return tuple(site.name for site in candidates if qualifies(site))


def share_their_rows(recording: Recording, names: Collection[str]) -> bool:
    sites = [recording.sites[name] for name in names]
    return len({(site.about.batch_shape, site.about.plates) for site in sites}) == 1


def takes_it_directly(recording: Recording, name: str, is_prior: bool) -> bool:
    """Whether a linear site has one matrix, and one vector of its parent's own values a row."""
    site = recording.sites[name]
    assert site.about.drive is not None
    assert site.parent is not None
    (codes, weight, pattern), parent = site.about.drive, recording.sites[site.parent].about
    flat = (*parent.batch_shape, math.prod(parent.event_shape))
    return (
        (is_prior or parent.codec is None or parent.codec.is_identity)
        and tuple(codes.shape) == flat
        and (weight.ndim == 2 or pattern is not None)
        and len(site.about.event_shape) == 1
        and np.broadcast_shapes(tuple(site.value.shape), site.shape) == site.shape
    )


def is_directed(recording: Recording, layers: Collection[str], dependents: set[str]) -> bool:
    sites = [recording.sites[name] for name in layers]
    coupled = {x.source for pairing in recording.pairings.values() for x in pairing.operands}
    are_normalized = all(site.about.is_normalized and _is_plain(site) for site in sites)
    return are_normalized and dependents <= set(layers) and coupled.isdisjoint(layers)


def _is_plain(site: Site) -> bool:
    return site.about.strength is None and site.partial is None
