"""Statements that several of the ready-made models make."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ebmppl.arrays import Array, Key
from ebmppl.density.overlapping import Groups, on_a_torus
from ebmppl.density.room import check_room
from ebmppl.errors import check_count
from ebmppl.ppl.host.protocol import Host, Params, default_float
from ebmppl.ppl.language.data_scale import DATA_SCALE, data_scale
from ebmppl.ppl.language.distributions import unit_rows

VISIBLE_KINDS = ["bernoulli", "normal"]
HIDDEN_KINDS = ["bernoulli", "normal", "relu", "double_relu"]


def weight(
    host: Host, name: str, *shape: int, scale: float = 0.01, is_orthogonal: bool = False
) -> Array:
    """A param that starts as Normal noise."""

    def noise(key: Key) -> Array:
        like = default_float(host)
        num_bytes = 2 * math.prod(shape) * like.dtype.itemsize
        check_room(num_bytes, f"The param {name!r}, of shape {shape},", "Use fewer units.")
        x = host.ops.normal(key, shape, like)
        if is_orthogonal:
            left, _, right = host.ops.xp.linalg.svd(x, full_matrices=False)
            x = left @ right
        return scale * x

    return host.param(name, noise)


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


def topography(name: str, num_units: int, group_size: int) -> Groups:
    """The groups of a square map of units that wraps round, or a refusal of these sizes."""
    side, width = math.isqrt(num_units), math.isqrt(check_count("group_size", group_size))
    if (side**2, width**2) != (num_units, group_size) or width >= side:
        raise ValueError(
            f"On a topographic map, {name} and a smaller group_size must both be squares, such as "
            f"144 and 9, but they are {num_units} and {group_size}."
        )
    return Groups.of(on_a_torus(side, width))


def layer(host: Host, name: str, distribution: Any, obs: Array | None = None) -> Array:
    """A sample statement that takes every axis of the distribution's batch into its event."""
    return host.sample(name, distribution.to_event(len(distribution.batch_shape)), obs)


def bernoulli(host: Host, name: str, logits: Array, obs: Array | None = None) -> Array:
    return layer(host, name, host.dist.Bernoulli(logits=logits), obs)


def units(host: Host, name: str, b: Array, scale: Array | None, obs: Array | None = None) -> Array:
    """A Normal layer, or a Bernoulli one if there is no scale."""
    if scale is None:
        return bernoulli(host, name, b, obs)
    return host.sample(name, host.dist.Normal(b, scale).to_event(1), obs)


def hidden_units(host: Host, kind: str, size: int) -> Any:
    """Declare the params of units of one of the `HIDDEN_KINDS`, and return their distribution.

    Call it outside the plate, and pass the result to `layer`. The bias is "c". Real units have a
    scale of 1, since the weights can stand for any other. Double ReLUs also have a "threshold", and
    an "asymmetry" a, which makes their scales exp(a) above 0 and exp(−a) below. All start at 0.
    """
    c = bias(host, "c", size)
    if kind == "bernoulli":
        return host.dist.Bernoulli(logits=c)
    ones = host.ops.xp.ones_like(c)
    if kind == "normal":
        return host.dist.Normal(c, ones)
    if kind == "relu":
        return host.our_dist.TruncatedNormal(c, ones, low=0)
    threshold, above = bias(host, "threshold", size), host.ops.xp.exp(bias(host, "asymmetry", size))
    return host.our_dist.DoubleReLU(c, threshold, above, 1 / above)


def visible_scale(host: Host, kind: str, *shape: int) -> Array | None:
    """The scale of the site "v" if its units are Normal: 1, unless the data have set it."""
    return data_scale(host, "v", shape) if kind == "normal" else None


def scale_in(params: Params) -> Params:
    """Any scale that the data set, among these params."""
    return {name: x for name, x in params.items() if name == DATA_SCALE}


class _Default(float):
    """A number that the caller didn't give."""


ONE: float = _Default(1.0)


def measured_site(*scales: float) -> str | None:
    """The site whose data may set a model's units, or None if the caller gave one of its scales."""
    return "v" if all(isinstance(x, _Default) for x in scales) else None


def by_column(x: Array, scale: Array | None) -> Array:
    """Multiply each column by its scale, if there is one."""
    return x if scale is None else x * (scale[None] if getattr(x, "ndim", 0) == 2 else scale)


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
