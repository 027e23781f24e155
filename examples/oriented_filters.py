"""Learn oriented filters from natural images by sparse coding (Olshausen and Field 1996)."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import numpy as np

import ebmppl


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=10)
    options.add_argument("--patches", type=int, default=25600)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    patches = ebmppl.datasets.load_patches(12, args.patches, standardize=False).train
    patches -= patches.mean(1, keepdims=True)
    # Whitening stops the broad, strong variations from drowning out the edges.
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    white = patches @ (axes / np.sqrt(variances + 0.1 * variances.mean())) @ axes.T

    model = ebm.models.SparseCoding(144, 196)
    result = ebm.fit(model, white / white.std(), num_epochs=args.epochs, seed=0)

    figure = ebmppl.plots.filters(result.params["D"].T, num_filters=196)
    figure.savefig(args.output / "oriented_filters.png", dpi=90)
    print(f"Saved {args.output}/oriented_filters.png.")


if __name__ == "__main__":
    main()
