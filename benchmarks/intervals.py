"""How often `log_partition`'s interval holds the true log Z of a trained RBM.

The small models have 12 or 18 hidden units, and many have been trained badly on purpose. A wide
model is several of those side by side, with tiny couplings between them.
"""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import common
import numpy as np
import scipy.linalg

import ebmppl

DATA_SETS = ["mushrooms", "pumsb_star", "adult", "connect4", "ocr_letters", "genomes_805"]
NUM_UPDATES, NUM_ROWS, NUM_WIDE, CROSS_SCALE = 10_000, 2000, 16, 1e-4
QUIET = {"progress_bar": False}


class Case(NamedTuple):
    name: str
    params: dict[str, np.ndarray]
    rows: np.ndarray
    log_z: float


def trained(ebm: ModuleType, rows: np.ndarray, size: int, objective: str) -> dict[str, np.ndarray]:
    model = ebm.models.RBM(rows.shape[1], size)
    chosen = getattr(ebm, objective)(ebm.BlockGibbs(model))
    num_epochs = max(1, 100 * NUM_UPDATES // len(rows))
    with warnings.catch_warnings(action="ignore", category=ebmppl.EbmpplWarning):
        result = ebm.fit(model, rows, None, chosen, num_epochs=num_epochs, seed=0, **QUIET)
    return common.plain(result.params)


def small_cases(ebm: ModuleType, data: Path, cache: Path) -> Iterator[Case]:
    def case(name: str, params: dict[str, np.ndarray], rows: np.ndarray) -> Case:
        log_z = ebm.log_partition(common.bound_rbm(ebm, params), "exact").value
        picks = np.random.default_rng(0).choice(len(rows), NUM_ROWS)
        return Case(name, params, rows[picks], log_z)

    cache.mkdir(parents=True, exist_ok=True)
    objectives = ["PersistentCD", "ContrastiveDivergence"]
    for name, size, objective in itertools.product(DATA_SETS, [12, 18], objectives):
        rows, file = (
            np.load(data / f"{name}.npz")["train"],
            cache / f"{name}-{size}-{objective}.npz",
        )
        if not file.exists():
            np.savez(file, **trained(ebm, rows, size, objective))
        yield case(file.stem, dict(np.load(file)), rows)
    rows = np.load(data / "pumsb_star.npz")["train"]
    yield case("hidden mode", common.load_rbm(data / "rbm_hidden_mode_163x18.npz"), rows)


def joined(parts: list[Case], rng: np.random.Generator) -> Case:
    """The parts side by side. Its cross couplings move log Z by well under 0.01 nat."""
    W = scipy.linalg.block_diag(*(x.params["W"] for x in parts))
    W = np.where(W == 0, rng.normal(0, CROSS_SCALE, W.shape), W).astype(np.float32)
    biases = {name: np.concatenate([x.params[name] for x in parts]) for name in "bc"}
    rows = np.concatenate([rng.permutation(x.rows) for x in parts], axis=1)
    name = " + ".join(x.name for x in parts)
    return Case(name, {"W": W, **biases}, rows, sum(x.log_z for x in parts))


def all_cases(ebm: ModuleType, data: Path, cache: Path, seed: int) -> dict[str, list[Case]]:
    small, rng = list(small_cases(ebm, data, cache)), np.random.default_rng(seed)
    picks = [rng.choice(len(small), 4, replace=False) for _ in range(NUM_WIDE)]
    return {"small": small, "wide": [joined([small[i] for i in x], rng) for x in picks]}


def scored(ebm: ModuleType, case: Case, seed: int) -> tuple[float, float, bool, float]:
    """The error, the interval's half-width, whether there was a warning, and the seconds taken."""
    model, started = common.bound_rbm(ebm, case.params), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ebmppl.EbmpplWarning)
        estimate = ebm.log_partition(model, "ais", case.rows, seed, **QUIET)
    has_warned = any(x.category is ebmppl.EbmpplWarning for x in caught)
    half_width = estimate.interval[1] - estimate.value
    return estimate.value - case.log_z, half_width, has_warned, time.perf_counter() - started


def summary(results: list[tuple[float, float, bool, float]]) -> list[object]:
    errors, half_widths, warned, seconds = map(np.array, zip(*results, strict=True))
    return [
        len(errors),
        (abs(errors) <= half_widths).sum(),
        f"{np.median(half_widths):.2f}",
        f"{abs(errors).max():.2f}",
        warned.sum(),
        ((abs(errors) > 1) & ~warned).sum(),
        f"{np.median(seconds):.0f}",
    ]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--hosts", nargs="*", default=common.HOSTS)
    options.add_argument(
        "--models", type=Path, default=Path("output/rbms"), help="kept between runs"
    )
    options.add_argument("--seed", type=int, default=1, help="for AIS, and for the wide models")
    args = options.parse_args()
    cases = all_cases(common.host(args.hosts[0]), args.data, args.models, args.seed)
    header = ["Host", "Models", "Count", "Covered", "Median half-width", "Largest error", "Warned"]
    rows = (
        [host, kind, *summary([scored(common.host(host), x, args.seed) for x in each])]
        for host in args.hosts
        for kind, each in cases.items()
    )
    common.print_table([*header, "Over 1 nat, with no warning", "Median seconds"], rows)


if __name__ == "__main__":
    main()
