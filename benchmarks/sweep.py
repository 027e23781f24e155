"""Time one Gibbs sweep of a 784x500 RBM with 100 chains, beside its bare matmuls and its peers."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import peers
from peers import Params, Run

NUM_CHAINS = 100


def jax_matmuls(params: Params) -> Run:
    import jax

    @jax.jit
    def run(W: jax.Array, h: jax.Array, num_sweeps: int) -> jax.Array:
        return jax.lax.fori_loop(0, num_sweeps, lambda _, h: (h @ W.T) @ W, h)

    # Scaled to a spectral norm of 1, so that repeating it neither overflows nor underflows.
    W = jax.numpy.asarray(params["W"] / np.linalg.norm(params["W"], 2))
    h = jax.numpy.ones((NUM_CHAINS, W.shape[1]))
    return lambda num_sweeps: run(W, h, num_sweeps).block_until_ready()


def torch_matmuls(params: Params) -> Run:
    import torch

    W, h = torch.from_numpy(params["W"]), torch.ones(NUM_CHAINS, len(params["c"]))

    def run(num_sweeps: int) -> None:
        for _ in range(num_sweeps):
            (h @ W.T) @ W

    return run


def hand_written(host: str, params: Params) -> Callable[..., None]:
    ebm, ppl = common.host(host), __import__(host)
    zeros = (__import__("torch") if host == "pyro" else __import__("jax").numpy).zeros

    def rbm(v: Any = None) -> None:
        W, b, c = (ppl.param(name, zeros(params[name].shape)) for name in "Wbc")
        with ebm.data_plate(v):
            v = ppl.sample("v", ppl.distributions.Bernoulli(logits=b).to_event(1), obs=v)
            h = ppl.sample("h", ppl.distributions.Bernoulli(logits=c).to_event(1))
            ebm.couple("vh", v, W, h)

    return ebm.with_params(rbm, params)


def ours(host: str, model: Any, thinning: int) -> Run:
    ebm = common.host(host)
    return common.stepper(ebm, ebm.BlockGibbs(model), NUM_CHAINS, thinning)


def memory(run: Run, num_sweeps: int) -> tuple[str, str]:
    """The size of the draws returned, and the peak of all NumPy and Python allocations."""
    tracemalloc.start()
    draws: Any = run(num_sweeps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"{sum(x.nbytes for x in draws.posterior.data_vars.values()) / 1e6:.0f}",
        f"{peak / 1e6:.0f}",
    )


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--sweeps", type=int, default=1000)
    options.add_argument("--rounds", type=int, default=7)
    options.add_argument(
        "--peers", nargs="*", default=["scikit_learn", "rbms", "learnergy", "thrml"]
    )
    args = options.parse_args()
    params = common.published_rbm(args.data)

    runs = {}
    for host, matmuls in zip(common.HOSTS, (jax_matmuls, torch_matmuls), strict=True):
        ready_made = common.bound_rbm(common.host(host), params)
        runs[f"{host}: two bare matmuls"] = matmuls(params), args.sweeps
        runs[f"{host}: run_chains"] = ours(host, ready_made, 1), args.sweeps
        runs[f"{host}: the same, hand-written"] = (
            ours(host, hand_written(host, params), 1),
            args.sweeps,
        )
        runs[f"{host}: thinning=10"] = ours(host, ready_made, 10), args.sweeps
    for name in args.peers:
        num_sweeps = max(1, args.sweeps // (50 if name == "thrml" else 2))
        runs[name] = getattr(peers, name)(params, NUM_CHAINS), num_sweeps

    times = common.milliseconds(runs, args.rounds)
    best_peer = min((times[name] for name in args.peers), default=np.nan)

    def row(name: str) -> tuple[str, ...]:
        floor = times.get(f"{name.split(':')[0]}: two bare matmuls")
        ratio = f"{times[name] / floor:.2f}" if floor else ""
        return name, f"{times[name]:.2f}", ratio, f"{best_peer / times[name]:.2f}"

    common.print_table(
        ["Work", "ms a sweep", "Over its matmuls", "Speed over the best peer"], map(row, times)
    )
    stored = [name for name in runs if name.endswith(("run_chains", "thinning=10"))]
    common.print_table(
        ["Work", "MB returned", "MB at the peak"], ((name, *memory(*runs[name])) for name in stored)
    )


if __name__ == "__main__":
    main()
