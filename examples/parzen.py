"""Train an RBM three ways, sample each three ways, and score the nine sets of samples.

A set's score is the mean log-likelihood of test images under a Parzen estimate built on it, after
Desjardins, Courville, Bengio, Vincent and Delalleau (2010). The data are the 8x8 digits,
thresholded, which separates their modes more than sampling the grey levels does.
"""

from __future__ import annotations

import argparse
import importlib
from typing import Any

import numpy as np
from scipy.special import logsumexp

import ebmppl

NUM_HIDDEN, NUM_CHAINS = 20, 100


def parzen(samples: np.ndarray, rows: np.ndarray, flip: float) -> float:
    """The mean log-likelihood of `rows`, as samples whose pixels flip with probability `flip`."""
    distances = rows @ (1 - samples).T + (1 - rows) @ samples.T
    kernels = distances * np.log(flip) + (rows.shape[1] - distances) * np.log1p(-flip)
    return float(logsumexp(kernels, axis=1).mean() - np.log(len(samples)))


def score(draws: Any, valid: np.ndarray, test: np.ndarray) -> str:
    """Format the Parzen score of the draws on `test`, at the flip rate that is best on `valid`."""
    samples = draws.posterior["v"].values.reshape(-1, test.shape[1]).astype(float)
    flip = max(np.linspace(0.04, 0.2, 9), key=lambda flip: parzen(samples, valid, flip))
    return f"{parzen(samples, test, flip):.2f}" + (
        "" if ebmppl.diagnose(draws).ok else " (flagged)"
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=500)
    options.add_argument("--sweeps", type=int, default=2000)
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")

    digits = ebmppl.datasets.load_digits()
    train, held_out = (digits.train > 0.5).astype(float), (digits.test > 0.5).astype(float)
    valid, test = held_out[::2], held_out[1::2]
    model = ebm.models.RBM(64, NUM_HIDDEN)
    gibbs = ebm.BlockGibbs(model)
    objectives = {
        "CD-1": ebm.ContrastiveDivergence(gibbs),
        "PCD": ebm.PersistentCD(gibbs),
        "tempering": ebm.PersistentCD(ebm.ParallelTempering(gibbs, 10)),
    }
    quiet = {"seed": 0, "progress_bar": False}
    run = {"num_chains": NUM_CHAINS, "num_samples": args.sweeps, "thinning": args.sweeps // 100}
    run |= {"num_warmup": args.sweeps // 4, **quiet}

    print("| Trained by | Exact | Tempering | Gibbs, random starts | Gibbs, test starts |")
    print("|---" * 5 + "|")
    for name, objective in objectives.items():
        trained = ebm.fit(model, train, objective=objective, num_epochs=args.epochs, **quiet).model
        kernel = ebm.BlockGibbs(trained)
        runs = (
            ebm.run_chains(ebm.ParallelTempering(kernel), **run),
            ebm.run_chains(kernel, **run),
            ebm.run_chains(kernel, init_values={"v": test[:NUM_CHAINS]}, **run),
        )
        scores = " | ".join(score(draws, valid, test) for draws in runs)
        print(f"| {name} | {ebm.log_likelihood(trained, test).value:.2f} | {scores} |")


if __name__ == "__main__":
    main()
