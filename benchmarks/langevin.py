"""A neural energy trained with Langevin steps and a replay buffer, beside the same loop by hand.

The energy is a network's output plus ½|x|², on a box. Every contender has the same network,
unadjusted steps, restarts, and Adam without momentum along a cosine.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np
from scipy.special import logsumexp

from ebmppl.datasets import load_mnist

BATCH, BUFFER, RESTART = 64, 1024, 0.05


class Task(NamedTuple):
    name: str
    bound: float
    step_size: float
    num_steps: int
    num_epochs: int
    learning_rate: float
    num_seeds: int


class Trained(NamedTuple):
    network: Callable[[np.ndarray], np.ndarray]
    buffer: np.ndarray


STAMPS: list[float] = []
"""The times at which the epochs of this process's run ended."""


TASKS = Task("ring", 3.0, 0.005, 40, 25, 3e-3, 3), Task("MNIST", 1.5, 0.01, 20, 2, 3e-4, 1)


def rows_of(task: Task, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows: of eight Normals on a ring, or of digits from -1 to 1, with noise."""
    rng, count = np.random.default_rng(0), 200 * BATCH
    if task.name == "ring":
        angles = rng.integers(8, size=2 * count) * np.pi / 4
        x = 2 * np.stack([np.cos(angles), np.sin(angles)], 1) + 0.2 * rng.normal(
            size=(2 * count, 2)
        )
    else:
        x = load_mnist(folder / "mnist.npz").train[: 2 * count] / 127.5 - 1
        x += 0.1 * rng.normal(size=x.shape)
    return x[:count].astype(np.float32), x[count:].astype(np.float32)


def quality(task: Task, trained: Trained, test: np.ndarray) -> float:
    """The exact log-likelihood on the ring. For digits, the error in the buffer's mean image."""
    if task.name != "ring":
        return float(((trained.buffer.mean(0) - test.mean(0)) ** 2).mean() ** 0.5)
    axis = np.linspace(-task.bound, task.bound, 301, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    on_grid, on_test = (-trained.network(x)[:, 0] - 0.5 * (x * x).sum(1) for x in (grid, test))
    return float(on_test.mean() - logsumexp(on_grid) - 2 * np.log(axis[1] - axis[0]))


def batches(task: Task, rows: np.ndarray) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(task.num_epochs):
        yield from rng.permutation(rows).reshape(-1, BATCH, rows.shape[1])
        STAMPS.append(time.perf_counter())


def torch_network(task: Task, seed: int) -> Any:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    if task.name == "ring":
        return nn.Sequential(
            nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
        )
    layers = [nn.Unflatten(1, (1, 28, 28))]
    for sizes in (1, 16, 4), (16, 32, 3), (32, 32, 2):
        layers += [nn.Conv2d(*sizes, stride=2), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 1))


def flax_network(task: Task, seed: int) -> Any:
    from flax import nnx

    own = {"rngs": nnx.Rngs(seed)}
    if task.name == "ring":
        hidden = nnx.Linear(2, 64, **own), nnx.silu, nnx.Linear(64, 64, **own), nnx.silu
        return nnx.Sequential(*hidden, nnx.Linear(64, 1, **own))
    layers: list[Any] = [lambda x: x.reshape(-1, 28, 28, 1)]
    for *sizes, side in (1, 16, 4), (16, 32, 3), (32, 32, 2):
        layers += [nnx.Conv(*sizes, (side, side), 2, padding="VALID", **own), nnx.silu]
    return nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1), nnx.Linear(288, 1, **own))


def by_ebmppl(host: str, task: Task, rows: np.ndarray, seed: int) -> Trained:
    ebm, zeros = common.host(host), np.zeros(rows.shape[1], np.float32)
    if host == "pyro":
        import pyro as ppl
        import pyro.distributions as dist
        from pyro import module
        from torch import tensor as array

        network = torch_network(task, seed)
    else:
        import numpyro as ppl
        import numpyro.distributions as dist
        from jax.numpy import array
        from numpyro.contrib.module import nnx_module as module

        network = flax_network(task, seed)

    def model(v: Any = None) -> None:
        energy = module("energy", network)
        with ebm.data_plate(v):
            v = ppl.sample("v", dist.Normal(array(zeros), 1.0).to_event(1), obs=v)
            ppl.factor("network", -energy(v)[:, 0])

    kernel = ebm.Langevin(model, task.step_size, adjusted=False, bounds=(-task.bound, task.bound))
    objective = ebm.PersistentCD(
        kernel, BATCH, task.num_steps, buffer_size=BUFFER, restart_rate=RESTART
    )
    options = {
        "num_epochs": task.num_epochs,
        "batch_size": BATCH,
        "learning_rate": task.learning_rate,
    }
    result = ebm.fit(model, rows, objective=objective, seed=seed, progress_bar=False, **options)
    STAMPS.extend(result.history["seconds"])
    ebm.update_module(network, result.params)
    return Trained(lambda x: common.numpy(network(array(x))), common.numpy(result.chains["v"]))


def by_torch(library: str, task: Task, rows: np.ndarray, seed: int) -> Trained:
    import torch

    network, size = torch_network(task, seed), task.step_size
    buffer = task.bound * (2 * torch.rand(BUFFER, rows.shape[1]) - 1)

    def energy(x: Any) -> Any:
        return network(x)[:, 0] + 0.5 * x.square().sum(1)

    def steps(x: Any) -> Any:
        for _ in range(task.num_steps):
            (gradient,) = torch.autograd.grad(energy(x.requires_grad_()).sum(), x)
            x = x.detach() - size * gradient + (2 * size) ** 0.5 * torch.randn_like(x)
            x = 2 * x.clamp(-task.bound, task.bound) - x
        return x

    sample = steps if library == "torch" else torchebm_steps(task, energy)
    optimizer = torch.optim.Adam(network.parameters(), task.learning_rate, betas=(0.0, 0.999))
    count = task.num_epochs * len(rows) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)
    for i, batch in enumerate(batches(task, rows)):
        chains = buffer.split(BATCH)[i % (BUFFER // BATCH)]
        noise = task.bound * (2 * torch.rand_like(chains) - 1)
        chains[:] = sample(torch.where(torch.rand(BATCH, 1) < RESTART, noise, chains))
        optimizer.zero_grad()
        (energy(torch.from_numpy(batch)).mean() - energy(chains).mean()).backward()
        optimizer.step()
        schedule.step()
    return Trained(lambda x: common.numpy(network(torch.from_numpy(x))), buffer.numpy())


def torchebm_steps(task: Task, energy: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """torchebm's sampler, which clamps a step at the box where the others bounce."""
    from torchebm.core import BaseModel
    from torchebm.samplers import LangevinDynamics

    class Energy(BaseModel):
        def forward(self, x: Any) -> Any:
            return energy(x)

    sampler = LangevinDynamics(Energy(), task.step_size, clamp=(-task.bound, task.bound))
    return lambda x: sampler.sample(x=x, n_steps=task.num_steps)


def by_jax(_: str, task: Task, rows: np.ndarray, seed: int) -> Trained:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx

    (graph, params), size = nnx.split(flax_network(task, seed)), task.step_size
    schedule = optax.cosine_decay_schedule(task.learning_rate, task.num_epochs * len(rows) // BATCH)
    optimizer, box = optax.adam(schedule, b1=0.0), {"minval": -task.bound, "maxval": task.bound}

    def energy(params: Any, x: Any) -> Any:
        return nnx.merge(graph, params)(x)[:, 0].sum() + 0.5 * (x * x).sum()

    @jax.jit
    def update(params: Any, state: Any, buffer: Any, key: Any, batch: Any) -> tuple[Any, ...]:
        def step(x: Any, key: Any) -> tuple[Any, None]:
            noise = jax.random.normal(key, x.shape)
            x = x - size * jax.grad(energy, 1)(params, x) + (2 * size) ** 0.5 * noise
            return 2 * x.clip(-task.bound, task.bound) - x, None

        key, noise_key, choice_key, step_key = jax.random.split(key, 4)
        noise = jax.random.uniform(noise_key, batch.shape, **box)
        x = jnp.where(jax.random.uniform(choice_key, (BATCH, 1)) < RESTART, noise, buffer[:BATCH])
        x = jax.lax.scan(step, x, jax.random.split(step_key, task.num_steps))[0]
        gradient = jax.grad(lambda p: (energy(p, batch) - energy(p, x)) / BATCH)(params)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, changes), state, jnp.concat([buffer[BATCH:], x]), key

    key, first_key = jax.random.split(jax.random.key(seed))
    buffer = jax.random.uniform(first_key, (BUFFER, rows.shape[1]), **box)
    carried = params, optimizer.init(params), buffer, key
    for batch in batches(task, rows):
        carried = jax.block_until_ready(update(*carried, batch))
    return Trained(lambda x: np.asarray(nnx.merge(graph, carried[0])(x)), np.asarray(carried[2]))


CONTENDERS = {
    "torch": by_torch,
    "torchebm": by_torch,
    "pyro": by_ebmppl,
    "jax": by_jax,
    "numpyro": by_ebmppl,
}


def measured(name: str, task: Task, folder: Path, seed: int) -> tuple[float, ...]:
    """The ms of an update after the first epoch, the seconds of a whole run, and its quality."""
    is_jax, (train, test) = name in ("jax", "numpyro"), rows_of(task, folder)
    common.host("numpyro" if is_jax else "pyro")
    (flax_network if is_jax else torch_network)(task, seed)  # for the imports
    started = time.perf_counter()
    trained = CONTENDERS[name](name, task, train, seed)
    seconds, update = time.perf_counter() - started, np.diff(STAMPS).mean() * BATCH / len(train)
    return 1000 * update, seconds, quality(task, trained, test)


def main() -> None:
    args = common.parser(__doc__).parse_args()

    def rows(task: Task) -> Iterator[tuple[str, ...]]:
        runs = [
            [common.afresh(measured, name, task, args.data, seed) for name in CONTENDERS]
            for seed in range(task.num_seeds)
        ]
        found = dict(zip(CONTENDERS, np.median(runs, 0), strict=True))
        for name, (ms, seconds, score) in found.items():
            plain = found["jax" if name in ("jax", "numpyro") else "torch"]
            times = (
                f"{ms:.1f}",
                f"{ms / plain[0]:.2f}",
                f"{seconds:.0f}",
                f"{seconds / plain[1]:.2f}",
            )
            yield task.name, name, *times, f"{score:.3f}"

    header = ["Data", "Loop", "ms an update", "Ratio", "Seconds in all", "Ratio", "Quality"]
    common.print_table(header, (row for task in TASKS for row in rows(task)))


if __name__ == "__main__":
    main()
