"""How fast the moments of herded states approach those of 500 rows of the OCR letters."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import common
import numpy as np

TIMES = np.geomspace(100, 4000, 20).round().astype(int)


def errors(states: np.ndarray, data: np.ndarray) -> np.ndarray:
    """The largest error in a unit's mean or a pair's, after each of `TIMES` states."""
    states, wanted = states.astype(float), data.T @ data / len(data)
    return np.array([abs(states[:t].T @ states[:t] / t - wanted).max() for t in TIMES])


def rows(folder: Path, size: int) -> Iterator[tuple[str, ...]]:
    with np.load(folder / "ocr_letters.npz") as file:
        data = file["train"][:500, 64 - size // 2 : 64 + size // 2].astype(float)
    ebm = common.host("numpyro")
    options = {"num_chains": 1, "num_samples": int(TIMES[-1]), "progress_bar": False}
    visible = ebm.run_chains(ebm.Herding(ebm.models.BoltzmannMachine(size), data), **options)
    hidden = ebm.run_chains(ebm.Herding(ebm.models.RBM(size, size // 4), data), **options)
    curves = {
        "independent rows": errors(np.random.default_rng(0).choice(data, TIMES[-1]), data),
        "herding, fully visible": errors(visible.posterior["v"].values[0], data),
        "herding, RBM": hidden.sample_stats["moment_error"].values[0, TIMES - 1],
    }
    for label, curve in curves.items():
        slope = np.polyfit(np.log(TIMES), np.log(curve), 1)[0]
        yield str(size), label, f"{slope:.2f}", f"{curve[-1]:.4f}"


def main() -> None:
    folder = common.parser(__doc__).parse_args().data
    header = ["Pixels", "States", "Log-log slope", f"Error after {TIMES[-1]}"]
    common.print_table(header, (row for size in (16, 128) for row in rows(folder, size)))


if __name__ == "__main__":
    main()
