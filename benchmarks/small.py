"""A 16x24 RBM, where Python's calls and compilation are all of the cost, beside scikit-learn."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import common
import numpy as np

ROWS = (np.random.default_rng(0).random((2000, 16)) < 0.3).astype(np.float32)
QUIET = {"seed": 0, "progress_bar": False}

Work = Callable[[int], object]


def ours(host: str) -> tuple[Work, Work]:
    """Two functions: one runs a number of updates, and one a number of sweeps of 10 chains."""
    ebm, models = common.host(host), []

    def train(steps: int) -> None:
        options = {"num_epochs": steps // 100, "batch_size": 20, **QUIET}
        models.append(ebm.fit(ebm.models.RBM(16, 24), ROWS, **options).model)

    return train, lambda steps: common.stepper(ebm, ebm.BlockGibbs(models[0]), 10, 10)(steps)


def scikit_learn() -> tuple[Work, Work]:
    from sklearn.neural_network import BernoulliRBM

    rbm = BernoulliRBM(24, batch_size=20, random_state=0)

    def sample(steps: int) -> None:
        v = ROWS[:10]
        for _ in range(steps):
            v = rbm.gibbs(v)

    return lambda steps: rbm.set_params(n_iter=steps // 100).fit(ROWS), sample


def seconds(work: Work, steps: int) -> float:
    started = time.perf_counter()
    work(steps)
    return time.perf_counter() - started


def microseconds(work: Work, few: int, more: int) -> float:
    """The microseconds that each further step adds to a call, at the best of three tries."""
    short, long = (min(seconds(work, steps) for _ in range(3)) for steps in (few, few + more))
    return 1e6 * (long - short) / more


def row(library: str) -> tuple[str, ...]:
    """Time one library's import, first calls and steps. Run it in a fresh process."""
    started, scale = time.perf_counter(), 1 if library == "pyro" else 10
    train, sample = ours(library) if library in common.HOSTS else scikit_learn()
    firsts = time.perf_counter() - started, seconds(train, 100), seconds(sample, 1000)
    steps = microseconds(train, 100, 1000 * scale), microseconds(sample, 1000, 10_000 * scale)
    return library, *(f"{x:.1f}" for x in firsts), *(f"{x:.0f}" for x in steps)


def main() -> None:
    common.parser(__doc__, needs_data=False).parse_args()
    header = ["Library", "Import, s", "First 100 updates, s", "First 1,000 sweeps, s"]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = pool.map(row, [*common.HOSTS, "scikit-learn"])
        common.print_table([*header, "An update, µs", "A sweep, µs"], rows)


if __name__ == "__main__":
    main()
