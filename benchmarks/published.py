"""Score the CD25(500) RBM of Salakhutdinov and Murray (2008), for which they report -86.34."""

from __future__ import annotations

import time

import common

from ebmppl.datasets import load_mnist


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--seeds", type=int, default=2)
    args = options.parse_args()
    params = common.published_rbm(args.data)
    test = common.binarized(load_mnist(args.data / "mnist.npz").test)

    def row(host: str, seed: int) -> tuple[object, ...]:
        ebm, started = common.host(host), time.perf_counter()
        found = ebm.log_likelihood(
            common.bound_rbm(ebm, params), test, seed=seed, progress_bar=False
        )
        interval = "{:.2f} to {:.2f}".format(*found.interval)
        return host, seed, f"{found.value:.2f}", interval, f"{time.perf_counter() - started:.0f}"

    rows = (row(host, seed) for host in common.HOSTS for seed in range(args.seeds))
    common.print_table(["Host", "Seed", "Test log-likelihood", "Interval", "Seconds"], rows)


if __name__ == "__main__":
    main()
