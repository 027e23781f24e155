"""RBM-500 on the CalTech 101 silhouettes, by every objective that applies.

The settings were chosen with `--split valid`. Models are always scored on NumPyro.
"""

from __future__ import annotations

import time
import warnings
from types import ModuleType
from typing import Any

import common
import numpy as np

import ebmppl


def recipes(ebm: ModuleType, model: Any) -> dict[str, tuple[Any, int, dict[str, Any]]]:
    """Each objective, its epochs, and any further options of `fit`."""
    gibbs = ebm.BlockGibbs(model)
    return {}


def main() -> None:
    warnings.simplefilter("always", ebmppl.EbmpplWarning)
    options = common.parser(__doc__)
    options.add_argument("--host", choices=common.HOSTS, default="numpyro")
    options.add_argument("--split", choices=["valid", "test"], default="test")
    options.add_argument("--temperatures", type=int, default=10_000)
    options.add_argument("names", nargs="*", help="by default, every row of the table")
    args = options.parse_args()
    with np.load(args.data / "caltech101_silhouettes.npz") as file:
        train, held_out = file["train"], file[args.split]
    ebm, scorer = common.host(args.host), common.host("numpyro")
    model = ebm.models.RBM(train.shape[1], 500)
    table = recipes(ebm, model)

    def row(name: str) -> tuple[object, ...]:
        (objective, epochs, more), started = table[name], time.perf_counter()
        fitted = ebm.fit(
            model, train, None, objective, None, epochs, **more, seed=0, progress_bar=False
        )
        params = {name: np.asarray(x) for name, x in fitted.params.items()}
        seconds, trained = time.perf_counter() - started, common.bound_rbm(scorer, params)
        settings = {"num_temperatures": args.temperatures, "progress_bar": False}
        found = scorer.log_likelihood(trained, held_out, **settings)
        return name, epochs, f"{seconds:.0f}", common.with_error(found)

    common.print_table(
        ["Objective", "Epochs", "Seconds", "Log-likelihood"], map(row, args.names or table)
    )


if __name__ == "__main__":
    main()
