"""The free energy of one batch, with the host's gradients, for a caller's own training loop."""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any

from ebmppl.arrays import Array, tree_leaves
from ebmppl.density import exact
from ebmppl.ppl.data.conversion import as_call
from ebmppl.ppl.host.protocol import Host, Model, Wrapper
from ebmppl.ppl.tracing.checks import warn_of_initial_values
from ebmppl.ppl.tracing.dataset_reader import check_has_visible, data_reader
from ebmppl.ppl.tracing.model_reader import ModelReader

_READERS: weakref.WeakKeyDictionary[Model, dict[str, ModelReader]] = weakref.WeakKeyDictionary()
"""What is known of each model's structure, by the option `missing`. None holds its model."""


def log_mass_with_gradients(host: Host, model: Model, data: Any, missing: str, fix: str) -> Array:
    """The log mass −F(v) of each row, read in one run of the model."""
    readers = _readers_of(model)
    reader = copy.copy(readers.get(missing) or data_reader(host, model, missing))
    reader.model = model
    traced = reader.checked(reader.trace_call(as_call(data)))
    check_has_visible(traced)
    exact.check_feasible(traced.batch.posterior, "The free energy", fix)
    unbound = {n: x.value for n, x in traced.trace.params.items() if not x.is_bound}
    warn_of_initial_values([n for n, x in unbound.items() if not _has_gradient(host, x)], "model")
    readers[missing] = reader.without_model()
    return exact.log_mass(traced.batch.posterior)


def _readers_of(model: Model) -> dict[str, ModelReader]:
    """Those for the function inside any wrappers that only bind its params, anew at each step."""
    while isinstance(model, Wrapper) and model.keeps_the_density:
        model = model.model
    with suppress(TypeError):  # it can't be hashed, or referred to weakly
        return _READERS.setdefault(model, {})
    return {}


def _has_gradient(host: Host, param: Any) -> bool:
    return any(
        getattr(x, "requires_grad", False) or not host.ops.is_concrete(x)
        for x in tree_leaves(param)
    )
