"""Denoise a picture with spike-and-slab sparse coding, learned from the noisy picture alone."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import numpy as np
import skimage.data
from matplotlib.figure import Figure
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

NOISE = 25 / 255


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=3)
    options.add_argument("--patches", type=int, default=30000)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    side = int(args.patches**0.5)
    clean = skimage.data.camera()[70 : 70 + side, 160 : 160 + side] / 255
    noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)
    patches = extract_patches_2d(noisy, (8, 8)).reshape(-1, 64)
    levels = patches.mean(1, keepdims=True)
    spread = (patches - levels).std()
    rows = (patches - levels) / spread

    result = ebm.fit(
        ebm.models.SpikeSlabSparseCoding(64, 100), rows, num_epochs=args.epochs, seed=0
    )
    codes = ebm.encode(result.model, rows, result.guide)
    means = levels + spread * np.asarray(ebm.decode(result.model, codes)["v"])
    denoised = reconstruct_from_patches_2d(means.reshape(-1, 8, 8), clean.shape)

    found = spread * float(result.params["noise_scale"])
    print(f"The noise has the scale {NOISE:.3f}, and the model found {found:.3f}.")
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    pictures = {"clean": clean, "noisy": noisy, "denoised": denoised}
    for axes, (name, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        if picture is not clean:
            name += f", PSNR {-10 * np.log10(((picture - clean) ** 2).mean()):.1f} dB"
            print(name)
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(args.output / "denoise.png", dpi=80)


if __name__ == "__main__":
    main()
