"""Show how ebmppl reads a model."""

from __future__ import annotations

import textwrap
from typing import Any

from ebmppl.ppl.host import Host, Model
from ebmppl.ppl.layout import find_layout
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.recording import Recording, Site
from ebmppl.ppl.roles import Roles

_HEADER = ("site", "family", "shape", "neighbours", "update", "why")
_WHY_WIDTH = 50


class _Table(str):
    """A string that shows as itself at a prompt."""

    __repr__ = str.__str__


def explain(host: Host, model: Model, /, *args: Any, **kwargs: Any) -> str:
    """A table of each site, its family, its neighbours, and how it will be updated and why.

    Args:
        model: a model function.
        *args, **kwargs: its arguments. Sites that they observe are shown as clamped.
    """
    reader = Reader(host, model, has_data=False)
    recording = reader.record((args, kwargs))
    roles = reader.roles(recording)
    if roles.layers and not roles.obstacles:
        find_layout(recording, roles)
    rows = [_HEADER]
    for site in recording.sites.values():
        if not site.about.is_factor:
            update, why = _update(site, recording, roles)
            first, *more = textwrap.wrap(why, _WHY_WIDTH)
            neighbours = ", ".join(_neighbours(site.name, recording)) or "-"
            rows.append((site.name, site.about.label, str(site.shape), neighbours, update, first))
            rows += [("", "", "", "", "", line) for line in more]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return _Table("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _neighbours(name: str, recording: Recording) -> list[str]:
    ends = [(p.left.source, p.right.source) for p in recording.pairings.values()]
    others = [b for pair in ends for a, b in (pair, pair[::-1]) if a == name and b is not None]
    return list(dict.fromkeys(others))


def _update(site: Site, recording: Recording, roles: Roles) -> tuple[str, str]:
    if not site.is_free:
        return "clamped", "its value is given"
    if site.name in roles.obstacles:
        return "refused", roles.obstacles[site.name]
    ends = [(p.left.source, p.right.source) for p in recording.pairings.values()]
    if site.name in roles.non_conjugate:
        is_continuous = site.about.family is not None and site.about.family.states is None
        update, why = (
            "HMC" if is_continuous else "informed Metropolis",
            roles.non_conjugate[site.name],
        )
    elif (site.name, site.name) in ends:
        update, why = "exact Gibbs, by colour", "conjugate, and coupled to itself"
    elif any(site.name in pair for pair in ends):
        update, why = "exact Gibbs", "conjugate: used only by couple"
    else:
        update, why = "exact Gibbs", "nothing depends on it"
    return update if site.partial is None else f"{update}, partly clamped", why
