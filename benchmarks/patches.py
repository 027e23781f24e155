"""Held-out log-likelihoods of the real-valued models, on whitened 8x8 patches of natural images.

Each trains with the defaults of `fit`, which were checked with `--split valid`. Models are always
scored on NumPyro.
"""

from __future__ import annotations

import time
from types import ModuleType
from typing import Any

import common
import numpy as np
from scipy import stats

from ebmppl.datasets import load_patches, whitener

SIZE, NUM_TRAIN, NUM_VALID, NUM_TEST = 63, 50_000, 5000, 5000
# The arguments of each model, and its epochs on NumPyro and on Pyro.
MODELS = {
    "GaussianRBM": ((256,), 20, 10),
    "SpikeSlabRBM": ((128,), 20, 10),
    "MeanCovarianceRBM": ((64, 128), 10, 3),
    "MeanProductOfT": ((64, 128), 10, 3),
}


def whitened(split: str) -> tuple[np.ndarray, np.ndarray]:
    patches = load_patches(8, NUM_TRAIN + NUM_VALID, NUM_TEST, standardize=False)
    train, valid = np.split(patches.train, [NUM_TRAIN])
    pipeline = whitener(SIZE).fit(train)
    return pipeline.transform(train), pipeline.transform(
        valid if split == "valid" else patches.test
    )


def model_of(ebm: ModuleType, name: str) -> Any:
    return getattr(ebm.models, name)(SIZE, *MODELS[name][0])


def main() -> None:
    options = common.parser(__doc__, needs_data=False)
    options.add_argument("--host", choices=common.HOSTS, default="numpyro")
    options.add_argument("--split", choices=["valid", "test"], default="test")
    options.add_argument("--temperatures", type=int, default=2000)
    options.add_argument("models", nargs="*", default=list(MODELS))
    args = options.parse_args()
    (train, held_out), scorer = whitened(args.split), common.host("numpyro")

    def row(name: str) -> tuple[object, ...]:
        ebm, epochs = common.host(args.host), MODELS[name][1 + common.HOSTS.index(args.host)]
        started = time.perf_counter()
        fitted = ebm.fit(model_of(ebm, name), train, num_epochs=epochs, seed=0, progress_bar=False)
        params = common.plain(fitted.params)
        seconds, model = (
            time.perf_counter() - started,
            scorer.with_params(model_of(scorer, name), params),
        )
        settings = {"num_temperatures": args.temperatures, "progress_bar": False}
        found = [
            scorer.log_likelihood(model, held_out, how, **settings) for how in ("ais", "raise")
        ]
        return name, epochs, f"{seconds:.0f}", *map(common.with_error, found)

    normal = stats.multivariate_normal(train.mean(0), np.cov(train.T)).logpdf(held_out).mean()
    print(f"A full-covariance Normal: {normal:.2f}\n")
    common.print_table(["Model", "Epochs", "Seconds", "AIS", "Reverse AIS"], map(row, args.models))


if __name__ == "__main__":
    main()
