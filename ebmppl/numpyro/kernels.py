"""Kernels under NumPyro's `MCMC`, and as blocks of its `Gibbs`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from ebmppl.arrays import Array, Key
from ebmppl.kernels.base import Info
from ebmppl.numpyro.host import HOST
from ebmppl.ppl import (
    denoising_chain,
    driven_samplers,
    exchange_sampler,
    samplers,
    sweep_samplers,
    tempered_samplers,
)
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.data import Call
from ebmppl.ppl.host import Model

Args = tuple[Any, ...]
Kwargs = dict[str, Any] | None


class MCMCState(NamedTuple):
    z: dict[str, Array]
    """The value of each free site."""
    lp: Array
    """The unnormalized log density."""
    stats: Info
    """The kernel's other figures."""
    kernel_state: Any
    warmup_left: Array
    rng_key: Key


class NumPyroSampler(samplers.Sampler, MCMCKernel):
    """Any of our kernels as an `MCMCKernel`.

    The state holds no weights, and `sample` reads the model for itself, so nothing goes stale
    when the arguments change. That reading is compiled away.
    """

    _host = HOST
    sample_field = "z"
    default_fields = ("z", "lp", "stats")
    _sample_fn = None
    """While this is None, `MCMC` calls `init` for a resumed run too, which checks its arguments."""

    def init(
        self,
        rng_key: Key,
        num_warmup: int,
        init_params: Any,
        model_args: Args,
        model_kwargs: Kwargs,
    ) -> MCMCState:
        chains = () if is_prng_key(rng_key) else (len(rng_key),)
        with jax.ensure_compile_time_eval():  # so that parallel chains are checked as well
            declaration = self._read((model_args, model_kwargs or {}))
            data = self._read_data(declaration)
        target, given = declaration.target, samplers.flat_start(init_params, declaration, chains)

        def init_one(key: Key, values: Any) -> MCMCState:
            key, start_key = jax.random.split(key)
            start_key = HOST.ops.key(start_key)
            state = self._start(start_key, declaration, data, (), values)
            figures = jax.eval_shape(lambda: self._kernel.step(start_key, target, state, False)[1])
            info = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), figures)
            info["lp"] = target.log_density(state.values)
            return _wrapped(declaration, state, info, jnp.asarray(num_warmup, jnp.int32), key)

        if not chains:
            return init_one(rng_key, given)
        shape = (*chains, *declaration.rows)
        given = {n: jnp.broadcast_to(x, (*shape, x.shape[-1])) for n, x in given.items()}
        return jax.vmap(init_one)(rng_key, given)

    def sample(self, state: MCMCState, model_args: Args, model_kwargs: Kwargs) -> MCMCState:
        reader = self._reader()
        with jax.ensure_compile_time_eval():  # so that a fixed matrix shows its zeros
            declaration = reader.assemble(reader.record((model_args, model_kwargs or {})))
            declaration = self._specialized(declaration)

        def step_one(state: MCMCState) -> MCMCState:
            key, step_key = jax.random.split(state.rng_key)
            step_key, tune = HOST.ops.key(step_key), jnp.minimum(state.warmup_left, 1)
            new, info = self._kernel.step(step_key, declaration.target, state.kernel_state, tune)
            return _wrapped(declaration, new, info, state.warmup_left - tune, key)

        with HOST.ops.precisely():
            return step_one(state) if is_prng_key(state.rng_key) else jax.vmap(step_one)(state)

    def refresh(self, state: MCMCState, model_args: Args, model_kwargs: Kwargs) -> MCMCState:
        """A step reads nothing that depends on the other blocks from the state."""
        return state

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> Self:
        if not self._kernel.is_invariant or isinstance(self, ParallelTempering):
            raise ValueError(
                f"{type(self).__name__} can't be a block of a larger sampler, because what it "
                "carries from step to step goes stale whenever another block moves. Use "
                "BlockGibbs or TemperedTransitions."
            )
        if self._why_it_stands_alone is not None:
            raise ValueError(
                f"This can't be a block of a larger sampler: {self._why_it_stands_alone}"
            )
        wrapped = copy.copy(self)
        wrapped._model = wrapper(self._model)
        return wrapped

    def _run_model(self, call: Call) -> None:
        """With true draws, since `Gibbs` starts its chains from them."""
        args, kwargs = self._reader().converted(call)
        self._model(*args, **kwargs)


def _wrapped(declaration: Declaration, state: Any, info: Info, left: Array, key: Key) -> MCMCState:
    """Discrete sites are integers, as NumPyro's own are."""
    z = {name: declaration.to_site(name, x) for name, x in state.values.items()}
    for layer in declaration.target.layers:
        if layer.family.states is not None:
            z[layer.name] = z[layer.name].astype(jnp.int32)
    stats = {name: x for name, x in info.items() if name != "lp"}
    return MCMCState(z, info["lp"].sum(), stats, state, left, key)


class BlockGibbs(sweep_samplers.BlockGibbs, NumPyroSampler):
    __doc__ = sweep_samplers.BlockGibbs.__doc__


class GibbsWithGradients(sweep_samplers.GibbsWithGradients, NumPyroSampler):
    __doc__ = sweep_samplers.GibbsWithGradients.__doc__


class DiscreteLangevin(sweep_samplers.DiscreteLangevin, NumPyroSampler):
    __doc__ = sweep_samplers.DiscreteLangevin.__doc__


class CustomKernel(sweep_samplers.CustomKernel, NumPyroSampler):
    __doc__ = sweep_samplers.CustomKernel.__doc__


class ParallelTempering(tempered_samplers.ParallelTempering, NumPyroSampler):
    __doc__ = tempered_samplers.ParallelTempering.__doc__


class TemperedTransitions(tempered_samplers.TemperedTransitions, NumPyroSampler):
    __doc__ = tempered_samplers.TemperedTransitions.__doc__


class FastWeights(driven_samplers.FastWeights, NumPyroSampler):
    __doc__ = driven_samplers.FastWeights.__doc__


class Herding(driven_samplers.Herding, NumPyroSampler):
    __doc__ = driven_samplers.Herding.__doc__


class DenoisingChain(denoising_chain.DenoisingChain, NumPyroSampler):
    __doc__ = denoising_chain.DenoisingChain.__doc__


class Exchange(exchange_sampler.Exchange, NumPyroSampler):
    __doc__ = exchange_sampler.Exchange.__doc__
