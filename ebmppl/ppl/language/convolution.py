"""A convolutional weight for `couple` and for the linear distributions."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Backend, Shape
from ebmppl.density.operators import Stencil
from ebmppl.errors import check_count, check_sizes
from ebmppl.moved import HasMovedFields


class Convolution(HasMovedFields):
    """The matrix between an image and the maps of some filters slid over it, without padding.

    Both sides are flat, so flatten a site with `ebm.reshape`. In `couple` the image comes first,
    or with `.T`, the maps do. In `LinearNormal`, the codes are the maps and the result is the
    image.

    Args:
        filters: shaped (filters, channels, height, width). With `filter_size`, each may be flat, as
            `unit_norm` needs.
        image_shape: (channels, height, width), or (height, width) for one channel.
        stride: the step from one place to the next. The last place must reach the image's edge.
        filter_size: the side of a square filter.
        pool_size: the side of the pools into which each map is cut, for max-pooling with
            `OneHot(logits, allow_off=True)`. See `map_shape`.
        input_pool_size: that of the layer below, if the image is its pools: a pixel is then the sum
            of a pool, which is 1 if any of its units is on.
        tile_size: k, for a tiled convolution (Le et al. 2010), in which only the units that lie a
            multiple of k places apart share their weights. Each map then takes k² consecutive
            filters: one for each place in a k x k tile, row by row.

    Attributes:
        map_shape: (filters, height, width). With pools, the height and width count those, and a
            last axis runs over the units of a pool.
    """

    def __init__(
        self,
        filters: Any,
        image_shape: Sequence[int],
        stride: int = 1,
        *,
        filter_size: int | None = None,
        pool_size: int = 1,
        input_pool_size: int = 1,
        tile_size: int = 1,
    ) -> None:
        image, shape = checked_image_shape(image_shape), tuple(np.shape(filters))
        sides = shape[2:] if filter_size is None else (check_count("filter_size", filter_size),) * 2
        whole = (*shape[:1], image[0], *sides)
        if len(whole) != 4 or shape not in (whole, (whole[0], math.prod(whole[1:]))):
            raise ValueError(
                f"The images have {image[0]} channels, so filters must be shaped (filters, "
                f"{image[0]}, height, width), or be flat with a filter_size, but they are {shape}."
            )
        self.filters = filters
        self.stencil = stencil(image, whole, stride, pool_size, input_pool_size, tile_size)
        self.map_shape = map_shape(self.stencil)

    @property
    def T(self) -> Convolution:
        """The transposed matrix."""
        flipped = copy.copy(self)
        flipped.stencil = replace(self.stencil, is_flipped=not self.stencil.is_flipped)
        return flipped

    def resolved(self, ops: Backend, shape: tuple[int, int], where: str) -> tuple[Array, Stencil]:
        if shape != self.stencil.shape:
            raise ValueError(f"{where}, but {self._needs()} The image comes first, except with .T.")
        return ops.asarray(self.filters), self.stencil

    def as_dictionary(self, codes: Shape, user: str) -> tuple[Any, Stencil]:
        downwards = replace(self.stencil, is_flipped=True)
        if codes[-1:] != downwards.shape[:1]:
            raise ValueError(f"{user} has codes of shape {codes}, but {self._needs()}")
        return self.filters, downwards

    def _needs(self) -> str:
        pixels, units = replace(self.stencil, is_flipped=False).shape
        return (
            f"its convolution joins {pixels} units for images of shape {self.stencil.image_shape} "
            f"to {units} for maps of shape {self.map_shape}. Flatten each with ebm.reshape."
        )

    def __repr__(self) -> str:
        return f"Convolution(images {self.stencil.image_shape}, maps {self.map_shape})"


def checked_image_shape(image_shape: Any) -> Shape:
    shape = check_sizes("image_shape", image_shape, 2)
    if len(shape) > 3:
        raise ValueError(f"image_shape must be (channels, height, width), but it is {shape}.")
    return (1, *shape)[-3:]


def stencil(
    image: Shape, filters: Shape, stride: int, pool_size: int, input_pool_size: int, tile_size: int
) -> Stencil:
    """Build the stencil of a convolution, and refuse shapes that don't fit."""
    pools = check_count("pool_size", pool_size), check_count("input_pool_size", input_pool_size)
    tile = check_count("tile_size", tile_size)
    found = Stencil(image, filters, check_count("stride", stride), *pools, tile_size=tile)
    if filters[0] % tile**2:
        raise ValueError(
            f"With a tile_size of {tile}, each map takes {tile**2} filters, but there are "
            f"{filters[0]}. Give a multiple of that."
        )
    room = np.subtract(image[1:], filters[2:])
    if (room < 0).any() or (room % stride).any():
        raise ValueError(
            f"Filters of shape {filters[2:]} with a stride of {stride} don't fit images of shape "
            f"{image[1:]}: each side less the filter's must be a multiple of the stride, and not "
            "negative. Crop or pad the images."
        )
    for what, size in (("pools", pool_size), ("squares", tile)):
        if any(side % size for side in found.grid[1:]):
            raise ValueError(
                f"The maps have the shape {found.grid[1:]}, which {what} of side {size} don't "
                "tile. Change the filters' size, or crop or pad the images."
            )
    return found


def map_shape(found: Stencil) -> Shape:
    (count, height, width), pool = found.grid, found.pool_size
    return found.grid if pool == 1 else (count, height // pool, width // pool, pool**2)
