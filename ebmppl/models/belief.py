"""Belief nets: binary layers, each drawn given the one above."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ebmppl.arrays import Array
from ebmppl.errors import check_sizes
from ebmppl.models.parts import bernoulli, bias, bias_name, downwards, weight
from ebmppl.models.rbm import RBM
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.learned import AmortizedGuide
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.language.primitives import couple, data_plate
from ebmppl.ppl.stacking.pretraining import Options, Stackable


@dataclass(frozen=True)
class SigmoidBeliefNet(Hosted):
    """A sigmoid belief net (Neal 1992): each layer is Bernoulli, with logits linear in the next.

    `layer_sizes` runs from the visible layer up, as in [784, 200, 200].

    Sites: "v", and "h1", "h2" and so on above it.
    Params: the biases "b" for "v" and "c1", "c2", ... for the others, which start at 0; and "D1",
    "D2", ..., where "D1" is shaped (size of h1, size of v).
    """

    layer_sizes: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_sizes", check_sizes("layer_sizes", self.layer_sizes, 2))

    def __call__(self, v: Array | None = None) -> None:
        host, top = self.host, len(self.layer_sizes) - 1
        c = bias(host, f"c{top}", self.layer_sizes[top])
        with data_plate(host, v):
            downwards(host, bernoulli(host, f"h{top}", c), self.layer_sizes, v)


@dataclass(frozen=True)
class DBN(Hosted, Stackable):
    """A deep belief network (Hinton, Osindero and Teh 2006): an RBM above a sigmoid belief net.

    `layer_sizes` runs from the visible layer up, and the last two layers are the RBM.
    `ebm.pretrain(model, data)` trains it greedily, and gives it a recognition network; `WakeSleep`
    fine-tunes both. `BlockGibbs` samples the RBM, and draws the rest from the top down.

    Sites: "v", and "h1", "h2" and so on above it.
    Params: the RBM's weight "W", and otherwise as for `SigmoidBeliefNet`.
    """

    layer_sizes: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_sizes", check_sizes("layer_sizes", self.layer_sizes, 3))

    def __call__(self, v: Array | None = None) -> None:
        host, sizes, top = self.host, self.layer_sizes, len(self.layer_sizes) - 1
        with data_plate(host, v):
            upper, lower = (
                bernoulli(host, f"h{k}", bias(host, f"c{k}", sizes[k])) for k in (top, top - 1)
            )
            couple(host, "top", lower, weight(host, "W", *sizes[-2:]), upper)
            downwards(host, lower, sizes[:-1], v)

    def learners(self) -> list[Options]:
        return [{"model": RBM.on(self.host)(*pair)} for pair in pairwise(self.layer_sizes)]

    def warm_start(self, learned: list[Params]) -> Params:
        """The starting params of the next RBM.

        One that is wide enough starts as the one below it upside down, so the bound starts at that
        one's likelihood.
        """
        level, xp = len(learned), self.host.ops.xp
        if not level or (spare := self.layer_sizes[level + 1] - self.layer_sizes[level - 1]) < 0:
            return {}
        W, b, c = (learned[-1][name] for name in "Wbc")
        noise = 0.01 * self.host.ops.normal(self.host.ops.key(level), (len(c), spare), c)
        return {"W": xp.concat([W.mT, noise], axis=1), "b": c, "c": xp.concat([b, 0 * noise[0]])}

    def stacked(self, learned: list[Params]) -> tuple[Params, BoundGuide]:
        params = {"W": learned[-1]["W"], f"c{len(learned)}": learned[-1]["c"]}
        params |= {bias_name(level): rbm["b"] for level, rbm in enumerate(learned)}
        recognition = Params()
        for level, rbm in enumerate(learned[:-1], start=1):
            params[f"D{level}"] = rbm["W"].mT
            recognition |= {f"h{level}.weight": rbm["W"], f"h{level}.bias": rbm["c"]}
        return params, AmortizedGuide.on(self.host)(self, "layerwise").rebound(self, recognition)
