"""The general Boltzmann machine."""

from __future__ import annotations

from dataclasses import dataclass

from ebmppl.arrays import Array
from ebmppl.errors import check_count
from ebmppl.models import parts
from ebmppl.models.parts import bernoulli
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.language.primitives import couple, data_plate


@dataclass(frozen=True)
class BoltzmannMachine(Hosted):
    """A Boltzmann machine (Ackley, Hinton and Sejnowski 1985): binary units, every pair coupled.

    p(v, h) ∝ exp(b'v + ½ v'Lv + c'h + ½ h'Jh + v'Wh), where L and J are symmetric, so that each
    pair counts once, and their diagonals are left out. With no hidden units it is fully visible.

    Sites: "v" (num_visible,) and "h" (num_hidden,), both Bernoulli.
    Params: "L", "J", "b" and "c", which start at 0, and "W", which starts as 0.01 times noise.
    """

    num_visible: int
    num_hidden: int = 0

    def __post_init__(self) -> None:
        check_count("num_visible", self.num_visible)
        check_count("num_hidden", self.num_hidden, minimum=0)

    def __call__(self, v: Array | None = None) -> None:
        host = self.host
        with data_plate(host, v):
            v = self._layer("v", "b", "L", self.num_visible, v)
            if self.num_hidden:
                h = self._layer("h", "c", "J", self.num_hidden, None)
                W = parts.weight(host, "W", self.num_visible, self.num_hidden)
                couple(host, "vh", v, W, h)

    def _layer(self, site: str, bias: str, weight: str, size: int, obs: Array | None) -> Array:
        host, xp = self.host, self.host.ops.xp
        x = bernoulli(host, site, host.param(bias, xp.zeros(size)), obs)
        matrix = host.param(weight, xp.zeros((size, size)))
        couple(host, site + site, x, 0.5 * (1 - xp.eye(size)) * matrix, x)
        return x
