"""Run many chains as one batch."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from ebmppl.arrays import ProcessGroup
from ebmppl.density.room import check_chains, check_room
from ebmppl.diagnostics.labels import Labels
from ebmppl.errors import Interrupted, check_count
from ebmppl.interrupts import CtrlC
from ebmppl.kernels.collect import Schedule
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host
from ebmppl.ppl.host.settings import settings_of
from ebmppl.ppl.language.checkpoint_folder import CheckpointFolder, locked_folder
from ebmppl.ppl.sampling import starts
from ebmppl.ppl.sampling.base import (
    BoundKernel,
    check_kernel,
)
from ebmppl.ppl.sampling.continuation import ChainRun, Earlier
from ebmppl.ppl.sampling.recording import Recording
from ebmppl.ppl.tracing.agreement import check_same_model
from ebmppl.ppl.tracing.assembly import TracedModel

_NUM_WARMUP = 500
_WRITTEN_COPIES = 3
"""The copies of the draws that are held while a checkpoint is written."""


@on_its_device
def run_chains(
    host: Host,
    kernel: BoundKernel,
    *args: Any,
    num_chains: int | None = None,
    num_warmup: int | None = None,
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
    resume: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Run all chains as one batch, and return their draws in ArviZ's own container.

    `posterior[site]` is shaped (chain, draw, ...), in int32 for a discrete site.
    `sample_stats["lp"]` holds the unnormalized log density, beside the kernel's own statistics.
    `observed_data` holds the values of any observed sites.

    Args:
        kernel: a kernel such as `BlockGibbs(model)`.
        *args: arguments for the model. Sites that they observe stay clamped.
        num_chains: the number of independent chains: those of `resume`, or else 100, or 4 for the
            shared sites of a model with over 1,000 values.
        num_warmup: steps to discard first, during which the kernel tunes itself: 500 by default.
            With `resume` there are none, unless its own warm-up was cut short.
        num_samples: steps to take after those; `num_samples // thinning` draws are kept.
        thinning: steps from one kept draw to the next.
        sites: the sites to keep; by default every free one, and every deterministic one.
        init_values: starting values by site, one for each chain or one for all. Sites left out
            are drawn given these. By default, discrete sites start uniformly at random.
        num_superchains: the number of distinct starts, each shared by consecutive chains, as nested
            R-hat needs; `init_values` then has one for each. By default, 16 for 64 or more chains
            of under 100 draws that start at random, and otherwise every chain has its own.
        model_kwargs: keyword arguments for the model.
        seed: an integer or a key. None means Pyro's global generator. On NumPyro it means 0 or,
            with `init_values`, fresh random numbers at every call.
        progress_bar: whether to show one.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
        distributed: whether to split the chains among the processes. All of them make this call,
            and all get every draw.
        resume: a result of `run_chains` for this kernel and these arguments. Its chains go on, with
            their tuning, as if they had never stopped, and only the new draws are returned. A
            `seed` other than its own sends them another way.
        checkpoint: a folder in which to keep the chains and their draws. If it holds some, the run
            goes on from there, and returns all of them. Another run's is refused.
        coords, dims: as in ArviZ: the labels along each named axis, and each site's list of axes.

    Raises:
        Interrupted: on Ctrl-C. Its `result` holds the draws so far, and can be resumed.
    """
    check_kernel(host, kernel)
    earlier = None if resume is None else Earlier.of(host, resume)
    if earlier is not None:
        earlier.check_options(num_chains, init_values, num_superchains)
    if num_warmup is None:
        num_warmup = _NUM_WARMUP if earlier is None else earlier.warmup_left
    schedule = _schedule(kernel, num_warmup, num_samples, thinning)
    traced = _read_model(kernel, *(call := (args, dict(model_kwargs or {}))))
    if num_chains is None:
        num_chains = kernel.default_num_chains(traced) if earlier is None else earlier.num_chains
    num_chains = check_count("num_chains", num_chains)
    if earlier is None:
        is_random = init_values is None and (kernel.core.is_invariant or kernel.core.is_approximate)
        num_starts = starts.count(num_superchains, num_chains, schedule.num_draws, is_random)
    else:
        num_starts = earlier.num_starts
    processes = ProcessGroup.of(host.ops, distributed)
    processes.share(num_chains, "num_chains")
    key = processes.shared_key(starts.first_key(host, seed, init_values))
    recording = Recording(kernel, traced, call, sites, Labels(coords or {}, dims or {}))
    sites = recording.sites
    counts = num_chains, num_starts, schedule, earlier and earlier.digest
    alike = {
        "numbers": counts,
        "sites": sites,
        "kernel": settings_of("kernel", kernel.running_core),
    }
    check_same_model(processes, traced, **alike)
    _check_room(traced, recording.size, num_chains, schedule.num_draws, checkpoint is not None)
    start = starts.Start.of(traced, init_values, num_chains, num_starts, seed)

    with locked_folder(checkpoint, processes) as folder:
        run = ChainRun(key, kernel, traced, start, schedule, recording, processes)
        if earlier is not None:
            run.go_on_from(earlier)
        if folder is not None:
            run.use(folder)
        is_whole = _advance(run, folder, progress_bar and processes.leads)
        result = _result(run, recording)
    if not is_whole:
        raise Interrupted(
            f"Stopped after step {run.chains.step}. This error's .result holds the draws so far. "
            "To go on, pass it as resume, or make the same call again if it has a checkpoint.",
            result,
        )
    start.note_end(run.chains.position.state.values)
    return result


def _schedule(kernel: BoundKernel, num_warmup: int, num_samples: int, thinning: int) -> Schedule:
    num_warmup = check_count("num_warmup", num_warmup, minimum=0)
    num_samples, thinning = (
        check_count("num_samples", num_samples),
        check_count("thinning", thinning),
    )
    if num_samples < thinning:
        raise ValueError(
            f"num_samples is {num_samples} and thinning is {thinning}, so no draw would be kept. "
            "num_samples counts steps, before thinning: raise it."
        )
    kernel.check_thinning(thinning)
    return Schedule(num_warmup + num_samples % thinning, num_samples // thinning, thinning)


def _advance(run: ChainRun, folder: CheckpointFolder | None, is_shown: bool) -> bool:
    """Take the chains to the end of their schedule, and return False if Ctrl-C came first."""
    chains, processes = run.chains, run.processes
    options = {"desc": "sample", "unit": "step", "disable": not is_shown}
    bar = tqdm(total=chains.schedule.num_steps, initial=chains.step, **options)
    try:
        with bar, CtrlC().deferred() as ctrl_c:
            while not chains.is_over:
                chains.advance()
                bar.update(chains.step - bar.n)
                own = ctrl_c.is_pressed, bool(folder and folder.is_due())
                must_stop, is_due = map(any, zip(*processes.gathered(own), strict=True))
                if folder and (chains.is_over or must_stop or is_due):
                    folder.write(chains.step, run.checkpoint)
                if must_stop:
                    return False
    except KeyboardInterrupt:  # a second press, which other processes won't wait for
        if processes.size > 1 or chains.position.lp is None:
            raise
        return False
    return True


def _result(run: ChainRun, recording: Recording) -> Any:
    start = run.start
    attrs: dict[str, Any] = {"sampling_time": run.seconds}
    if start.num_starts < start.num_chains:
        attrs["num_superchains"] = start.num_starts
    container = recording.container(*run.kept(), attrs)
    Earlier.attach(container, run.saved())
    return container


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


def _check_room(traced: TracedModel, size: int, chains: int, draws: int, is_written: bool) -> None:
    target, rows = traced.target, math.prod(traced.rows)
    check_chains(target, chains * rows)
    width = target.offset.dtype.itemsize * (_WRITTEN_COPIES if is_written else 1)
    check_room(
        chains * draws * (size + 1) * width,
        f"{chains} chains of {draws} draws",
        "Keep fewer with thinning or sites, or run a part at a time with resume.",
    )
