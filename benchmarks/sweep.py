"""Time one Gibbs sweep of a 784x500 RBM beside its bare matmuls and its peers."""

from __future__ import annotations

import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import peers
from peers import Params, Run


def jax_matmuls(params: Params, num_chains: int) -> Run:
    import jax

    times = functools.partial(jax.numpy.matmul, precision="highest")  # as the library's are

    @jax.jit
    def run(W: jax.Array, h: jax.Array, num_sweeps: int) -> jax.Array:
        return jax.lax.fori_loop(0, num_sweeps, lambda _, h: times(times(h, W.T), W), h)

    # Scaled to a spectral norm of 1, so that repeating it neither overflows nor underflows.
    W = jax.numpy.asarray(params["W"] / np.linalg.norm(params["W"], 2))
    h = jax.numpy.ones((num_chains, W.shape[1]))
    return lambda num_sweeps: run(W, h, num_sweeps).block_until_ready()


def torch_matmuls(params: Params, num_chains: int) -> Run:
    import torch

    W, h = torch.tensor(params["W"]), torch.ones(num_chains, len(params["c"]))

    def run(num_sweeps: int) -> float:
        for _ in range(num_sweeps):
            field = (h @ W.T) @ W
        return float(field[0, 0])  # which waits for a GPU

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


def ours(host: str, model: Any, num_chains: int, thinning: int) -> Run:
    ebm = common.host(host)
    return common.stepper(ebm, ebm.BlockGibbs(model), num_chains, thinning)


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
    options.add_argument("--chains", type=int, default=100)
    options.add_argument("--sweeps", type=int, default=600)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument(
        "--peers", nargs="*", default=["scikit_learn", "rbms", "learnergy", "thrml"]
    )
    args = options.parse_args()
    params = common.published_rbm(args.data)

    runs = {}
    for host, matmuls in zip(common.HOSTS, (jax_matmuls, torch_matmuls), strict=True):
        ready_made = common.bound_rbm(common.host(host), params)
        runs[f"{host}: two bare matmuls"] = matmuls(params, args.chains), args.sweeps
        runs[f"{host}: every draw kept"] = ours(host, ready_made, args.chains, 1), args.sweeps
        runs[f"{host}: the same, hand-written"] = (
            ours(host, hand_written(host, params), args.chains, 1),
            args.sweeps,
        )
        runs[f"{host}: every tenth draw kept"] = (
            ours(host, ready_made, args.chains, 10),
            args.sweeps,
        )
    for name in args.peers:
        num_sweeps = max(1, args.sweeps // (50 if name == "thrml" else 2))
        runs[name] = getattr(peers, name)(params, args.chains), num_sweeps

    times = common.milliseconds(runs, args.rounds)
    best_peer = min((times[name] for name in args.peers), default=np.nan)

    def row(name: str) -> tuple[str, ...]:
        floor = times.get(f"{name.split(':')[0]}: two bare matmuls")
        ratio = f"{times[name] / floor:.2f}" if floor else ""
        return name, f"{times[name]:.2f}", ratio, f"{best_peer / times[name]:.2f}"

    common.print_table(
        ["Work", "ms a sweep", "Over its matmuls", "Speed over the best peer"], map(row, times)
    )
    stored = [name for name in runs if name.endswith("draw kept")]
    common.print_table(
        ["Work", "MB returned", "MB at the peak"], ((name, *memory(*runs[name])) for name in stored)
    )


if __name__ == "__main__":
    main()
