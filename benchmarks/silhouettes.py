"""RBM-500 on the CalTech 101 silhouettes, by every objective that applies.

The weight decay was chosen with `--split valid`. Models are always scored on NumPyro.
"""

from __future__ import annotations

import time
import warnings
from types import ModuleType
from typing import Any

import common
import numpy as np

import ebmppl


def recipes(ebm: ModuleType, model: Any) -> dict[str, tuple[Any, int]]:
    """Each objective, and its epochs."""
    gibbs, decay = ebm.BlockGibbs(model), {"weight_decay": 0.003}
    return {
        "the default": (None, 250),
        "PCD-5": (ebm.PersistentCD(gibbs, num_steps=5, **decay), 250),
        "PCD-1": (ebm.PersistentCD(gibbs, **decay), 100),
        "PCD-1, no decay": (ebm.PersistentCD(gibbs), 100),
        "PCD-1, enhanced": (ebm.PersistentCD(gibbs, enhanced_gradient=True, **decay), 100),
        "FPCD-1": (ebm.FastPersistentCD(gibbs, **decay), 100),
        "CD-10": (ebm.ContrastiveDivergence(gibbs, 10, **decay), 50),
        "PL, 16 units": (ebm.PseudoLikelihood(16), 50),
        "PL, exact": (ebm.PseudoLikelihood(), 3),
        "RM, 16 units": (ebm.RatioMatching(16), 50),
        "NCE": (ebm.NoiseContrastive(), 50),
    }


def main() -> None:
    warnings.simplefilter("always", ebmppl.EbmpplWarning)
    options = common.parser(__doc__)
    options.add_argument("--host", choices=common.HOSTS, default="numpyro")
    options.add_argument("--split", choices=["valid", "test"], default="test")
    options.add_argument("--temperatures", type=int, default=5000)
    options.add_argument("names", nargs="*", help="by default, every row of the table")
    args = options.parse_args()
    with np.load(args.data / "caltech101_silhouettes.npz") as file:
        train, held_out = file["train"], file[args.split]
    ebm, scorer = common.host(args.host), common.host("numpyro")
    model = ebm.models.RBM(train.shape[1], 500)
    table = recipes(ebm, model)

    def row(name: str) -> tuple[object, ...]:
        (objective, epochs), started = table[name], time.perf_counter()
        fitted = ebm.fit(model, train, None, objective, None, epochs, seed=0, progress_bar=False)
        params = common.plain(fitted.params)
        seconds, trained = time.perf_counter() - started, common.bound_rbm(scorer, params)
        settings = {"num_temperatures": args.temperatures, "progress_bar": False}
        found = scorer.log_likelihood(trained, held_out, **settings)
        return name, epochs, f"{seconds:.0f}", common.with_error(found)

    common.print_table(
        ["Objective", "Epochs", "Seconds", "Log-likelihood"], map(row, args.names or table)
    )


if __name__ == "__main__":
    main()
