"""Kernels under Pyro's `MCMC` and `StreamingMCMC`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from ebmppl.arrays import Array, Key
from ebmppl.density.batch import Batch
from ebmppl.kernels.base import Kernel
from ebmppl.ppl import (
    denoising_chain,
    driven_samplers,
    exchange_sampler,
    samplers,
    sweep_samplers,
    tempered_samplers,
)
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.host import Model
from ebmppl.pyro.host import HOST
from ebmppl.pyro.workers import WorkerSeed


@dataclass
class _Chain:
    key: Key
    declaration: Declaration
    data: Batch | None
    warmup_left: int
    state: Any
    stats: dict[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sites = self.current()

    def current(self) -> dict[str, Array]:
        """Floats, because Pyro's `diagnostics` fails on integers."""
        values, to_site = self.state.values, self.declaration.to_site
        return {name: to_site(name, x).to(x.dtype) for name, x in values.items()}


class PyroSampler(samplers.Sampler, MCMCKernel):
    """Any of our kernels as an `MCMCKernel`. The model is read once, as each chain starts."""

    _host = HOST
    _chain: _Chain | None

    def __init__(self, model: Model, kernel: Kernel) -> None:
        super().__init__(model, kernel)
        self.transforms: dict[str, Any] = {}
        self._seed = WorkerSeed()
        self._saved: list[str] | None = None
        self.cleanup()

    @property
    def save_params(self) -> list[str]:
        """Sorted, because `MCMC` packs draws in this order and unpacks them in sorted order."""
        return sorted(self.initial_params if self._saved is None else self._saved)

    @save_params.setter
    def save_params(self, names: Iterable[str]) -> None:
        self._saved = list(dict.fromkeys(names))

    @property
    def initial_params(self) -> Any:
        return self._init_values if self._chain is None else self._chain.sites

    @initial_params.setter
    def initial_params(self, values: Any) -> None:
        self._init_values, self._chain = values, None

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        key = self._seed.enter_run()
        with pyro.validation_enabled(True):
            declaration = self._read((args, kwargs))
            data = self._read_data(declaration)
        samplers.check_free_sites("save_params", self._saved or [], declaration)
        given = samplers.flat_start(self._init_values or None, declaration, ())
        state = self._start(key, declaration, data, (), given)
        self._chain = _Chain(key, declaration, data, warmup_steps, state)

    def sample(self, params: dict[str, Array]) -> dict[str, Array]:
        chain = self._chain
        if chain is None:
            raise RuntimeError("The kernel is not set up. Run it with MCMC, or call setup first.")
        if params is not chain.sites:
            given = samplers.flat_start(params, chain.declaration, ())
            chain.state = self._start(chain.key, chain.declaration, chain.data, (), given)
        tune, chain.warmup_left = chain.warmup_left > 0, chain.warmup_left - 1
        with torch.no_grad(), HOST.ops.precisely():
            chain.state, info = self._kernel.step(
                chain.key, chain.declaration.target, chain.state, tune
            )
        if not tune:
            for name, x in (info | {"lp": info["lp"].sum()}).items():
                chain.stats.setdefault(name, []).append(x.tolist())
        chain.sites = chain.current()
        return chain.sites

    def diagnostics(self) -> dict[str, Any]:
        """Each draw's figures, and the "divergences" that ArviZ's `from_pyro` insists on."""
        stats = {} if self._chain is None else self._chain.stats
        divergences = [i for i, x in enumerate(stats.get("diverging", [])) if np.any(x)]
        return {"divergences": divergences, "stats": stats}

    def cleanup(self) -> None:
        """Forget the start too, or sequential chains would all share it."""
        self.initial_params = None


class BlockGibbs(sweep_samplers.BlockGibbs, PyroSampler):
    __doc__ = sweep_samplers.BlockGibbs.__doc__


class GibbsWithGradients(sweep_samplers.GibbsWithGradients, PyroSampler):
    __doc__ = sweep_samplers.GibbsWithGradients.__doc__


class DiscreteLangevin(sweep_samplers.DiscreteLangevin, PyroSampler):
    __doc__ = sweep_samplers.DiscreteLangevin.__doc__


class CustomKernel(sweep_samplers.CustomKernel, PyroSampler):
    __doc__ = sweep_samplers.CustomKernel.__doc__


class ParallelTempering(tempered_samplers.ParallelTempering, PyroSampler):
    __doc__ = tempered_samplers.ParallelTempering.__doc__


class TemperedTransitions(tempered_samplers.TemperedTransitions, PyroSampler):
    __doc__ = tempered_samplers.TemperedTransitions.__doc__


class FastWeights(driven_samplers.FastWeights, PyroSampler):
    __doc__ = driven_samplers.FastWeights.__doc__


class Herding(driven_samplers.Herding, PyroSampler):
    __doc__ = driven_samplers.Herding.__doc__


class DenoisingChain(denoising_chain.DenoisingChain, PyroSampler):
    __doc__ = denoising_chain.DenoisingChain.__doc__


class Exchange(exchange_sampler.Exchange, PyroSampler):
    __doc__ = exchange_sampler.Exchange.__doc__
