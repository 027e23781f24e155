"""One sparse coding model under MAP, mean field, Gibbs, PSD and LISTA: quality against time."""

from __future__ import annotations

import argparse
import importlib
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ebmppl

NOISE, SCALE = 0.5, 0.5


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=5)
    options.add_argument("--patches", type=int, default=20000)
    options.add_argument("--output", type=Path, default=Path("output"))
    args = options.parse_args()
    ebm = importlib.import_module(f"ebmppl.{args.host}")
    args.output.mkdir(parents=True, exist_ok=True)

    train, test = ebmppl.datasets.load_patches(8, args.patches, args.patches // 100)
    model = ebm.models.SparseCoding(64, 96, noise_scale=NOISE, prior_scale=SCALE)
    training = {"num_epochs": args.epochs, "seed": 0}
    learned = ebm.fit(model, train, **training)
    model, atoms = ebm.freeze(learned.model), np.asarray(learned.params["D"])
    guides = {
        "MAP": ebm.MAPGuide(model),
        "mean field": ebm.MeanFieldGuide(model),
        "PSD": ebm.fit(model, train, ebm.PSDGuide(model), **training).guide,
        "LISTA": ebm.fit(model, train, ebm.LISTAGuide(model), **training).guide,
    }

    def sampled(seed: int) -> np.ndarray:
        steps = {"num_warmup": 40 * args.epochs, "num_samples": 40 * args.epochs, "thinning": 4}
        draws = ebm.run_chains(ebm.BlockGibbs(model), test, num_chains=4, seed=seed, **steps)
        return draws.posterior["h"].values.mean((0, 1))

    def timed(name: str) -> tuple[np.ndarray, float]:
        started = time.perf_counter()
        codes = sampled(1) if name == "Gibbs" else ebm.encode(model, test, guides[name])["h"]
        return np.asarray(codes), 1000 * (time.perf_counter() - started)

    mean, mode = sampled(0), timed("MAP")[0]  # the reference mean has chains of its own
    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = dict(zip(["mode", "mean"], figure.subplots(1, 2, sharey=True), strict=True))
    print(
        "| Inference | ms | Objective | Squared error to the mode | To the mean | Nonzero codes |"
    )
    print("|---" * 6 + "|")
    for name in [*guides, "Gibbs"]:
        if name in guides:
            timed(name)  # compiles
        codes, ms = timed(name)
        cost = 0.5 * (((test - codes @ atoms) / NOISE) ** 2).sum(1) + abs(codes).sum(1) / SCALE
        errors = [((codes - goal) ** 2).sum(1).mean() for goal in (mode, mean)]
        cells = " | ".join(f"{x:.2f}" for x in (cost.mean(), *errors))
        print(f"| {name} | {ms:.0f} | {cells} | {(codes != 0).sum(1).mean():.0f} |")
        for (goal, axes), error in zip(panels.items(), errors, strict=True):
            axes.scatter(ms, error, label=name)
            axes.set(xscale="log", xlabel="milliseconds", title=f"squared error to the {goal}")
    figure.legend(*panels["mode"].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(args.output / "five_inferences.png", dpi=90)


if __name__ == "__main__":
    main()
