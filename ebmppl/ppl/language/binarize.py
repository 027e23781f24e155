"""Sample binary rows from grey levels."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend, to_numpy, tree_leaves, tree_map
from ebmppl.ppl.data.conversion import as_numpy
from ebmppl.ppl.host.protocol import Host, default_float, make_key


def binarize(host: Host, key: Any, batch: Any) -> Any:
    """Turn each entry on with its grey level as the probability.

    uint8 is read as 0 to 255, and floats as 0 to 1. An array of any dtype that holds only 0 and 1
    keeps its values. NaN stays NaN, and any other range is refused. As `preprocess` for `fit`,
    it draws anew for every batch, and decides from the whole data set whether uint8 is binary.

    Args:
        key: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        batch: an array, or a tuple or dict of them, each of which is binarized.

    Returns:
        The host's float arrays, in the same structure.
    """

    def array(x: Any) -> Any:
        return x if x is None or host.ops.is_array(x) else as_numpy(x, "batch")

    if isinstance(batch, Mapping):
        batch = {name: array(x) for name, x in batch.items()}
    else:
        batch = tuple(map(array, batch)) if isinstance(batch, tuple) else array(batch)
    return Binarizer(host, [batch])(make_key(host, key), batch)


class Binarizer:
    """The form of `binarize` for batches of one data set, whose range is decided once."""

    def __init__(self, host: Host, blocks: Iterable[Any]) -> None:
        self._host = host
        whites = (tree_map(self._white, block) for block in blocks)
        self._whites = functools.reduce(lambda *pair: tree_map(max, *pair), whites)

    def __call__(self, key: Key, batch: Any) -> Any:
        ops, like = backend(key), default_float(self._host)
        keys = iter(ops.split(key, len(tree_leaves(batch))))

        def sampled(x: Any, white: Any) -> Array:
            threshold = ops.uniform(next(keys), tuple(x.shape), like) * white
            levels = ops.asarray(x, like)
            draws = ops.asarray(threshold < levels, like)
            return draws if x.dtype.itemsize == 1 else ops.xp.where(levels == levels, draws, levels)

        return tree_map(sampled, batch, self._whites)

    def _white(self, x: Any) -> Any:
        """The value that means "surely on"."""
        ops = self._host.ops
        if not ops.is_concrete(x):
            return ops.xp.where(x.max() > 1, 255.0, 1.0) if x.dtype == np.uint8 else 1.0
        values = to_numpy(x)
        low, high = (
            float(f.reduce(values, None)) if values.size else 0 for f in (np.fmin, np.fmax)
        )
        if not (low < 0 or high > 1):
            return 1.0
        if values.dtype == np.uint8:
            return 255.0
        fix = "Divide by the level of white, or cast 0-255 levels to uint8."
        raise ValueError(
            f"binarize reads uint8 as 0 to 255 and other dtypes as 0 to 1, but these "
            f"{values.dtype} data range from {low:g} to {high:g}. {fix}"
        )
