"""Learn a topographic map of filters by invariant PSD (Kavukcuoglu et al. 2009)."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import numpy as np

import ebmppl


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=30)
    options.add_argument("--patches", type=int, default=50_000)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    patches = ebmppl.datasets.load_patches(12, args.patches, standardize=False).train
    patches -= patches.mean(1, keepdims=True)
    # Whitening stops the broad, strong variations from drowning out the edges.
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    white = patches @ (axes / np.sqrt(variances + 0.1 * variances.mean())) @ axes.T

    model = ebm.models.SparseCoding(144, 196, "topographic", prior_scale=0.5, group_size=16)
    result = ebm.fit(
        model, white / white.std(), ebm.PSDGuide(model), num_epochs=args.epochs, seed=0
    )

    figure = ebmppl.plots.filters(result.params["D"].T, num_filters=196, sort=False)
    figure.savefig(args.output / "topographic_map.png", dpi=90)
    print(f"Saved {args.output}/topographic_map.png.")


if __name__ == "__main__":
    main()
