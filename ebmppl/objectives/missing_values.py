"""Train an undirected model on incomplete rows, by drawing the missing values anew at each step.

By Fisher's identity, the gradient on rows that exact draws complete has the mean of that on the
entries that were seen. A short chain's draws are only near that, which `warn_if_biased` checks.
Mean field can't stand in for them: it parts the missing values from the hidden units, and so
punishes the very weights that join them, until with half of the entries missing it learns none.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ebmppl.arrays import Key, backend, compiled, detached
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values
from ebmppl.errors import warn
from ebmppl.kernels.base import advance, start
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import Objective
from ebmppl.posteriors.base import Inference, Summed

_NUM_SWEEPS, _NUM_CHECK_SWEEPS, _MAX_Z = 10, 200, 5
_MAX_SUMMED_BITS = 8
"""The most bits of a row's posterior to enumerate, since each state costs a pass over the row."""


def are_drawn(batch: Batch, objective: Objective, inference: Inference) -> bool:
    """Whether a training step draws the missing values. If not, it sums them out."""
    is_incomplete = bool(batch.known) and batch.log_z is None
    return is_incomplete and (not objective.sums_missing or are_out_of_reach(batch, inference))


def are_out_of_reach(batch: Batch, inference: Inference) -> bool:
    """Whether the rows must be completed before there can be any codes or metrics."""
    if not batch.known or batch.log_z is not None:
        return False
    # A bound over the missing values can fall as the model improves.
    if not isinstance(inference, Summed):
        return True
    return exact.plan(batch.posterior).num_states > 2**_MAX_SUMMED_BITS


def completed(key: Key, batch: Batch, num_sweeps: int = _NUM_SWEEPS) -> Batch:
    """Fill in the missing values from the end of a short chain on each row's posterior."""
    (fill_key, start_key, key), given = backend(key).split(key, 3), detached(batch)
    target, kernel = given.unobserved(), BlockGibbs()
    state = start(start_key, target, kernel, batch.rows, _first_guesses(fill_key, given))
    values = advance(key, target, kernel, state, num_sweeps, tune=False)[1].values
    drawn = {name: values[name] for name in batch.known}
    return replace(batch, visible=batch.visible | drawn, known={})


def _first_guesses(key: Key, batch: Batch) -> Values:
    """Draw starting values for the missing entries, from each unit's values in the other rows.

    A unit's bias alone could favour one mode.
    """
    ops, guesses = backend(key), {}
    key, fill_key = ops.split(key)
    for name, known in batch.known.items():
        family, x, (key, own_key) = batch.model[name].family, batch.visible[name], ops.split(key)
        if family.can_be_fitted:
            guesses[name] = family.resampled(own_key, x, ops.asarray(known, x))
        else:
            guesses[name] = batch.filled(fill_key)[name]
    return guesses


def warn_if_biased(batch: Batch) -> None:
    """Warn if a long chain gives the missing values another mean than the usual short one does."""
    ops = batch.model.ops
    short, long = (
        _compiled(ops.key(n), batch, n).visible for n in (_NUM_SWEEPS, _NUM_CHECK_SWEEPS)
    )
    for name in batch.known:
        shifts = ops.to_numpy((long[name] - short[name]).mean(-1))
        if len(shifts) > 1 and abs(shifts.sum()) > _MAX_Z * np.linalg.norm(shifts):
            warn(
                f"Training drew the missing values of {name!r} by {_NUM_SWEEPS} sweeps, but longer "
                f"chains move the rows' mean by a further {shifts.mean():.2g}. So the model may be "
                "biased, as it is when rows that are mostly missing could belong to separate "
                "modes. Drop the rows with the most missing values, and compare the results."
            )


_compiled = compiled()(completed)


def within_reach(batch: Batch, inference: Inference) -> Batch:
    """The batch, with its missing values drawn from a fixed seed if they can't be summed out."""
    is_needed = are_out_of_reach(batch, inference)
    return completed(batch.model.ops.key(0), batch) if is_needed else batch
