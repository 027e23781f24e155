"""Choose between an exact sum and AIS, run it, and say how far the answer can be trusted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ebmppl.arrays import Array, Key, ProcessGroup, backend, compiled
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.families import Moments
from ebmppl.density.paths import Geometric, Polyline, TemperingPath
from ebmppl.density.references import matched_reference
from ebmppl.density.target import Target
from ebmppl.errors import check_count, warn
from ebmppl.partition import ais
from ebmppl.partition.estimate import Estimate

_MIN_EFFECTIVE_SHARE = 0.1
_MIN_EFFECTIVE_RUNS = 10
_MAX_PILOT_CHAINS = 1000
_MAX_STATE_VALUES = 2**22
"""The most unit values in one batch of AIS runs, where rows can be taken a few at a time."""

DataSummary = Callable[[], tuple[Batch, dict[str, Moments]]]
"""A function that returns some rows of the data, and the visible layers' moments over all rows."""

_exact_log_mass = compiled()(exact.log_mass)


@dataclass(frozen=True)
class Settings:
    """The settings for estimating a log mass: the method, key, effort and processes."""

    method: str
    key: Key
    num_chains: int
    num_temperatures: int
    progress_bar: bool
    processes: ProcessGroup
    """The process group that shares the chains."""

    def __post_init__(self) -> None:
        check_count("num_chains", self.num_chains, minimum=2)
        check_count("num_temperatures", self.num_temperatures, minimum=2)

    @property
    def own_chains(self) -> slice:
        """The chains that this process runs."""
        return self.processes.share(int(self.num_chains), "num_chains")

    def is_exact(self, target: Target) -> bool:
        """Whether `target` will be summed exactly. Raises if that is asked for, but too costly."""
        if self.method == "exact":
            exact.check_feasible(target, "An exact log Z", 'Use method="ais".')
        return self.method in ("auto", "exact") and exact.plan(target).is_feasible


def estimate_log_mass(
    blocks: Iterable[Target],
    settings: Settings,
    data: DataSummary | None = None,
    snapshots: Sequence[Target] = (),
) -> Estimate:
    """Estimate the log mass of one model, or of one for each row, in consecutive `blocks` of rows.

    Annealing passes through the targets of `snapshots`, if there are any.
    """
    first = next(blocks := iter(blocks))
    ops, like, blocks = first.ops, first.offset, itertools.chain([first], blocks)
    if not first.layers or settings.is_exact(first):
        log_masses = _joined([ops.to_numpy(_exact_log_mass(block)) for block in blocks])
        return summarized(log_masses, 0.0, "exact", like)

    def reference(key: Key, target: Target) -> Target:
        if data is None or target.names != data()[0].model.names:
            shape = (min(int(settings.num_chains), _MAX_PILOT_CHAINS), *target.batch_shape)
            return matched_reference(target, ais.pilot_moments(key, target, shape))
        batch, visible = data()
        return matched_reference(
            target, visible | ais.pilot_moments(key, batch.posterior, batch.rows)
        )

    def path(key: Key, target: Target) -> TemperingPath:
        if snapshots:
            return Polyline.through([*snapshots, target])
        return Geometric(reference(key, target), target)

    betas = np.linspace(0, 1, settings.num_temperatures)
    if settings.method == "raise":
        return _reversed(first, settings, path, betas, data)
    log_masses, stderrs, effective = annealed(blocks, settings, path, betas)
    _warn_if_uneven(int(settings.num_chains), float(effective.min()))
    return summarized(log_masses, stderrs, "ais", like)


def _reversed(
    target: Target,
    settings: Settings,
    path: Callable[[Key, Target], TemperingPath],
    betas: np.ndarray,
    data: DataSummary | None,
) -> Estimate:
    """Reverse AIS (Burda, Grosse and Salakhutdinov 2015): melt rows of the data, one run each.

    Each weight is unbiased for a row's probability under the annealing chain, over its unnormalized
    one. So the mean of their logs tends to put log Z high.
    """
    if data is None or data()[0].known:
        raise ValueError(
            "Reverse AIS starts from whole rows of the data, and needs one log Z for all of them. "
            'Pass data that have no covariates or missing values, or use method="ais".'
        )
    ops, batch, processes = target.ops, data()[0], settings.processes
    pilot_key, start_key, key = ops.split(processes.own_key(settings.key), 3)
    rows = (np.arange(settings.num_chains) * batch.rows[0] // settings.num_chains)[
        settings.own_chains
    ]
    count = len(rows)
    visible = {name: ops.take(x, rows, axis=0) for name, x in batch.visible.items()}
    posterior = batch.model.given(visible)
    start = visible | (ais.pilot(start_key, posterior, (count,)).values if posterior.layers else {})
    with _progress(len(betas), settings) as bar:
        ladder = np.append(1, betas[::-1])  # a first step at the target itself
        log = ais.anneal(key, path(pilot_key, target), count, ladder, bar.update, start).log
    log = np.concatenate(processes.gathered(log))
    return summarized(-log.mean(0), log.std(ddof=1) / len(log) ** 0.5, "raise", target.offset)


def _progress(num_steps: int, settings: Settings) -> Any:
    is_shown = settings.progress_bar and settings.processes.leads
    return tqdm(total=num_steps, desc="anneal", unit="step", disable=not is_shown)


def summarized(
    log_masses: np.ndarray, stderrs: Any, method: str, like: Array, is_bound: bool = False
) -> Estimate:
    """Build an `Estimate` from the log masses of independent rows, or from one for all of them."""
    stderr = float(np.linalg.norm(stderrs)) / log_masses.size
    per_row = backend(like).asarray(log_masses, like) if log_masses.ndim else None
    return Estimate(float(log_masses.mean(dtype=np.float64)), stderr, method, is_bound, per_row)


def annealed(
    blocks: Iterable[Target],
    settings: Settings,
    path: Callable[[Key, Target], TemperingPath],
    betas: np.ndarray,
) -> list[np.ndarray]:
    """Run AIS on each of the `blocks`, along its own `path`.

    Returns the log masses, their standard errors, and the effective numbers of runs.
    """
    processes, share, found = settings.processes, settings.own_chains, []
    key, num_chains = processes.own_key(settings.key), share.stop - share.start
    with _progress(0, settings) as bar:
        for target in (x for block in blocks for x in _parts(block, int(settings.num_chains))):
            bar.total += len(betas) - 1
            key, pilot_key, run_key = backend(key).split(key, 3)
            own = ais.anneal(run_key, path(pilot_key, target), num_chains, betas, bar.update)
            weights = ais.Weights(np.concatenate(processes.gathered(own.log)))
            found.append((weights.log_mean, weights.stderr, weights.effective_size))
    return [_joined(parts) for parts in zip(*found, strict=True)]


def _parts(target: Target, num_chains: int) -> Iterator[Target]:
    """Split a target by rows, where it can be, so that each part's runs fit in memory."""
    if len(target.batch_shape) != 1 or target.remainder is not None:
        yield target
        return
    step = max(1, _MAX_STATE_VALUES // (num_chains * target.size))
    for first in range(0, target.batch_shape[0], step):
        yield target.rows(slice(first, first + step))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _warn_if_uneven(num_chains: int, effective: float) -> None:
    """Warn if a few runs hold most of the importance weight."""
    if effective < max(_MIN_EFFECTIVE_SHARE * num_chains, min(_MIN_EFFECTIVE_RUNS, num_chains / 2)):
        warn(
            f"A few AIS weights dominate: the {num_chains} runs count for only {effective:.1f} of "
            "equal weight. log Z may be too low, and a likelihood too high, by more than the "
            "standard error says. Raise num_temperatures."
        )
