"""Sample binary rows from grey levels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend, tree_leaves, tree_map
from ebmppl.ppl.data import as_numpy
from ebmppl.ppl.host import Host, default_float, make_key


def binarize(host: Host, key: Any, batch: Any) -> Any:
    """Turn each entry on with its grey level as the probability.

    uint8 is read as 0 to 255, and floats as 0 to 1. An array of any dtype that holds only 0 and 1
    keeps its values. Any other range is refused. As `fit(preprocess=binarize)`, it draws anew for
    every batch, and decides once, from the whole data set, whether uint8 is already binary.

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
    return Binarizer(host, batch)(make_key(host, key), batch)


class Binarizer:
    """`binarize` for batches of one data set, whose range is settled once."""

    def __init__(self, host: Host, data: Any) -> None:
        self._host = host
        self._whites = tree_map(self._white, data)

    def __call__(self, key: Key, batch: Any) -> Any:
        ops, like = backend(key), default_float(self._host)
        keys = iter(ops.split(key, len(tree_leaves(batch))))

        def sampled(x: Any, white: Any) -> Array:
            threshold = ops.uniform(next(keys), tuple(x.shape), like) * white
            return ops.asarray(threshold < ops.asarray(x, like), like)

        return tree_map(sampled, batch, self._whites)

    def _white(self, x: Any) -> Any:
        """The value that means "surely on"."""
        ops = self._host.ops
        if not ops.is_concrete(x):
            return ops.xp.where(x.max() > 1, 255.0, 1.0) if x.dtype == np.uint8 else 1.0
        values = ops.to_numpy(x) if ops.is_array(x) else x
        low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
        if low >= 0 and high <= 1:
            return 1.0
        if values.dtype == np.uint8:
            return 255.0
        fix = (
            "Fill in or drop the NaN rows."
            if np.isnan(low)
            else "Divide by the level of white, or cast 0-255 levels to uint8."
        )
        raise ValueError(
            f"binarize reads uint8 as 0 to 255 and other dtypes as 0 to 1, but these "
            f"{values.dtype} data range from {low:g} to {high:g}. {fix}"
        )
