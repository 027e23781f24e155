"""Statements that several of the ready-made models make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ebmppl.arrays import Array, Key
from ebmppl.ppl.host.protocol import Host, default_float
from ebmppl.ppl.language.distributions import unit_rows

VISIBLE_KINDS = ["bernoulli", "normal"]


def weight(host: Host, name: str, *shape: int, scale: float = 0.01) -> Array:
    """A param that starts as Normal noise."""
    return host.param(name, lambda key: scale * host.ops.normal(key, shape, default_float(host)))


def bias(host: Host, name: str, size: int) -> Array:
    return host.param(name, host.ops.xp.zeros(size))


def positive(host: Host, name: str, start: Any) -> Array:
    return host.param(
        name, host.ops.asarray(start, default_float(host)), host.dist.constraints.positive
    )


def dictionary(host: Host, *shape: int) -> Array:
    """The param "D", whose rows have length 1 and start at random."""

    def random_atoms(key: Key) -> Array:
        return unit_rows(host.ops.normal(key, shape, default_float(host)))

    return host.param("D", random_atoms, host.our_dist.unit_norm)


def layer(host: Host, name: str, distribution: Any, obs: Array | None = None) -> Array:
    """A sample statement that takes every axis of the distribution's batch into its event."""
    return host.sample(name, distribution.to_event(len(distribution.batch_shape)), obs)


def bernoulli(host: Host, name: str, logits: Array, obs: Array | None = None) -> Array:
    return layer(host, name, host.dist.Bernoulli(logits=logits), obs)


def units(host: Host, name: str, kind: str, b: Array, obs: Array | None = None) -> Array:
    """A Bernoulli layer, or a Normal one of scale 1."""
    if kind == "bernoulli":
        return bernoulli(host, name, b, obs)
    return host.sample(name, host.dist.Normal(b, 1.0).to_event(1), obs)


def downwards(host: Host, x: Array, sizes: Sequence[int], v: Array | None) -> None:
    """Declare the binary layers below `x`, the last of `sizes`, each given the one above."""
    for level in reversed(range(len(sizes) - 1)):
        D = weight(host, f"D{level + 1}", sizes[level + 1], sizes[level])
        below = host.our_dist.LinearBernoulli(x, D, bias(host, bias_name(level), sizes[level]))
        x = host.sample(site_name(level), below, obs=None if level else v)


def site_name(level: int) -> str:
    return f"h{level}" if level else "v"


def bias_name(level: int) -> str:
    return f"c{level}" if level else "b"
