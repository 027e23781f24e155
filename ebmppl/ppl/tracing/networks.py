"""Checks that a model's networks give one fixed function of their weights and of each row.

A model is run many times, on chains as well as on data, so it may keep no state and draw no noise.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from ebmppl.arrays import Array, detached, to_numpy, tree_leaves, tree_map
from ebmppl.errors import quoted, warn
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import Model, StateWatch, Wrapper
from ebmppl.ppl.tracing.flows import ingredients
from ebmppl.ppl.tracing.trace import ModelTrace, WithRowAxis

_KINDS = "distribution", "weight", "operand", "strength"
_EVALUATION = (
    "Put the network in evaluation mode, by module.eval(), deterministic=True in Linen, or "
    "inference_mode in Equinox. Dropout is then off, and BatchNorm and spectral_norm keep the "
    "statistics that they have."
)


def refuse_state(watch: StateWatch, cause: Exception | None = None) -> NoReturn:
    """Refuse a model whose state has changed as it ran, and put that state back."""
    names = watch.changed()
    watch.undo()
    raise ValueError(
        f"The model changes the mutable state of {quoted(names)} whenever it runs, as BatchNorm, "
        "spectral_norm and a Dropout with its own generator do in training mode. It is run again "
        f"at every step of its chains, so its density would keep changing. {_EVALUATION} To have "
        "a normalization that follows the weights, use LayerNorm or GroupNorm."
    ) from cause


def check_no_noise(trace: ModelTrace, is_energy: bool) -> None:
    """Refuse an energy that draws random numbers, and warn of any other statement that does."""
    if not (names := noisy_statements(trace)):
        return
    found = (
        f"The terms of {quoted(names)} depend on random numbers that belong to no site, as "
        "Dropout's mask does."
    )
    if is_energy:
        raise ValueError(f"{found} An energy must be the same at every call. {_EVALUATION}")
    warn(f"{found} One draw of those is made, and kept throughout. {_EVALUATION}")


def noisy_statements(trace: ModelTrace) -> list[str]:
    """The statements whose terms change with the seed, though every site keeps its value."""
    can_draw = trace.host.ops.HAS_GLOBAL_GENERATOR or trace.asked_for_key
    if _is_ready_made(trace.model) or not can_draw:
        return []
    first = _terms(trace, trace.model, 0)
    names = _differing(first, _terms(trace, trace.model, 1))
    return names if names and not _differing(first, _terms(trace, trace.model, 0)) else []


def depends_on_row_axis(trace: ModelTrace) -> bool:
    """Whether a model that got no data gives other factors than it would for a batch of one row.

    A network that normalizes or reshapes by axis may run without that axis, and be wrong.
    """
    names = [name for name in trace.in_lone_row if trace.sites[name].info.is_factor]
    if trace.adds_row or not names or _is_ready_made(trace.model):
        return False
    try:
        batched = _terms(trace, WithRowAxis(trace.host, trace.model), 0)
    except Exception:  # it is written for no rows
        return False
    if any(batched[name][0].shape != (1,) for name in names):
        return False
    alone = _terms(trace, trace.model, 0)
    return bool(_differing(*({n: [x[n][0].sum()] for n in names} for x in (alone, batched))))


def _terms(trace: ModelTrace, model: Model, seed: int) -> dict[str, list[np.ndarray]]:
    """The arrays behind each statement's term, with no zeros or ties that could hide a change."""
    host, ops = trace.host, trace.host.ops

    def uneven(x: Array) -> Array:
        x = ops.stop_gradient(ops.asarray(x))
        if not ops.xp.isdtype(x.dtype, "real floating"):
            return x
        ramp = 0.8 + 0.2 * np.cos(np.arange(np.prod(x.shape, dtype=int))).reshape(x.shape)
        return ops.xp.where(x == 0, 1.0, x) * ops.asarray(ramp, x)

    sites = [x for x in trace.sites.values() if not x.info.is_factor]
    values = {x.name: uneven(x.value) if x.is_free else detached(x.value) for x in sites}
    params = tree_map(uneven, trace.values_of_params)
    with host.hidden(), host.isolated(seed), host.unvalidated():
        again = ModelTrace(host, model, trace.args, trace.kwargs, params, values).run()
        parts = {name: dict(ingredients(trace, x)) for name, x in again.sites.items()}
    return {
        name: [to_numpy(x) for x in tree_leaves([own.get(kind) for kind in _KINDS])]
        for name, own in parts.items()
    }


def _differing(
    first: dict[str, list[np.ndarray]], second: dict[str, list[np.ndarray]]
) -> list[str]:
    def are_close(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5, equal_nan=True)

    return [name for name, x in first.items() if not all(map(are_close, x, second.get(name, x)))]


def _is_ready_made(model: Model) -> bool:
    while isinstance(model, Wrapper):
        model = model.model
    return isinstance(model, Hosted)
