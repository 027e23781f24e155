"""Belief nets: binary layers, each drawn given the one above."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ebmppl.arrays import Array
from ebmppl.density.families import Bernoulli
from ebmppl.errors import check_sizes
from ebmppl.ppl.host import Host, default_float
from ebmppl.ppl.primitives import data_plate


@dataclass(frozen=True)
class SigmoidBeliefNet:
    """A sigmoid belief net (Neal 1992): each layer is Bernoulli, with logits linear in the next.

    `layer_sizes` runs from the visible layer up, as in [784, 200, 200].

    Sites: "v", and "h1", "h2" and so on above it.
    Params: the biases "b" for "v" and "c1", "c2", ... for the others, which start at 0; and "D1",
    "D2", ..., where "D1" is shaped (size of h1, size of v).
    """

    host: ClassVar[Host]
    layer_sizes: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_sizes", check_sizes("layer_sizes", self.layer_sizes, 2))

    def __call__(self, v: Array | None = None) -> None:
        host, top = self.host, len(self.layer_sizes) - 1
        c = host.param(f"c{top}", host.ops.xp.zeros(self.layer_sizes[top]))
        with data_plate(host, v):
            downwards(host, host.layer(f"h{top}", Bernoulli(), c), self.layer_sizes, v)


def downwards(host: Host, x: Array, sizes: Sequence[int], v: Array | None) -> None:
    """Declare the layers below `x`, which is the last of `sizes`."""
    like = default_float(host)
    for level in reversed(range(len(sizes) - 1)):
        shape = sizes[level + 1], sizes[level]
        D = host.param(f"D{level + 1}", lambda key, s=shape: 0.01 * host.ops.normal(key, s, like))  # type: ignore[misc]
        bias = host.param(f"c{level}" if level else "b", host.ops.xp.zeros(sizes[level]))
        units = host.our_dist.LinearBernoulli(x, D, bias)
        x = host.sample(f"h{level}" if level else "v", units, obs=None if level else v)
