"""A table that compares runs side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmppl.diagnostics.conversion import container_of
from ebmppl.diagnostics.report import diagnose
from ebmppl.errors import check_positive, quoted


def compare_runs(runs: Mapping[str, Any], *, seconds: Mapping[str, float] | None = None) -> Any:
    """Compare runs in a pandas `DataFrame`, with a row for each and its smallest ESS per second.

    The smallest ESS and the largest R-hat are over everything that `diagnose` looks at. A run with
    problems has an unreliable ESS too, so read the last two columns first.

    Args:
        runs: by name, the results of `run_chains`, or anything that `to_arviz` takes.
        seconds: how long each took. `run_chains` records that, with warm-up included, and on
            NumPyro, compilation in the first run of each shape. The hosts' `MCMC` does not.
    """
    import pandas

    if not isinstance(runs, Mapping) or not runs:
        raise TypeError("runs must be a dict of runs by name, such as {'gibbs': draws}.")
    if unknown := (seconds or {}).keys() - runs.keys():
        raise ValueError(
            f"seconds names {quoted(sorted(unknown))}, but the runs are {quoted(runs)}."
        )
    times = {name: check_positive("seconds", x) for name, x in (seconds or {}).items()}
    return pandas.DataFrame(
        [_row(container_of(x), times.get(n)) for n, x in runs.items()], list(runs)
    )


def _row(container: Any, seconds: float | None) -> dict[str, Any]:
    """One run's row of the table."""
    report, seconds = diagnose(container), seconds or container.posterior.attrs.get("sampling_time")

    def extreme(pick: np.ufunc, statistics: dict[str, np.ndarray]) -> float:
        return float(pick.reduce(np.concatenate([[np.nan], *map(np.ravel, statistics.values())])))

    ess = extreme(np.fmin, report.ess)
    return {
        "draws": report.num_chains * report.num_draws,
        "seconds": seconds or np.nan,
        "max_r_hat": extreme(np.fmax, report.r_hat),
        "min_ess": ess,
        "ess_per_second": ess / (seconds or np.nan),
        "ok": report.ok,
        "problems": ", ".join(problem.kind for problem in report.problems),
    }
