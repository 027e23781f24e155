"""Matrices with structure, which are applied without being written out."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ebmppl.arrays import Array, Shape, backend
from ebmppl.density.room import check_room


class Operator(ABC):
    """A way to make up a matrix from an array of weights. Equal operators share compiled code."""

    shape: tuple[int, int]

    @abstractmethod
    def times(self, weights: Array, x: Array, transposed: bool = False) -> Array:
        """Return x @ matrix, or x @ matrix.T."""

    def dense(self, weights: Array) -> Array:
        """The matrix written out."""
        self.check_dense(4 * weights.dtype.itemsize)
        is_tall = self.shape[0] > self.shape[1]
        identity = backend(weights).asarray(np.eye(min(self.shape)), weights)
        product = self.times(weights, identity, transposed=is_tall)
        return product.mT if is_tall else product

    def check_dense(self, bytes_per_entry: int) -> None:
        """Refuse to write out a matrix that doesn't fit in memory."""
        check_room(
            bytes_per_entry * math.prod(self.shape),
            f"Here a weight of shape {self.shape} has to be written out as a dense matrix, which",
            "Make its layers smaller. Within a layer, use only ebm.EdgeList weights.",
        )


@dataclass(frozen=True)
class Stencil(Operator):
    """A convolution: from a flat image to flat maps or, if `is_flipped`, the other way.

    With `pool_size`, the units of each square pool of a map are consecutive. With
    `input_pool_size`, each pixel is the sum of such a pool. With `tile_size`, each map has a square
    of that many filters, which repeats across it.
    """

    image_shape: Shape
    filter_shape: Shape
    stride: int
    pool_size: int
    input_pool_size: int
    is_flipped: bool = False
    tile_size: int = 1

    @property
    def grid(self) -> Shape:
        """The maps' number, height and width, before any pooling."""
        sides = zip(self.image_shape[1:], self.filter_shape[2:], strict=True)
        count = self.filter_shape[0] // self.tile_size**2
        return count, *((side - width) // self.stride + 1 for side, width in sides)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        pixels, units = math.prod(self.image_shape) * self.input_pool_size**2, math.prod(self.grid)
        return (units, pixels) if self.is_flipped else (pixels, units)

    def for_units(self, per_filter: Array) -> Array:
        """Repeat each filter's value at every unit of the maps that it gives."""
        (count, height, width), tile, ops = self.grid, self.tile_size, backend(per_filter)
        if tile == 1:
            return ops.xp.repeat(per_filter, height * width)
        numbers = np.arange(len(per_filter)).reshape((count, tile, tile))
        return ops.take(
            per_filter, self._pooled(np.tile(numbers, (height // tile, width // tile))).ravel()
        )

    def times(self, weights: Array, x: Array, transposed: bool = False) -> Array:
        ops, rows, filters = backend(x), x.shape[:-1], self._spread(weights)
        tile, stride = self.tile_size, self.tile_size * self.stride
        (count, height, width), pool, inputs = self.grid, self.pool_size, self.input_pool_size**2
        if transposed == self.is_flipped:
            images = x.reshape((-1, *self.image_shape, inputs)).sum(-1)
            maps = ops.convolve(images, filters, stride, transposed=False)
            if tile > 1:
                maps = maps.reshape((-1, tile, tile, height // tile, width // tile))
                maps = ops.xp.permute_dims(maps, (0, 3, 1, 4, 2))
            return self._pooled(maps).reshape((*rows, -1))
        maps = x.reshape((-1, height // pool, width // pool, pool, pool)).swapaxes(2, 3)
        if tile > 1:
            maps = maps.reshape((-1, height // tile, tile, width // tile, tile))
            maps = ops.xp.permute_dims(maps, (0, 2, 4, 1, 3))
        maps = maps.reshape((-1, count * tile**2, height // tile, width // tile))
        images = ops.convolve(maps, filters, stride, transposed=True).reshape((*rows, -1))
        return images if inputs == 1 else ops.xp.repeat(images, inputs, axis=-1)

    def _pooled(self, maps: Array) -> Array:
        (_, height, width), pool = self.grid, self.pool_size
        return maps.reshape((-1, height // pool, pool, width // pool, pool)).swapaxes(2, 3)

    def _spread(self, weights: Array) -> Array:
        """The filters, each at its own place within a frame of zeros that covers a whole tile."""
        if (tile := self.tile_size) == 1:
            return weights.reshape(self.filter_shape)
        ops, reach = backend(weights), (tile - 1) * self.stride
        numbers = 1 + np.arange(math.prod(self.filter_shape)).reshape(
            (-1, tile, tile, *self.filter_shape[1:])
        )
        frames = np.pad(numbers, [(0, 0)] * 4 + [(0, reach)] * 2)
        for down, across in np.ndindex(tile, tile):
            shift = down * self.stride, across * self.stride
            frames[:, down, across] = np.roll(frames[:, down, across], shift, (-2, -1))
        flat = weights.reshape((-1,))
        return ops.take(
            ops.xp.concat([0 * flat[:1], flat]), frames.reshape((-1, *frames.shape[3:]))
        )


@dataclass(frozen=True)
class Reordered(Operator):
    """An operator with its rows and columns permuted.

    The i-th row of `inner` is for the unit `left[i]`, and its j-th column for `right[j]`.
    """

    inner: Operator
    left: tuple[int, ...]
    right: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.inner.shape

    def times(self, weights: Array, x: Array, transposed: bool = False) -> Array:
        start, end = (self.right, self.left) if transposed else (self.left, self.right)
        product = self.inner.times(weights, backend(x).take(x, np.array(start)), transposed)
        return backend(x).take(product, np.argsort(end))
