"""Train an undirected model on rows with gaps, by drawing the gaps anew for every step.

By Fisher's identity, the gradient on completed rows has the mean of that on the entries that were
seen. Mean field can't stand in for the draws: it parts the gaps from the hidden units, and so
punishes the very weights that join them, until with half of the entries missing it learns none.
"""

from __future__ import annotations

from dataclasses import replace

from ebmppl.arrays import Key, backend, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.kernels.base import advance, start
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import Objective
from ebmppl.posteriors.base import Inference, Summed

_NUM_SWEEPS = 10
_MAX_SUMMED_BITS = 8
"""Each state costs a pass over the row."""


def are_drawn(batch: Batch, objective: Objective, inference: Inference) -> bool:
    """Whether a training step draws the gaps. If not, it sums them out."""
    if not batch.known or batch.log_z is not None:
        return False
    is_summed = objective.sums_gaps and isinstance(inference, Summed)
    return not is_summed or are_out_of_reach(batch, inference)


def are_out_of_reach(batch: Batch, inference: Inference) -> bool:
    """Whether the rows must be completed before there can be any codes or figures."""
    if not batch.known or batch.log_z is not None or not isinstance(inference, Summed):
        return False
    return exact.plan(batch.posterior).num_states > 2**_MAX_SUMMED_BITS


def completed(key: Key, batch: Batch) -> Batch:
    """With the gaps at the end of a short chain on each row's posterior."""
    (fill_key, start_key, key), given = backend(key).split(key, 3), detached(batch)
    target, kernel, rows = given.unobserved(), BlockGibbs(), given.filled(fill_key)
    state = start(start_key, target, kernel, batch.rows, {name: rows[name] for name in batch.known})
    values = advance(key, target, kernel, state, _NUM_SWEEPS, tune=False)[1].values
    drawn = {name: values[name] for name in batch.known}
    return replace(batch, visible=batch.visible | drawn, known={})


def within_reach(batch: Batch, inference: Inference) -> Batch:
    """Completed if need be, the same way each time."""
    is_needed = are_out_of_reach(batch, inference)
    return completed(batch.model.ops.key(0), batch) if is_needed else batch
