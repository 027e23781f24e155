"""Gibbs sweeps of one RBM in other libraries. Each function returns `run(num_sweeps)`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Params = dict[str, np.ndarray]
Run = Callable[[int], object]


def scikit_learn(params: Params, num_chains: int) -> Run:
    from sklearn.neural_network import BernoulliRBM

    rbm = BernoulliRBM(len(params["c"]), random_state=0)
    rbm.components_ = params["W"].T.copy()
    rbm.intercept_visible_, rbm.intercept_hidden_ = params["b"], params["c"]

    def run(num_sweeps: int) -> None:
        v = np.zeros((num_chains, len(params["b"])), np.float32)
        for _ in range(num_sweeps):
            v = rbm.gibbs(v)

    return run


def rbms(params: Params, num_chains: int) -> Run:
    import torch
    from rbms.bernoulli_bernoulli.classes import BBRBM

    rbm = BBRBM(*(torch.from_numpy(params[name]) for name in "Wbc"))
    chains = rbm.init_chains(num_chains)
    return lambda num_sweeps: rbm.sample_state(chains=chains, n_steps=num_sweeps)


def learnergy(params: Params, num_chains: int) -> Run:
    import torch
    from learnergy.models.bernoulli import RBM

    rbm = RBM(*params["W"].shape)
    rbm.W.data, rbm.a.data, rbm.b.data = (torch.from_numpy(params[name]) for name in "Wbc")

    def run(num_sweeps: int) -> None:
        rbm.steps = num_sweeps
        with torch.no_grad():
            rbm.gibbs_sampling(torch.zeros(num_chains, len(params["b"])))

    return run


def thrml(params: Params, num_chains: int) -> Run:
    """thrml has spins, so this is the same model under the change of variable x = (s + 1) / 2."""
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    W, b, c = (params[name] for name in "Wbc")
    visible, hidden = [SpinNode() for _ in b], [SpinNode() for _ in c]
    biases = jnp.concatenate([b / 2 + W.sum(1) / 4, c / 2 + W.sum(0) / 4])
    edges = [(v, h) for v in visible for h in hidden]
    model = IsingEBM(visible + hidden, edges, biases, jnp.ravel(W / 4), jnp.array(1.0))
    blocks = [Block(visible), Block(hidden)]
    program = IsingSamplingProgram(model, blocks, [])

    def chains(num_sweeps: int) -> jax.Array:
        def chain(key: jax.Array) -> list[jax.Array]:
            start = [jnp.zeros(len(b), bool), jnp.zeros(len(c), bool)]
            return sample_states(
                key, program, SamplingSchedule(num_sweeps, 1, 1), start, [], blocks
            )

        return jax.vmap(chain)(jax.random.split(jax.random.key(0), num_chains))[0]

    compiled = jax.jit(chains, static_argnums=0)
    return lambda num_sweeps: compiled(num_sweeps).block_until_ready()
