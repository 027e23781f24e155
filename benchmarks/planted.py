"""Recover a planted dictionary of 128 atoms in 64 dimensions, with the defaults of `fit`."""

from __future__ import annotations

import itertools
import time

import common
import numpy as np

NUM_ATOMS, NUM_VISIBLE, NUM_ROWS, RATE, NOISE = 128, 64, 10_000, 0.04, 0.1


def planted(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(seed), (NUM_ROWS, NUM_ATOMS)
    atoms = rng.normal(size=(NUM_ATOMS, NUM_VISIBLE))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = (rng.random(shape) < RATE) * rng.normal(0, 2, shape)
    return atoms, codes @ atoms + rng.normal(0, NOISE, (NUM_ROWS, NUM_VISIBLE))


def row(host: str, name: str, seeds: list[int]) -> tuple[str, ...]:
    ebm, shares, started = common.host(host), [], time.perf_counter()
    for seed in seeds:
        atoms, rows = planted(seed)
        model = getattr(ebm.models, name)(NUM_VISIBLE, NUM_ATOMS)
        learned = common.numpy(ebm.fit(model, rows, seed=seed, progress_bar=False).params["D"])
        shares.append(f"{(abs(atoms @ learned.T).max(1) >= 0.95).mean():.1%}")
    return name, host, ", ".join(shares), f"{(time.perf_counter() - started) / len(seeds):.0f}"


def main() -> None:
    options = common.parser(__doc__, needs_data=False)
    options.add_argument("--seeds", type=int, nargs="*", default=[1, 2])
    seeds = options.parse_args().seeds
    runs = itertools.product(["SparseCoding", "SpikeSlabSparseCoding"], common.HOSTS)
    header = ["Model", "Host", "Atoms found at cosine 0.95", "Seconds a run"]
    common.print_table(header, (row(host, name, seeds) for name, host in runs))


if __name__ == "__main__":
    main()
