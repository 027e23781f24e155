"""What the benchmarks share: options, data and tables."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

HOSTS = ("numpyro", "pyro")


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, required=True, help="the folder of .npz files")
    return options


def host(name: str) -> ModuleType:
    return importlib.import_module(f"ebmppl.{name}")


def published_rbm(folder: Path) -> dict[str, np.ndarray]:
    """The CD25(500) weights of Salakhutdinov and Murray (2008), under `models.RBM`'s names."""
    with np.load(folder / "rbm_mnist_cd25_500.npz") as file:
        names = {"W": "W", "b": "visible_bias", "c": "hidden_bias"}
        return {ours: file[theirs].astype(np.float32) for ours, theirs in names.items()}


def bound_rbm(ebm: ModuleType, params: dict[str, Any]) -> Any:
    return ebm.with_params(ebm.models.RBM(*params["W"].shape), params)


def binarized(images: np.ndarray) -> np.ndarray:
    """One fixed sample of the grey levels, so that every contender is scored on the same rows."""
    return (
        np.random.default_rng(0).integers(255, size=images.shape, dtype=np.uint8) < images
    ).astype(np.uint8)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, a row at a time."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
