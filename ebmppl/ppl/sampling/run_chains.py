"""Run many chains as one batch."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ebmppl.arrays import ProcessGroup, tree_map
from ebmppl.density.target import Values
from ebmppl.diagnostics.conversion import from_arrays
from ebmppl.diagnostics.nested import are_many_and_short, check_superchains, superchain_ids
from ebmppl.errors import check_count
from ebmppl.kernels.base import compiled_first_values
from ebmppl.kernels.collect import Schedule, collect
from ebmppl.ppl.data.limits import check_room
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, make_key
from ebmppl.ppl.host.settings import settings_of
from ebmppl.ppl.sampling.base import BoundKernel, check_free_sites, check_kernel, flat_start
from ebmppl.ppl.tracing.agreement import check_same_model
from ebmppl.ppl.tracing.assembly import TracedModel

_NUM_SUPERCHAINS = 16


@on_its_device
def run_chains(
    host: Host,
    kernel: BoundKernel,
    *args: Any,
    num_chains: int = 100,
    num_warmup: int = 500,
    num_samples: int = 1000,
    thinning: int = 1,
    sites: Sequence[str] | None = None,
    init_values: Mapping[str, Any] | None = None,
    num_superchains: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: Any = None,
    progress_bar: bool = True,
    device: Any = None,
    distributed: bool = False,
) -> Any:
    """Run all chains as one batch, and return their draws in ArviZ's own container.

    `posterior[site]` is shaped (chain, draw, ...), in int32 for a discrete site.
    `sample_stats["lp"]` holds the unnormalized log density, beside the kernel's own statistics.

    Args:
        kernel: a kernel such as `BlockGibbs(model)`.
        *args: arguments for the model. Sites that they observe stay clamped.
        num_chains: the number of independent chains.
        num_warmup: steps to discard first, during which the kernel tunes itself.
        num_samples: steps to take after those; `num_samples // thinning` draws are kept.
        thinning: steps from one kept draw to the next.
        sites: the sites to keep; by default every free one.
        init_values: starting values by site, one for each chain or one for all. Sites left out
            are drawn given these. By default, discrete sites start uniformly at random.
        num_superchains: the number of distinct starts, each shared by consecutive chains, as nested
            R-hat needs; `init_values` then has one for each. By default, 16 for 64 or more chains
            of under 100 draws that start at random, and otherwise every chain has its own.
        model_kwargs: keyword arguments for the model.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        progress_bar: whether to show one.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
        distributed: whether to split the chains among the processes. All of them make this call,
            and all get every draw.
    """
    check_kernel(host, kernel)
    num_chains, thinning = check_count("num_chains", num_chains), check_count("thinning", thinning)
    num_warmup = check_count("num_warmup", num_warmup, minimum=0)
    num_samples = check_count("num_samples", num_samples)
    if num_samples < thinning:
        raise ValueError(
            f"num_samples is {num_samples} and thinning is {thinning}, so no draw would be kept. "
            "num_samples counts steps, before thinning: raise it."
        )
    kernel.check_thinning(thinning)
    schedule = Schedule(num_warmup + num_samples % thinning, num_samples // thinning, thinning)
    is_random = init_values is None and kernel.core.is_invariant
    num_starts = _num_starts(num_superchains, num_chains, schedule.num_draws, is_random)
    processes = ProcessGroup.of(host.ops, distributed)
    share = processes.share(num_chains, "num_chains")
    shared_key, start_key, key = host.ops.split(processes.shared_key(make_key(host, seed)), 3)
    traced = _read_model(kernel, args, dict(model_kwargs or {}))
    target, data = traced.target, kernel.side_input(traced)
    sites = target.names if sites is None else [sites] if isinstance(sites, str) else sites
    check_free_sites("sites", sites, traced)
    if not sites:
        raise ValueError("sites is empty, so nothing would be kept. Name at least one site.")
    counts = num_chains, num_starts, num_warmup, num_samples, thinning
    alike = {"numbers": counts, "sites": sites, "kernel": settings_of("kernel", kernel.core)}
    check_same_model(processes, traced, **alike)
    _check_room(traced, sites, num_chains, schedule.num_draws)
    given = flat_start(init_values, traced, (num_starts,))
    if num_starts < num_chains:
        _check_distinct(given, traced)
        starts = compiled_first_values(shared_key, target, (num_starts, *traced.rows), given)
        given = {
            n: host.ops.take(x, superchain_ids(num_chains, num_starts), 0)
            for n, x in starts.items()
        }

    started, given = time.perf_counter(), given or kernel.default_start(data, (num_chains,))
    if processes.size > 1:
        given = {n: x[share] if x.ndim == len(traced.rows) + 2 else x for n, x in given.items()}
        start_key, key = host.ops.split(processes.own_key(key))
    state = kernel.start_chains(start_key, traced, data, (share.stop - share.start,), given)
    steps, is_shown = num_warmup + num_samples, progress_bar and processes.leads
    with tqdm(total=steps, desc="sample", unit="step", disable=not is_shown) as bar:
        draws, stats = collect(
            key,
            target,
            kernel.core,
            state,
            schedule,
            tuple(sites),
            traced.to_site,
            bar.update,
        )
    if processes.size > 1:
        draws, stats = tree_map(
            lambda *parts: np.concatenate(parts), *processes.gathered((draws, stats))
        )
    attrs: dict[str, Any] = {"num_superchains": num_starts} if num_starts < num_chains else {}
    attrs["sampling_time"] = time.perf_counter() - started
    return from_arrays(draws, stats, columns=traced.trace.columns, **attrs)


def _read_model(kernel: BoundKernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedModel:
    try:
        return kernel.read_model((args, kwargs))
    except Exception as error:
        if isinstance(error, TypeError) or any(isinstance(x, dict | tuple | int) for x in args):
            error.add_note(
                "run_chains(kernel, *args) calls model(*args), so a covariate goes as in "
                "run_chains(kernel, None, x), or in model_kwargs. Options go by keyword."
            )
        raise


def _check_room(traced: TracedModel, sites: Sequence[str], chains: int, draws: int) -> None:
    target, rows = traced.target, math.prod(traced.rows)
    width = target.offset.dtype.itemsize
    check_room(
        chains * draws * (rows * sum(target[name].size for name in sites) + 1) * width,
        f"{chains} chains of {draws} draws",
        "Keep fewer with thinning or sites, or run a part at a time from init_values.",
    )


def _num_starts(num_superchains: Any, num_chains: int, num_draws: int, is_random: bool) -> int:
    """The number of distinct starts: one for each superchain, or else for each chain."""
    if num_superchains is not None:
        return check_superchains(num_superchains, num_chains)
    return (
        _NUM_SUPERCHAINS if is_random and are_many_and_short(num_chains, num_draws) else num_chains
    )


def _check_distinct(given: Values, traced: TracedModel) -> None:
    """Refuse initial values that give every superchain the same start."""
    ndim, ops = len(traced.rows) + 2, traced.target.ops
    if given and not any(
        x.ndim == ndim and np.ptp(ops.to_numpy(x), 0).any() for x in given.values()
    ):
        raise ValueError(
            "Every superchain would have the same start, so nested R-hat could never fail. Give "
            "init_values a different value for each superchain, or leave it out."
        )
