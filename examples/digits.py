"""Train an RBM on 8x8 digits, score it, sample it, check the chains, and save pictures."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import numpy as np

import ebmppl
from ebmppl import plots

NUM_HIDDEN = 20


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=300)
    options.add_argument("--sweeps", type=int, default=20_000)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")

    digits = ebmppl.datasets.load_digits()
    test = ebm.binarize(0, digits.test)
    model = ebm.models.RBM(64, NUM_HIDDEN)
    print(ebm.explain(model), end="\n\n")

    result = ebm.fit(model, digits.train, preprocess=ebm.binarize, num_epochs=args.epochs, seed=0)
    means = digits.train.mean(0).clip(1e-3, 1 - 1e-3)
    independent = np.log(np.where(np.asarray(test), means, 1 - means)).sum(-1).mean()
    print(f"\nHeld-out log-likelihood, in nats an image: {ebm.log_likelihood(result.model, test)}")
    print(f"Independent pixels would give {independent:.3f}.\n")

    kernel = ebm.BlockGibbs(result.model)
    draws = ebm.run_chains(kernel, num_chains=16, num_samples=args.sweeps, thinning=20, seed=0)
    print(f"\n{ebmppl.diagnose(draws)}\n")

    # The means of the pixels, given the drawn hidden units, are easier to read than their draws.
    hidden = draws.posterior["h"].values[:8, -16:]
    pixels = ebm.decode(result.model, {"h": hidden.reshape(-1, NUM_HIDDEN)})["v"]
    figures = {
        "filters": plots.filters(result.params["W"]),
        "samples": plots.chains({"v": np.asarray(pixels).reshape(*hidden.shape[:2], -1)}),
        "traces": plots.traces(draws),
        "learning": plots.learning_curves(result),
    }
    args.output.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(args.output / f"{name}.png", dpi=120)
    print(f"Saved pictures of {', '.join(figures)} in {args.output}/.")


if __name__ == "__main__":
    main()
