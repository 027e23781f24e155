"""The models of networks: an auto-encoder's decoder, and a classifier."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from ebmppl.arrays import Array
from ebmppl.errors import check_choice, check_count, check_positive
from ebmppl.models.parts import VISIBLE_KINDS, bias, dictionary, weight
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import MLP
from ebmppl.ppl.guides.learned import network_of
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.reprs import ShownAsCalled
from ebmppl.ppl.language.primitives import data_plate

_FLAT_SCALE = 1000.0


@dataclass(frozen=True)
class Decoder(Hosted):
    """The decoder of an auto-encoder. Train it with `guide=ebm.AutoencoderGuide(model)`.

    The loss is the cross-entropy of binary rows, or half the squared error of real ones. The prior
    on the codes is Normal(0, 1000), which is next to no penalty, or Laplace.

    Sites: "h" (num_hidden,) and "v" (num_visible,).
    Params: "D" (num_hidden, num_visible) and the bias "b".

    Args:
        visible: "bernoulli" or "normal".
        l1: the weight of the penalty |h|₁. With one, the rows of "D" have length 1, or the codes
            would shrink to nothing as they grew.
    """

    num_visible: int
    num_hidden: int
    _: KW_ONLY
    visible: str = "bernoulli"
    l1: float = 0.0

    def __post_init__(self) -> None:
        check_count("num_visible", self.num_visible)
        check_count("num_hidden", self.num_hidden)
        check_choice("visible", self.visible, VISIBLE_KINDS)
        if self.l1 != 0:
            check_positive("l1", self.l1)

    def __call__(self, v: Array | None = None) -> None:
        host, shape = self.host, (self.num_hidden, self.num_visible)
        ones, b = host.ops.xp.ones(self.num_hidden), bias(host, "b", self.num_visible)
        if self.l1:
            D, prior = dictionary(host, *shape), host.dist.Laplace(0.0, ones / self.l1)
        else:
            D = weight(host, "D", *shape, scale=sum(shape) ** -0.5)
            prior = host.dist.Normal(0.0, _FLAT_SCALE * ones)
        with data_plate(host, v):
            h = host.sample("h", prior.to_event(1))
            if self.visible == "bernoulli":
                host.sample("v", host.our_dist.LinearBernoulli(h, D, b), obs=v)
            else:
                host.sample("v", host.our_dist.LinearNormal(h, D, 1.0, b), obs=v)


class Classifier(ShownAsCalled, Hosted):
    """A classifier, y ~ OneHot(network(x)), for fine-tuning a network on rows and one-hot labels.

    `ebm.fit(model, (x, y))` trains it, and `ebm.encode(result.model, (x, None))["y"]` gives the
    class probabilities.

    Sites: "y". Params: the network's weights, under their own names.

    Args:
        network: the network that gives the logits: the result of `ebm.unroll`, or a module of your
            own as for `AmortizedGuide`. A copy is trained.
    """

    def __init__(self, network: Any) -> None:
        self._network, self._start = network_of(self.host, network), Weights()
        if isinstance(self._network, MLP):
            raise TypeError(
                "Classifier needs a network with its own sizes, such as ebm.unroll gives."
            )

    def __call__(self, x: Array, y: Array | None = None) -> None:
        host = self.host
        start = self._start or self._network.init(host.ops.key(0), [x], 0)
        if all(map(host.ops.is_concrete, start.values())):
            self._start = start
        logits = self._network({name: host.param(name, w) for name, w in start.items()}, [x])
        with data_plate(host, x):
            host.sample("y", host.our_dist.OneHot(logits), obs=y)
