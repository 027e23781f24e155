"""A deep Boltzmann machine of 8x8 digits: its samples, and completions of half-hidden digits."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ebmppl

COUNT = 12


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=200)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    digits = ebmppl.datasets.load_digits()
    train, test = (x > 0.4 for x in (digits.train, digits.test))
    training = {"num_epochs": args.epochs, "seed": 0}
    stack = ebm.pretrain(ebm.models.DBM([64, 50, 50]), train, **training)
    model = ebm.fit(stack.model, train, learning_rate=0.01, **training).model
    print("Held-out bound:", ebm.log_likelihood(model, test, num_temperatures=10 * args.epochs))

    steps = {"num_warmup": 10 * args.epochs, "num_samples": args.epochs, "seed": 0}
    free = ebm.run_chains(ebm.BlockGibbs(model), num_chains=COUNT, **steps).posterior
    samples = ebm.decode(model, {name: free[name].values[:, -1] for name in ("h1", "h2")})["v"]

    halves = np.where(np.arange(64) < 32, test[:COUNT], np.nan)
    kernel = ebm.BlockGibbs(ebm.clamp(model, {"v": halves}))
    filled = ebm.run_chains(kernel, num_chains=20, sites=["v"], **steps).posterior["v"].values
    strips = {
        "samples": samples,
        "held-out digits": test[:COUNT],
        "their top halves": halves,
        "one completion": filled[0, -1],
        "the mean completion": filled.mean((0, 1)),
    }
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        images = np.pad(np.asarray(rows, float).reshape(COUNT, 8, 8), [(0, 0), (0, 0), (0, 1)])
        axes.set_facecolor("lightsteelblue")  # shows through the missing pixels
        axes.imshow(np.hstack(list(images)), cmap="gray_r", vmin=0, vmax=1)
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[])
    figure.savefig(args.output / "dbm_completions.png", dpi=90)


if __name__ == "__main__":
    main()
