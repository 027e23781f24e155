"""Kernels under NumPyro's `MCMC`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from ebmppl.arrays import Array, Key
from ebmppl.density.target import Target
from ebmppl.numpyro.host import HOST
from ebmppl.ppl import samplers


class MCMCState(NamedTuple):
    z: dict[str, Array]
    """The value of each free site."""
    lp: Array
    """The unnormalized log density."""
    kernel_state: Any
    rng_key: Key


class NumPyroSampler(samplers.Sampler, MCMCKernel):
    """Any of our kernels as an `MCMCKernel`.

    The state holds no weights, and `sample` reads the model for itself, so nothing goes stale
    when the arguments change. That reading is compiled away.
    """

    host = HOST
    sample_field = "z"
    default_fields = ("z", "lp")
    _sample_fn = None
    """While this is None, `MCMC` calls `init` for a resumed run too, which checks its arguments."""

    def init(
        self,
        rng_key: Key,
        num_warmup: int,
        init_params: Any,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any] | None,
    ) -> MCMCState:
        with jax.ensure_compile_time_eval():  # so that parallel chains are checked as well
            declaration = self._reader().read((model_args, model_kwargs or {}))

        def init_one(key: Key, values: Any) -> MCMCState:
            key, start_key = jax.random.split(key)
            state = self._start(HOST.ops.key(start_key), declaration, (), values)
            lp = declaration.target.given(state.values).offset.sum()
            return MCMCState(_sites(declaration.target, state), lp, state, key)

        if is_prng_key(rng_key):
            return init_one(rng_key, init_params)
        if init_params is not None:  # under vmap their values couldn't be checked
            self._start(HOST.ops.key(rng_key[0]), declaration, (len(rng_key),), init_params)
        return jax.vmap(init_one)(rng_key, init_params)

    def sample(
        self, state: MCMCState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> MCMCState:
        reader = self._reader()
        target = reader.assemble(reader.record((model_args, model_kwargs or {}))).target

        def step_one(state: MCMCState) -> MCMCState:
            key, step_key = jax.random.split(state.rng_key)
            new, info = self._kernel.step(HOST.ops.key(step_key), target, state.kernel_state)
            return MCMCState(_sites(target, new), info["lp"].sum(), new, key)

        return step_one(state) if is_prng_key(state.rng_key) else jax.vmap(step_one)(state)


def _sites(target: Target, state: Any) -> dict[str, Array]:
    """Discrete sites are integers, as NumPyro's own are."""
    return {
        x.name: x.unflattened(state.values[x.name]).astype(
            state.values[x.name].dtype if x.family.states is None else jnp.int32
        )
        for x in target.layers
    }


class BlockGibbs(samplers.BlockGibbs, NumPyroSampler):
    __doc__ = samplers.BlockGibbs.__doc__
