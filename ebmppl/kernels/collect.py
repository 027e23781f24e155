"""Run a batch of chains, and keep their draws in NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend, compiled
from ebmppl.density.target import Target
from ebmppl.kernels.base import Kernel, S, Tune, advance, stepped

DISCRETE_DTYPE = np.int32
"""The dtype of discrete draws. ArviZ misreads floats and bools, and `v.T @ h` overflows in int8."""

_CHUNK_VALUES = 2**21
"""The most values held on the device before they are copied out."""
_CHUNK_STEPS = 200
"""The most steps between two reports of progress, thinning aside."""

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Schedule:
    """The number of warm-up steps to skip, of draws to keep, and of steps for each draw."""

    num_skipped: int
    num_draws: int
    thinning: int


def collect(
    key: Key,
    target: Target,
    kernel: Kernel[S, Any],
    state: S,
    schedule: Schedule,
    sites: tuple[str, ...],
    to_site: Callable[[str, Array], Array],
    report: Callable[[int], object],
) -> tuple[Arrays, Arrays]:
    """Return the draws of `sites` and the kernel's statistics, all shaped (chain, draw, ...).

    `to_site` turns a layer's flat values into its site's. `report` is called with the number of
    steps taken since its last call.
    """
    per_draw = sum(math.prod(state.values[name].shape) for name in sites)
    longest = max(1, min(_CHUNK_VALUES // max(per_draw, 1), _CHUNK_STEPS // schedule.thinning))
    length, is_thinned = min(longest, schedule.num_draws), schedule.thinning > 1

    def take(count: int, skipped: int, tune: bool) -> Any:
        """Advance the chains by `count` draws, and return that chunk.

        Warm-up and all the chunks run one program, since compiling is most of a short run.
        """
        nonlocal key, state
        options = length, count, skipped if is_thinned else None, tune
        (key, state), chunk = _draw(key, target, kernel, state, sites, *options)
        return chunk

    for done in range(0, schedule.num_skipped, _CHUNK_STEPS):
        count = min(_CHUNK_STEPS, schedule.num_skipped - done)
        _, info = take(1, count - 1, True) if is_thinned else take(count, 0, True)
        target.ops.to_numpy(info["lp"])  # wait, so that progress is true
        report(count)

    draws: Arrays = {}
    stats: Arrays = {}
    for done in range(0, schedule.num_draws, length):
        count = min(length, schedule.num_draws - done)
        values, info = take(count, schedule.thinning - 1, False)
        for name, chunk in values.items():
            dtype = DISCRETE_DTYPE if target[name].family.is_discrete else None
            _store(draws, name, to_site(name, chunk), done, schedule.num_draws, dtype)
        for name, chunk in info.items():
            _store(stats, name, chunk, done, schedule.num_draws, None)
        report(count * schedule.thinning)
    return {name: draws[name] for name in sites}, stats


@compiled("kernel", "sites", "length")
def _draw(
    key: Key,
    target: Target,
    kernel: Kernel[S, Any],
    state: S,
    sites: tuple[str, ...],
    length: int,
    count: Any,
    skipped: Any,
    tune: Tune,
) -> tuple[tuple[Key, S], Any]:
    """Take `count` draws, each after `skipped` steps that compute no statistics."""
    ops = backend(key)

    def narrowed(name: str, x: Array) -> Array:
        dtype = target[name].family.compact_dtype
        return x if dtype is None else ops.xp.astype(x, getattr(ops.xp, dtype))

    def draw(carry: tuple[Key, S]) -> tuple[tuple[Key, S], Any]:
        key, state = carry
        if skipped is not None:
            key, state = advance(key, target, kernel, state, skipped, tune)
        key, step_key = ops.split(key)
        state, info = stepped(step_key, target, kernel, state, tune)
        lp = info["lp"].reshape((len(info["lp"]), -1)).sum(-1)  # over the rows
        values = {name: narrowed(name, state.values[name]) for name in sites}
        return (key, state), (values, {**info, "lp": lp})

    return ops.scan(draw, (key, state), length, count)


def _store(into: Arrays, name: str, chunk: Array, done: int, num_draws: int, dtype: Any) -> None:
    """Copy a chunk shaped (draw, chain, ...) into `into[name]`, after the `done` earlier draws."""
    block = backend(chunk).to_numpy(chunk)[: num_draws - done].swapaxes(0, 1)
    if name not in into:
        into[name] = np.empty((len(block), num_draws, *block.shape[2:]), dtype or block.dtype)
    into[name][:, done : done + block.shape[1]] = block
