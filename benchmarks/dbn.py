"""A 784-500-1000 deep belief network on MNIST, beside an RBM that gets all of its training time."""

from __future__ import annotations

import time
from typing import Any

import common

from ebmppl.datasets import load_mnist

QUIET = {"seed": 0, "progress_bar": False}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--host", default="numpyro")
    options.add_argument("--epochs", type=int, default=45, help="for each of its RBMs")
    args = options.parse_args()
    ebm, mnist = common.host(args.host), load_mnist(args.data / "mnist.npz")
    test, training = common.binarized(mnist.test), {"preprocess": ebm.binarize, **QUIET}

    started = time.perf_counter()
    stack = ebm.pretrain(
        ebm.models.DBN([784, 500, 1000]), mnist.train, num_epochs=args.epochs, **training
    )
    total, first = time.perf_counter() - started, stack.layers[0].history["seconds"][-1]
    started, num_epochs = time.perf_counter(), round(args.epochs * total / first)
    rbm = ebm.fit(ebm.models.RBM(784, 500), mnist.train, num_epochs=num_epochs, **training).model
    longer = time.perf_counter() - started

    def row(
        name: str, seconds: float, model: Any, method: str = "auto", **guide: Any
    ) -> tuple[str, ...]:
        found = ebm.log_likelihood(model, test, method, num_temperatures=5000, **guide, **QUIET)
        return name, f"{seconds:.0f}", found.method, common.with_error(found)

    runs = [
        ("its first RBM", first, stack.layers[0].model),
        (f"an RBM for {num_epochs} epochs", longer, rbm),
    ]
    rows = [row(*run) for run in runs]
    rows += [
        row("the DBN", total, stack.model, how, guide=stack.guide)
        for how in ("variational", "importance")
    ]
    common.print_table(["Model", "Seconds", "Method", "Test log-likelihood, or its bound"], rows)


if __name__ == "__main__":
    main()
