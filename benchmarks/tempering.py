"""What tempering costs and buys on the CD25(500) RBM, and the time that `diagnose` takes."""

from __future__ import annotations

import time
from collections.abc import Iterator

import common
import numpy as np

import ebmppl

NUM_TEMPERATURES, NUM_CHAINS = 16, 25


def step_costs(params: dict[str, np.ndarray]) -> Iterator[tuple[str, ...]]:
    for host in common.HOSTS:
        ebm = common.host(host)
        gibbs = ebm.BlockGibbs(common.bound_rbm(ebm, params))
        tempered = ebm.ParallelTempering(gibbs, NUM_TEMPERATURES)
        runs = {
            "plain": (common.stepper(ebm, gibbs, NUM_TEMPERATURES * NUM_CHAINS, 20), 200),
            "tempered": (common.stepper(ebm, tempered, NUM_CHAINS, 20), 200),
        }
        plain, hot = common.milliseconds(runs, num_rounds=3).values()
        yield host, f"{plain:.2f}", f"{hot:.2f}", f"{hot / plain:.2f}"


def efficiencies(params: dict[str, np.ndarray]) -> Iterator[tuple[object, ...]]:
    """Compare Gibbs and tempering by ESS a second. Both step 128 rows at a time, equally often."""
    ebm = common.host("numpyro")
    gibbs = ebm.BlockGibbs(common.bound_rbm(ebm, params))
    options = {"num_warmup": 2000, "num_samples": 10_000, "thinning": 10, "progress_bar": False}
    for kernel, num_chains in ((gibbs, 128), (ebm.ParallelTempering(gibbs, 32), 4)):
        draws = ebm.run_chains(kernel, num_chains=num_chains, **options)
        started, report = time.perf_counter(), ebmppl.diagnose(draws)
        judging, seconds = time.perf_counter() - started, draws.posterior.attrs["sampling_time"]
        sizes = np.nanmin(report.ess["slowest projections"]), np.nanmedian(report.ess["h"])
        problems = ", ".join(problem.kind for problem in report.problems) or "ok"
        speeds = (f"{size / seconds:.1f}" for size in sizes)
        yield type(kernel).__name__, num_chains, *speeds, problems, f"{judging:.1f}"


def main() -> None:
    params = common.published_rbm(common.parser(__doc__).parse_args().data)
    common.print_table(["Host", "Plain ms", "Tempered ms", "Ratio"], step_costs(params))
    header = ["Kernel", "Chains", "Slowest ESS a second", "Median", "diagnose", "Its seconds"]
    common.print_table(header, efficiencies(params))


if __name__ == "__main__":
    main()
