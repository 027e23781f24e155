"""x @ matrix on the CPU for an x that is mostly zeros, by adding up the rows that it selects.

Adding whole rows is no faster than a dense product, because they come from a distant cache. So the
matrix is cut into strips that stay in a near one. Each product starts afresh, and nothing drifts.
"""

from __future__ import annotations

import numpy as np
import torch

from ebmppl.arrays.seam import Array

_STRIP_WIDTH = 64
_MAX_DENSITY = 0.3
_MIN_ENTRIES = 2**16
_MIN_WORK = 10**7
"""Of the dense product, for each thread. Below it, the calls for the strips take too long."""


def active_rows(matrix: Array) -> ActiveRows | None:
    is_fit = matrix.ndim == 2 and matrix.numel() >= _MIN_ENTRIES and not matrix.requires_grad
    has_kernel = matrix.dtype == torch.float32 and "AVX" in torch.backends.cpu.get_cpu_capability()
    return ActiveRows(matrix) if is_fit and has_kernel and matrix.is_cpu else None


class ActiveRows:
    """`seam.Shortcut`. The strips are cut when they are first needed."""

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix
        self._strips: dict[bool, list[Array]] = {}

    def __call__(self, x: Array, matrix: Array, transposed: bool) -> Array | None:
        width = x.shape[-1]
        work = x.numel() // width * matrix.numel()
        if matrix is not self._matrix or work < _MIN_WORK * torch.get_num_threads():
            return None
        try:
            values = x.numpy().ravel()
        except RuntimeError:  # it carries a gradient, or is being mapped over
            return None
        is_active = values != 0
        if np.count_nonzero(is_active) > _MAX_DENSITY * len(values):
            return None
        places = np.flatnonzero(is_active).astype(np.int32 if len(values) < 2**31 else np.int64)
        starts = np.searchsorted(places, np.arange(0, len(values) + 1, width, dtype=places.dtype))
        bags = torch.from_numpy(places % width), torch.from_numpy(starts.astype(places.dtype))
        options = {"per_sample_weights": torch.from_numpy(values[places])}
        sums = [
            torch.embedding_bag(strip, *bags, **options, include_last_offset=True)[0]  # type: ignore[arg-type]
            for strip in self._strips_of(transposed)
        ]
        return torch.cat(sums, dim=1).reshape((*x.shape[:-1], -1))

    def _strips_of(self, transposed: bool) -> list[Array]:
        if transposed not in self._strips:
            matrix = self._matrix.mT if transposed else self._matrix
            self._strips[transposed] = [x.contiguous() for x in matrix.split(_STRIP_WIDTH, dim=1)]
        return self._strips[transposed]
