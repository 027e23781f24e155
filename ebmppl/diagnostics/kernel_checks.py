"""Checks of a kernel's own statistics. Each knows its kernel by the statistics that it finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from ebmppl.diagnostics.problems import Problem

Stats: TypeAlias = Mapping[str, np.ndarray]
Findings: TypeAlias = Iterator[Problem | str]
"""The problems and notes that a check finds. A string is a note: worth knowing, but no fault."""

_MIN_SWAP_RATE, _MIN_TRANSITION_RATE, _MIN_JUMP_RATE = 0.2, 0.05, 0.01
_MIN_ROUND_TRIPS = 100
_MAX_AUXILIARY_CORRELATION, _MAX_NOISY_CORRELATION = 0.03, 0.15
"""Noisy steps are short, so auxiliary rows that lag do less harm to them."""
_MAX_VARIANCE_ERROR = 0.1
_MAX_UNTESTED_REJECTION = 0.02
"""At this rate, the variance of a Normal comes out 10% too large along its narrowest direction."""
_MAX_MOMENT_ERROR = 0.5
"""The largest moment error allowed to herding, in units of 1/√T.

It is the most that the mean of independent 0/1 draws would typically be off by.
"""


def is_herding(stats: Stats) -> bool:
    return "moment_error" in stats


def is_proposed(site: str, draws: np.ndarray, stats: Stats) -> bool:
    """Whether a site is updated by proposals, which can be rejected."""
    informed = {f"acceptance_gwg_{site}", f"acceptance_langevin_{site}"}
    walks = {"acceptance_hmc", "acceptance_mala", "acceptance_exchange"}
    return bool((informed | walks if draws.dtype.kind == "f" else informed) & stats.keys())


def findings(stats: Stats, is_nested: bool) -> Findings:
    """Run every check whose statistics are in `stats`."""
    if "swap_rate" in stats:
        yield from _ladder(stats, is_nested)
    if "transition_rate" in stats:
        yield from _transitions(stats["transition_rate"].mean())
    if "jump_rate" in stats:
        yield from _jumps(stats["jump_rate"])
    if is_herding(stats):
        yield from _herding(stats)
    if "auxiliary_correlation" in stats:
        yield from _exchange(stats)
    if "untested_rejection" in stats:
        yield from _unadjusted(stats["untested_rejection"].mean())
    if "fast_weight" in stats:
        yield (
            "FastWeights doesn't leave the model's distribution invariant. These draws tour its "
            "modes, but are no guide to their probabilities."
        )
    if "denoising_change" in stats:
        yield "DenoisingChain samples what the auto-encoder learned, and not the decoder model."
    for name, is_spoiled in stats.items():
        if name.startswith("rounded_off_") and is_spoiled.any():
            yield Problem(
                "rounding",
                f"{is_spoiled.sum()} exact draws of {name.removeprefix('rounded_off_')!r} were "
                "spoiled by rounding and dropped, because its units are so nearly collinear.",
                "Centre and scale the predictors and the data, or use float64.",
            )
    if count := np.sum(stats.get("diverging", 0)):
        yield Problem(
            "divergences",
            f"{count} HMC steps diverged, so some region of the model may be out of reach.",
            "Raise num_warmup, or reparametrize the model so that its scale varies less.",
        )


def mean_by_rung(x: np.ndarray) -> np.ndarray:
    """Average over all but the last axis, which runs along the ladder."""
    return x.reshape((-1, x.shape[-1])).mean(0, dtype=np.float64)


def _ladder(stats: Stats, is_nested: bool) -> Findings:
    """Check the swap rates and round trips of parallel tempering."""
    rates, betas = mean_by_rung(stats["swap_rate"]), mean_by_rung(stats["beta"])
    barrier, trips = (1 - rates).sum(), stats["round_trips"][:, -1]
    yield (
        f"Tempering: swap rates from {rates.min():.2f} to {rates.max():.2f}, a barrier of "
        f"{barrier:.1f}, and {trips.sum()} round trips."
    )
    if rates.min() < _MIN_SWAP_RATE:
        gap, is_uneven = int(rates.argmin()), rates.min() < rates.mean() / 2
        more = f"Raise num_temperatures to {max(2 * len(betas), round(2 * barrier))}."
        yield Problem(
            "bottleneck",
            f"Only {rates.min():.1%} of the swaps between β = {betas[gap]:.3g} and "
            f"{betas[gap + 1]:.3g} succeed.",
            f"Raise num_warmup, and let the ladder tune itself. {more}" if is_uneven else more,
        )
    if not is_nested and trips.sum() < max(_MIN_ROUND_TRIPS, trips.size):
        yield Problem(
            "round_trips",
            f"Replicas made only {trips.sum()} round trips from hot to cold and back, in "
            f"{len(trips)} chains, so little that was found when hot has reached the draws.",
            "Raise num_samples. If swap rates are fine and trips stay rare, the model has a sharp "
            "phase transition, which tempering can't cross.",
        )


def _transitions(rate: float) -> Findings:
    """Check the acceptance rate of tempered transitions."""
    yield f"Tempering: {rate:.1%} of the transitions were accepted."
    if rate < _MIN_TRANSITION_RATE:
        finding = f"Only {rate:.1%} of the tempered transitions were accepted."
        yield Problem("transitions", finding, "Double num_temperatures, or use ParallelTempering.")


def _unadjusted(rate: float) -> Findings:
    """Check that unadjusted Langevin steps are short enough to add little bias."""
    found = f"a Metropolis test would have rejected {rate:.1%} of them"
    yield f"Langevin took unadjusted steps, which are approximate: {found}."
    if not rate <= _MAX_UNTESTED_REJECTION:
        finding = f"The unadjusted steps are long enough to bias the draws: {found}."
        yield Problem("approximate", finding, "Lower Langevin's step_size, or pass adjusted=True.")


def _jumps(rates: np.ndarray) -> Findings:
    """Check that chains have jumped between modes."""
    yield f"Jumps: {rates.mean():.1%} were accepted."
    if rates.mean() < _MIN_JUMP_RATE:
        finding = f"Only {rates.mean():.2%} of the jumps between modes were accepted."
        yield Problem("jumps", finding, "Give ModeJumps data, or raise its num_temperatures.")


def _exchange(stats: Stats) -> Findings:
    """Check that the auxiliary rows forget their past, and that noisy steps add little spread."""
    is_noisy, correlations = "variance_ratio" in stats, stats["auxiliary_correlation"]
    if not is_noisy:
        yield f"Exchange: {stats['acceptance_exchange'].mean():.1%} of the proposals were accepted."
    mean, stderr = _mean_and_stderr(correlations)
    limit = _MAX_NOISY_CORRELATION if is_noisy else _MAX_AUXILIARY_CORRELATION
    steps = f" above {stats['auxiliary_steps'].max():.0f}" if "auxiliary_steps" in stats else ""
    advice = f"Raise Exchange's num_steps{steps}, or give it a tempered kernel."
    if np.isnan(mean):
        finding = "The auxiliary rows never differed, so it is unknown whether they mix."
        yield Problem("auxiliary_draws", finding, advice)
    elif mean > limit + 3 * stderr:
        yield Problem(
            "auxiliary_draws",
            f"The auxiliary rows have a correlation of {mean:.2f} with their own past, so they are "
            "no fresh draws from the model, and the posterior may be too wide.",
            advice,
        )
    if is_noisy:
        ratio, stderr = _mean_and_stderr(stats["variance_ratio"])
        found = f"the variance of the draws is {ratio:.3f} ± {stderr:.3f} times the posterior's"
        found = "their error couldn't be measured" if np.isnan(ratio) else found
        yield f"Exchange took noisy steps, which are approximate: {found}."
        if abs(ratio - 1) > _MAX_VARIANCE_ERROR + 2 * stderr:
            finding = f"The noisy steps are too long for this posterior: {found}."
            yield Problem("approximate", finding, "Halve Exchange's step_size, or pass exact=True.")


def _mean_and_stderr(x: np.ndarray) -> tuple[float, float]:
    """The mean of a statistic where it is a number, with its error from batches of each chain."""
    batches = [b for chain in x for b in np.array_split(chain, 5) if np.isfinite(b).any()]
    means = [b[np.isfinite(b)].mean(dtype=float) for b in batches]
    return (np.mean(means), np.std(means) / len(means) ** 0.5) if means else (np.nan, np.nan)


def _herding(stats: Stats) -> Findings:
    """Check that herding's moments converge to the data's."""
    errors, margins, scores = stats["moment_error"], stats["score_margin"], stats["lp"]
    error, count = float(errors[:, -1].max()), errors.shape[1]
    yield (
        "Herding is deterministic, and doesn't leave the model's distribution invariant, so R-hat "
        f"and ESS mean nothing here. The largest moment error is {error:.2g}."
    )
    if stats["herded"].max() > count + 1:
        finding = "The draws are only some of the herded states, so that error isn't theirs."
        yield Problem("thinned", finding, "Keep every draw, from the end of warm-up on.")
    if error > _MAX_MOMENT_ERROR / np.sqrt(count):
        yield Problem(
            "moment_error",
            f"After {count} draws the moments are off by {error:.2g}, no better than independent "
            "draws would be.",
            "Raise num_samples and num_warmup, or step_size if the model's weights are large.",
        )
    if short := int((margins < -1e-3 * (1 + np.abs(scores).max())).sum()):
        yield Problem(
            "score_margin",
            f"{short} states scored below the data's mean, so the moments need not converge.",
            "The weights have outgrown their precision: lower step_size, or use float64.",
        )
