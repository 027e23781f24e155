"""Gibbs sweeps in other libraries. Each function returns `run(num_sweeps)`."""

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

    rbm = BBRBM(*(torch.tensor(params[name]) for name in "Wbc"))
    chains = rbm.init_chains(num_chains)
    return lambda count: rbm.sample_state(chains=chains, n_steps=count)["visible"].cpu()


def learnergy(params: Params, num_chains: int) -> Run:
    import torch
    from learnergy.models.bernoulli import RBM

    rbm = RBM(*params["W"].shape)
    rbm.W.data, rbm.a.data, rbm.b.data = (torch.tensor(params[name]) for name in "Wbc")

    def run(num_sweeps: int) -> None:
        rbm.steps = num_sweeps
        with torch.no_grad():
            rbm.gibbs_sampling(torch.zeros(num_chains, len(params["b"])))

    return run


def thrml(params: Params, num_chains: int) -> Run:
    """Sweep the RBM in thrml, which has spins, under the change of variable x = (s + 1) / 2."""
    W, b, c = (params[name] for name in "Wbc")
    fields = np.concatenate([b / 2 + W.sum(1) / 4, c / 2 + W.sum(0) / 4])
    edges = np.argwhere(np.ones(W.shape)) + np.array([0, len(b)])
    return thrml_ising(fields, edges, W.ravel() / 4, np.arange(len(fields)) >= len(b), num_chains)


def thrml_ising(
    fields: np.ndarray, edges: np.ndarray, weights: np.ndarray, is_odd: np.ndarray, num_chains: int
) -> Run:
    """Sweep a bipartite Ising model in thrml. `is_odd` marks the nodes of one side."""
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes = [SpinNode() for _ in fields]
    pairs = [(nodes[i], nodes[j]) for i, j in edges]
    model = IsingEBM(nodes, pairs, jnp.asarray(fields), jnp.asarray(weights), jnp.array(1.0))
    blocks = [Block([nodes[i] for i in np.flatnonzero(side)]) for side in (~is_odd, is_odd)]
    program = IsingSamplingProgram(model, blocks, [])

    def chains(num_sweeps: int) -> jax.Array:
        def chain(key: jax.Array) -> list[jax.Array]:
            start = [jnp.zeros(len(block.nodes), bool) for block in blocks]
            return sample_states(
                key, program, SamplingSchedule(num_sweeps, 1, 1), start, [], blocks
            )

        return jax.vmap(chain)(jax.random.split(jax.random.key(0), num_chains))[0]

    compiled = jax.jit(chains, static_argnums=0)
    return lambda num_sweeps: compiled(num_sweeps).block_until_ready()
