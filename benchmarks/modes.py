"""Sample an RBM with well-separated modes by each kernel, at the kernel's default settings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import common
import numpy as np
from scipy import special

import ebmppl

NUM_CHAINS, THINNING = 8, 10
STEPS = {"BlockGibbs": 40_000, "ParallelTempering": 40_000, "TemperedTransitions": 6000}


def exact_marginals(params: dict[str, np.ndarray]) -> np.ndarray:
    h = np.array(list(itertools.product([0, 1], repeat=len(params["c"]))), float)
    fields = h @ params["W"].T + params["b"]
    probs = special.softmax(h @ params["c"] + np.logaddexp(0, fields).sum(1))
    return probs @ np.concatenate([special.expit(fields), h], axis=1)


def rows(host: str, params: dict[str, np.ndarray]) -> Iterator[tuple[object, ...]]:
    ebm = common.host(host)
    gibbs = ebm.BlockGibbs(common.bound_rbm(ebm, params))
    for kernel in (gibbs, ebm.ParallelTempering(gibbs), ebm.TemperedTransitions(gibbs)):
        name = type(kernel).__name__
        options = {"num_chains": NUM_CHAINS, "thinning": THINNING, "seed": 0, "progress_bar": False}
        ebm.run_chains(kernel, num_warmup=1, num_samples=200, **options)  # compiles
        draws = ebm.run_chains(kernel, num_samples=STEPS[name], **options)
        means = np.concatenate([draws.posterior[site].values.mean((0, 1)) for site in "vh"])
        row = ebmppl.compare_runs({name: draws}).loc[name]
        error = abs(means - exact_marginals(params)).max()
        yield (
            host,
            name,
            STEPS[name],
            f"{error:.3f}",
            f"{row.ess_per_second:.0f}",
            row.problems or "ok",
        )


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--hosts", nargs="*", default=common.HOSTS)
    args = options.parse_args()
    params = common.load_rbm(args.data / "rbm_modes_48x6.npz")
    header = ["Host", "Kernel", "Steps", "Largest error", "Smallest ESS a second", "diagnose"]
    common.print_table(header, (row for host in args.hosts for row in rows(host, params)))


if __name__ == "__main__":
    main()
