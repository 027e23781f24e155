"""Pre-training against a random start: one network, 100 labelled digits, and 1,438 unlabelled."""

from __future__ import annotations

import argparse
import importlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ebmppl

SIZES, NUM_LABELLED = [64, 100, 100, 100], 100


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=150)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    digits = ebmppl.datasets.load_digits()
    train, test = (x > 0.4 for x in (digits.train, digits.test))
    labelled = train[:NUM_LABELLED], np.eye(10)[digits.train_labels[:NUM_LABELLED]]
    layers = [ebm.models.RBM(*pair) for pair in pairwise(SIZES)]
    stack = ebm.pretrain(layers, train, num_epochs=args.epochs, seed=0)
    pretrained = ebm.unroll(stack, num_outputs=10)

    rng, noise = np.random.default_rng(0), {}
    for level, (below, above) in enumerate(pairwise(SIZES)):
        noise[f"{level}.weight"] = rng.normal(0, 4 * (2 / (below + above)) ** 0.5, (below, above))
        noise[f"{level}.bias"] = np.zeros(above)
    classifier = ebm.models.Classifier(pretrained)
    starts = {"pre-trained": classifier, "random": ebm.with_params(classifier, noise)}

    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, start in starts.items():
        errors: list[float] = []

        def watch(epoch: int, result: Any, errors: list[float] = errors) -> None:
            probs = np.asarray(ebm.encode(result.model, (test, None))["y"])
            errors.append(100 * (probs.argmax(1) != digits.test_labels).mean())

        ebm.fit(
            start,
            labelled,
            num_epochs=args.epochs,
            batch_size=20,
            learning_rate=0.005,
            callback=watch,
            seed=0,
        )
        print(f"{name}: {errors[-1]:.1f}% of the held-out digits wrong")
        axes.plot(np.arange(1, len(errors) + 1), errors, label=name)
    axes.set(xlabel="epochs of fine-tuning", ylabel="held-out error, %", ylim=(0, 60))
    axes.legend()
    figure.savefig(args.output / "pretraining.png", dpi=90)


if __name__ == "__main__":
    main()
