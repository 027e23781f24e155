"""Models whose weights are filters, slid over an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any

from ebmppl.arrays import Array, Shape
from ebmppl.density.operators import Stencil
from ebmppl.errors import check_choice, check_count, check_positive
from ebmppl.models.parts import (
    ONE,
    VISIBLE_KINDS,
    bernoulli,
    bias,
    dictionary,
    layer,
    measured_site,
    scale_in,
    site_name,
    units,
    visible_scale,
    weight,
)
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.language.convolution import Convolution, checked_image_shape, map_shape, stencil
from ebmppl.ppl.language.data_scale import data_scale
from ebmppl.ppl.language.primitives import couple, data_plate, reshape
from ebmppl.ppl.stacking.pretraining import Options, Stackable


@dataclass(frozen=True)
class Filtered(Hosted):
    """The base of the models whose weights are filters, slid over an image."""

    image_shape: Sequence[int]
    num_filters: int
    filter_size: int
    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_shape", checked_image_shape(self.image_shape))
        check_count("num_filters", self.num_filters)
        check_count("filter_size", self.filter_size)
        self.pooled_shape()

    def pooled_shape(self, pool_size: int = 1) -> Shape:
        return map_shape(self._stencil(pool_size))

    def _stencil(self, pool_size: int) -> Stencil:
        image, filters = tuple(self.image_shape), self._filter_shape
        return stencil(image, filters, self.stride, pool_size, 1, self._tile_size)

    @property
    def _tile_size(self) -> int:
        return check_count("tile_size", getattr(self, "tile_size", 1))

    @property
    def _filter_shape(self) -> Shape:
        return (
            self.num_filters * self._tile_size**2,
            self.image_shape[0],
            self.filter_size,
            self.filter_size,
        )

    def _flat_images(self, v: Array | None) -> Array | None:
        if v is None or v.ndim <= 2:
            return v
        if (1, *v.shape[1:])[-3:] != self.image_shape or v.ndim > 4:
            raise ValueError(
                f"The model takes images of shape {self.image_shape}, channels first or flattened, "
                f"but the rows have the shape {tuple(v.shape[1:])}."
            )
        return v.reshape((len(v), -1))

    def _flat(self, x: Array, ndim: int) -> Array:
        return reshape(self.host, x, (*x.shape[:-ndim], -1))


@dataclass(frozen=True)
class ConvolutionalRBM(Filtered):
    """A convolutional RBM with probabilistic max-pooling (Lee, Grosse, Ranganath and Ng 2009).

    Of each pool of hidden units, at most one is on. Call it with images, or with flattened ones.

    Sites: "v", which is flat, and "h", shaped as `Convolution.map_shape` says.
    Params: the filters "W" (num_filters, channels, filter_size, filter_size), a bias "b" for each
    channel, and a bias "c" for each filter.

    Args:
        image_shape: (channels, height, width), or (height, width).
        pool_size: the side of a pool. At 1, the hidden units are Bernoulli.
        visible: "bernoulli", or "normal". The scale of Normal units is 1, unless the data are far
            from standardized. `fit` then fixes it at their deviation, as "data_scale".
        tile_size: as for `Convolution`. "W" and "c" then have tile_size² times as many filters.
    """

    _: KW_ONLY
    pool_size: int = 1
    visible: str = "bernoulli"
    tile_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pooled_shape(self.pool_size)
        check_choice("visible", self.visible, VISIBLE_KINDS)

    def __call__(self, v: Array | None = None) -> None:
        with data_plate(self.host, v):
            self.declare_layer_above(self.declare_pixels(v), "h", "", 1)

    def declare_pixels(self, v: Array | None) -> Array:
        host, (channels, *sides) = self.host, self.image_shape
        b = host.ops.xp.repeat(bias(host, "b", channels), math.prod(sides))
        return units(host, "v", b, visible_scale(host, self.visible), self._flat_images(v))

    def declare_layer_above(
        self, below: Array, site: str, suffix: str, input_pool_size: int
    ) -> Array:
        host, pools = self.host, {"pool_size": self.pool_size, "input_pool_size": input_pool_size}
        filters = weight(host, f"W{suffix}", *self._filter_shape)
        W = Convolution(filters, self.image_shape, self.stride, **pools, tile_size=self.tile_size)
        c = W.stencil.for_units(bias(host, f"c{suffix}", len(filters)))
        logits = c.reshape(W.map_shape)
        if self.pool_size == 1:
            maps = bernoulli(host, site, logits)
        else:
            maps = layer(host, site, host.our_dist.OneHot(logits, allow_off=True))
        h = self._flat(maps, len(W.map_shape))
        couple(host, f"under_{site}", below, W, h)
        return h


@dataclass(frozen=True)
class ConvolutionalDBN(Hosted, Stackable):
    """Convolutional RBMs, each coupled to the pools of the one below (Lee et al. 2009).

    As in that paper it is undirected throughout, and `ebm.pretrain(model, data)` stacks the RBMs'
    weights as they are. Codes and samples then use input from above as well as below.

    Sites: "v", "h1", "h2" and so on. Params: "b", and "W1", "c1", "W2", "c2" and so on.

    Args:
        layers: the convolutional RBMs, from the bottom up. Each takes the pooled maps of the one
            below as its images.
    """

    layers: Sequence[Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers or not all(isinstance(x, ConvolutionalRBM) for x in self.layers):
            raise TypeError(f"layers must be a list of ConvolutionalRBMs, not {self.layers!r:.80}.")
        for level, (lower, upper) in enumerate(pairwise(self.layers), start=1):
            pools = lower.pooled_shape(lower.pool_size)[:3]
            if upper.image_shape != pools or upper.visible != "bernoulli":
                raise ValueError(
                    f"The layers don't chain: layer {level} gives binary images of shape {pools}, "
                    f"but the next takes {upper.visible} ones of shape {upper.image_shape}."
                )

    def __call__(self, v: Array | None = None) -> None:
        with data_plate(self.host, v):
            x, pool_size = self.layers[0].declare_pixels(v), 1
            for level, rbm in enumerate(self.layers, start=1):
                x, pool_size = (
                    rbm.declare_layer_above(x, site_name(level), str(level), pool_size),
                    rbm.pool_size,
                )

    def learners(self) -> list[Options]:
        return [{"model": rbm} for rbm in self.layers]

    def stacked(self, learned: list[Params]) -> tuple[Params, None]:
        own = {f"{name}{k}": rbm[name] for k, rbm in enumerate(learned, start=1) for name in "Wc"}
        return {"b": learned[0]["b"], **own, **scale_in(learned[0])}, None


@dataclass(frozen=True)
class ConvolutionalSparseCoding(Filtered):
    """`SparseCoding` with a Laplace prior, whose atoms are filters placed all over the image.

    `MAPGuide` and `PSDGuide` both apply (Kavukcuoglu et al. 2010). Call it with images, or with
    flattened ones.

    Sites: "h" (num_filters, height, width), and "v", which is flat.
    Params: "D" (num_filters, channels · filter_size²), whose rows have length 1; and any
    "data_scale", as for `SparseCoding`.

    Args:
        tile_size: as for `Convolution`. "D" then has tile_size² times as many rows.
    """

    _: KW_ONLY
    prior_scale: float = ONE
    noise_scale: float = ONE
    tile_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("prior_scale", self.prior_scale)
        check_positive("noise_scale", self.noise_scale)

    def __call__(self, v: Array | None = None) -> None:
        host, (count, *shape) = self.host, self._filter_shape
        atoms, sizes = dictionary(host, count, math.prod(shape)), {"filter_size": self.filter_size}
        D = Convolution(atoms, self.image_shape, self.stride, **sizes, tile_size=self.tile_size)
        unit = data_scale(host, measured_site(self.prior_scale, self.noise_scale))
        prior = host.dist.Laplace(0.0, unit * self.prior_scale * host.ops.xp.ones(D.map_shape))
        with data_plate(host, v):
            h = self._flat(host.sample("h", prior.to_event(3)), 3)
            host.sample(
                "v", host.our_dist.LinearNormal(h, D, unit * self.noise_scale), self._flat_images(v)
            )
