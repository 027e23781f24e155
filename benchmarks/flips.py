"""Whole sweeps of trained RBMs on Pyro, from the units that flip and from dense products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from unittest import mock

import common
import numpy as np
import sweep
import torch

import ebmppl
from ebmppl.arrays import torch_backend

QUIET = {"seed": 0, "progress_bar": False}


def rows(name: str, params: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    ebm = common.host("pyro")
    kernel = ebm.BlockGibbs(common.bound_rbm(ebm, params))
    warmed_up = ebm.run_chains(kernel, num_samples=2, **QUIET).posterior
    start = {site: warmed_up[site].values[:, 0] for site in "vh"}

    shares = ", ".join(
        f"{np.diff(warmed_up[site], axis=1).astype(bool).mean():.0%}" for site in "vh"
    )

    def by_flips(steps: int) -> None:
        options = {"num_warmup": 0, "thinning": 10, "init_values": start, **QUIET}
        ebm.run_chains(kernel, num_samples=steps, **options)

    def dense(steps: int) -> None:
        with mock.patch.object(torch_backend, "flip_products", return_value=None):
            by_flips(steps)

    runs = {"matmuls": sweep.torch_matmuls(params, 100), "dense": dense, "by_flips": by_flips}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = common.milliseconds({name: (run, 300) for name, run in runs.items()}, 9)
        cells = *times.values(), times["dense"] / times["by_flips"]
        yield name, shares, threads, *(f"{x:.2f}" for x in cells)


def main() -> None:
    folder = common.parser(__doc__).parse_args().data
    images, trainer = ebmppl.datasets.load_mnist(folder / "mnist.npz").train, common.host("numpyro")
    fitted = trainer.fit(trainer.models.RBM(784, 500), images, preprocess=trainer.binarize, **QUIET)
    models = {
        "CD25(500)": common.published_rbm(folder),
        "10 epochs of `fit`": common.plain(fitted.params),
    }
    header = ["RBM", "Flips in v and h", "Threads", "Bare matmuls, ms", "Dense sweep, ms"]
    table = [row for name, params in models.items() for row in rows(name, params)]
    common.print_table([*header, "From flips, ms", "Speed-up"], table)


if __name__ == "__main__":
    main()
