"""Whether to believe a run."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.diagnostics.conversion import arrays_of
from ebmppl.diagnostics.statistics import UnitStatistics, unit_statistics
from ebmppl.errors import quoted

_MAX_R_HAT, _MIN_ESS = 1.01, 400
"""The thresholds of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""
_FALSE_ALARM_RATE = 0.001
_MIN_DRAWS = 8
_LP = "log density"


@dataclass(frozen=True)
class Problem:
    """One reason not to trust a run.

    Attributes:
        kind: "frozen", "r_hat", "ess", "too_few_draws", "one_chain", "not_finite" or
            "divergences".
        finding: what was seen.
        advice: the next thing to try.
    """

    kind: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


@dataclass(frozen=True, eq=False)
class Report:
    """The verdict on a run. Print it for a table.

    Attributes:
        problems: every reason found not to trust the run.
        r_hat: each unit's R-hat by site, and that of the "log density". It is NaN for a unit that
            never changes.
        ess: each unit's effective sample size, likewise.
    """

    num_chains: int
    num_draws: int
    problems: list[Problem]
    r_hat: dict[str, np.ndarray]
    ess: dict[str, np.ndarray]

    @property
    def ok(self) -> bool:
        """Whether no problem was found. No diagnostic sees a mode that no chain has visited."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "no problems found" if self.ok else "do not trust these draws"
        lines = [f"{self.num_chains} chains x {self.num_draws} draws: {verdict}"]
        if self.ess:
            width = max(map(len, self.ess))
            lines += ["", f"{'':{width}}  units  constant  max R-hat  min ESS"]
            lines += [f"{name:{width}}  {self._summary(name)}" for name in self.ess]
        for problem in self.problems:
            lines += ["", textwrap.fill(f"- {problem}", 88, subsequent_indent="  ")]
        return "\n".join(lines)

    def _summary(self, name: str) -> str:
        r_hat, ess = self.r_hat[name], self.ess[name]
        varying = ~np.isnan(ess)
        counts = f"{ess.size:5}  {ess.size - varying.sum():8}"
        if not varying.any():
            return f"{counts}  {'-':>9}  {'-':>7}"
        return f"{counts}  {np.fmax.reduce(r_hat[varying]):9.3f}  {ess[varying].min():7.0f}"


def diagnose(draws: Any) -> Report:
    """Check that chains move, agree with each other, and hold enough independent draws.

    It takes ArviZ's split R-hat and effective sample size for every unit and for the log density.
    A unit that is constant while others move is no problem: it may rightly be always off.

    Args:
        draws: the result of `run_chains`, or anything that `to_arviz` takes.
    """
    sites, stats = arrays_of(draws)
    series = {**sites, **({_LP: stats["lp"]} if "lp" in stats else {})}
    num_chains, num_draws = next(iter(sites.values())).shape[:2]
    if problems := list(_unusable(series, num_draws)):
        return Report(num_chains, num_draws, problems, {}, {})
    found = {name: unit_statistics(x) for name, x in series.items()}
    problems = [
        *_frozen(found),
        *_disagreement(found, num_chains, num_draws),
        *_too_little(found, num_chains),
        *_divergences(stats),
    ]
    r_hat = {name: s.r_hat.reshape(series[name].shape[2:]) for name, s in found.items()}
    ess = {name: s.ess.reshape(series[name].shape[2:]) for name, s in found.items()}
    return Report(num_chains, num_draws, problems, r_hat, ess)


def _unusable(series: Mapping[str, np.ndarray], num_draws: int) -> Iterator[Problem]:
    if broken := [name for name, x in series.items() if not np.isfinite(x).all()]:
        yield Problem(
            "not_finite",
            f"The draws of {quoted(broken)} hold NaN or infinity.",
            "Check the model's parameters, and that it can be normalized.",
        )
    if num_draws < _MIN_DRAWS:
        yield Problem(
            "too_few_draws",
            f"{num_draws} draws a chain are too few to judge mixing by.",
            "Keep at least 100.",
        )


def _frozen(found: Mapping[str, UnitStatistics]) -> Iterator[Problem]:
    moves = np.any([statistics.chain_moves for statistics in found.values()], axis=0)
    if not moves.all():
        yield Problem(
            "frozen",
            f"{(~moves).sum()} of {len(moves)} chains are frozen: every draw is the same.",
            "The couplings are too strong for this kernel to leave a mode, so more draws are "
            "unlikely to help. Train with a penalty on the weights, or for less long.",
        )


def _disagreement(
    found: Mapping[str, UnitStatistics], num_chains: int, num_draws: int
) -> Iterator[Problem]:
    limit = _r_hat_limit(sum(s.varying.sum() for s in found.values()), num_chains, num_draws)
    if counts := {name: n for name, s in found.items() if (n := (s.r_hat > limit).sum())}:
        worst = max(np.nanmax(found[name].r_hat) for name in counts)
        yield Problem(
            "r_hat",
            f"The chains disagree: R-hat is above {limit:.3f} for {_listed(counts)}, and reaches "
            f"{worst:.3f}.",
            "Raise num_warmup and num_samples, with thinning to save memory. If R-hat doesn't "
            "fall, the chains are stuck in different modes, and their shares of those are wrong.",
        )


def _r_hat_limit(num_units: int, num_chains: int, num_draws: int) -> float:
    """1.01, or more where independent draws would pass that by chance in one of so many units.

    For those, in m half-chains of n draws, R-hat² is about 1 + (χ²ₘ₋₁ / (m − 1) − 1) / n.
    """
    from scipy.stats import chi2

    freedom = 2 * max(num_chains, 2) - 1
    length = num_draws * min(num_chains, 2) // 4
    excess = chi2.isf(_FALSE_ALARM_RATE / max(num_units, 1), freedom) / freedom - 1
    return max(_MAX_R_HAT, float(np.sqrt(1 + excess / length)))


def _too_little(found: Mapping[str, UnitStatistics], num_chains: int) -> Iterator[Problem]:
    if counts := {name: n for name, s in found.items() if (n := (s.ess < _MIN_ESS).sum())}:
        worst = min(np.nanmin(found[name].ess) for name in counts)
        yield Problem(
            "ess",
            f"The effective sample size is below {_MIN_ESS} for {_listed(counts)}, and falls to "
            f"{worst:.0f}.",
            "Raise num_samples.",
        )
    if num_chains == 1:
        yield Problem(
            "one_chain",
            "One chain can't show that it is stuck in a mode.",
            "Run at least 4, from different starts.",
        )


def _divergences(stats: Mapping[str, np.ndarray]) -> Iterator[Problem]:
    if count := np.sum(stats.get("diverging", 0)):
        yield Problem("divergences", f"{count} HMC steps diverged.", "Lower the step size.")


def _listed(counts: Mapping[str, Any]) -> str:
    parts = [
        f"the {_LP}" if name == _LP else f"{n} of the units of {name!r}"
        for name, n in counts.items()
    ]
    return " and ".join(parts)
