"""Make sure that several processes work on one model."""

from __future__ import annotations

from typing import Any

import numpy as np

from ebmppl.arrays import ProcessGroup, tree_leaves
from ebmppl.ppl.data.streams import checksum
from ebmppl.ppl.tracing.assembly import TracedModel


def check_same_model(processes: ProcessGroup, traced: TracedModel, **settings: Any) -> None:
    """Refuse to go on unless all processes have the same model, data and `settings`.

    Chains that were pooled over different models would mean nothing.
    """
    if processes.size > 1:
        trace, ops = traced.trace, processes.ops
        arrays = trace.values_of_params, [traced.batch.visible, trace.arrays]
        params, data = (
            checksum([ops.to_numpy(ops.asarray(x)) for x in tree_leaves(part)]) for part in arrays
        )
        processes.check_same(params=params, data=data, **settings)
        # Clamps and fixed weights show only here. These are computed, so they may round apart.
        own = [ops.to_numpy(ops.asarray(x)) for x in tree_leaves(traced.target)]
        processes.check_same(shapes=[x.shape for x in own])
        pairs = zip(own, processes.agreed(own), strict=True)
        processes.check_same(
            model=all(np.allclose(*pair, 1e-3, 1e-3, equal_nan=True) for pair in pairs)
        )
