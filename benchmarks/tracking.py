"""How well `fit` tracks log Z, and at what cost, on RBMs that are small enough to sum."""

from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np

# The hidden units, and the epochs on NumPyro and on Pyro.
RUNS = {"ocr_letters": (18, 150, 30), "mnist": (18, 50, 15)}


def train(host: str, name: str, tracking: float, folder: Path) -> tuple[float, dict, list[dict]]:
    """Time `fit`, and keep each epoch's params. Run it in a fresh process, to time compilation."""
    ebm, rows, stages = common.host(host), np.load(folder / f"{name}.npz")["train"], []
    started = time.perf_counter()
    result = ebm.fit(
        ebm.models.RBM(rows.shape[1], RUNS[name][0]),
        rows[:-2000],
        num_epochs=RUNS[name][1 + common.HOSTS.index(host)],
        preprocess=ebm.binarize,
        valid=rows[-2000:],
        tracking=tracking,
        callback=lambda epoch, result: stages.append(result.params),
        seed=0,
        progress_bar=False,
    )
    seconds = time.perf_counter() - started
    return seconds, result.history, [common.plain(p) for p in stages]


def main() -> None:
    folder, ebm = common.parser(__doc__).parse_args().data, common.host("numpyro")

    def row(name: str, host: str) -> tuple[str, ...]:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            plain = pool.submit(train, host, name, 0, folder).result()[0]
            seconds, history, stages = pool.submit(train, host, name, 0.1, folder).result()
        exact = [ebm.log_partition(common.bound_rbm(ebm, params)).value for params in stages]
        errors = abs(history["log_partition"] - exact)
        times = f"{plain:.1f}", f"{seconds:.1f}", f"{seconds / plain - 1:+.0%}"
        return name, host, *times, f"{errors.max():.2f}", f"{np.median(errors):.2f}"

    header = ["Data", "Host", "Seconds", "Tracked", "Extra", "Largest error", "Median"]
    common.print_table(header, (row(name, host) for name in RUNS for host in common.HOSTS))


if __name__ == "__main__":
    main()
