"""How well `fit` tracks log Z, and at what cost, on an MNIST RBM that is small enough to sum."""

from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np

from ebmppl.datasets import load_mnist

NUM_HIDDEN, NUM_EPOCHS, NUM_TRAIN = 18, 30, 50_000


def train(host: str, tracking: float, folder: Path) -> tuple[float, dict, list[dict]]:
    """In a fresh process, so that the time includes compilation."""
    ebm, images, stages = common.host(host), load_mnist(folder / "mnist.npz").train, []
    started = time.perf_counter()
    result = ebm.fit(
        ebm.models.RBM(images.shape[1], NUM_HIDDEN),
        images[:NUM_TRAIN],
        num_epochs=NUM_EPOCHS,
        preprocess=ebm.binarize,
        valid=images[-2000:],
        tracking=tracking,
        callback=lambda epoch, result: stages.append(result.params),
        seed=0,
        progress_bar=False,
    )
    seconds = time.perf_counter() - started
    return seconds, result.history, [{n: np.asarray(x) for n, x in p.items()} for p in stages]


def main() -> None:
    folder, ebm = common.parser(__doc__).parse_args().data, common.host("numpyro")

    def row(host: str) -> tuple[str, ...]:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            plain = pool.submit(train, host, 0, folder).result()[0]
            seconds, history, stages = pool.submit(train, host, 0.25, folder).result()
        exact = [ebm.log_partition(common.bound_rbm(ebm, params)).value for params in stages]
        errors = abs(history["log_partition"] - exact).max(), history["log_partition_stderr"][-1]
        times = f"{plain:.1f}", f"{seconds:.1f}", f"{seconds / plain - 1:+.0%}"
        return host, *times, *(f"{x:.2f}" for x in errors)

    header = ["Host", "Seconds", "Tracked", "Extra", "Largest error", "Last standard error"]
    common.print_table(header, map(row, common.HOSTS))


if __name__ == "__main__":
    main()
