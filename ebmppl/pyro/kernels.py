"""Kernels under Pyro's `MCMC` and `StreamingMCMC`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyro
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from ebmppl.arrays import Array, Key
from ebmppl.kernels.base import Kernel
from ebmppl.ppl import samplers
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.host import Model
from ebmppl.pyro.host import HOST
from ebmppl.pyro.workers import WorkerSeed


@dataclass
class _Chain:
    key: Key
    declaration: Declaration
    num_warmup: int
    state: Any
    lp: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sites = self.current()

    def current(self) -> dict[str, Array]:
        """Floats, because Pyro's `diagnostics` fails on integers."""
        return {
            x.name: x.unflattened(self.state.values[x.name]) for x in self.declaration.target.layers
        }


class PyroSampler(samplers.Sampler, MCMCKernel):
    """Any of our kernels as an `MCMCKernel`. The model is read once, as each chain starts."""

    host = HOST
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
            declaration = self._reader().read((args, kwargs))
        samplers.check_free_sites("save_params", self._saved or [], declaration)
        state = self._start(key, declaration, (), self._init_values or None)
        self._chain = _Chain(key, declaration, warmup_steps, state)

    def sample(self, params: dict[str, Array]) -> dict[str, Array]:
        chain = self._chain
        if chain is None:
            raise RuntimeError("The kernel is not set up. Run it with MCMC, or call setup first.")
        if params is not chain.sites:
            chain.state = self._start(chain.key, chain.declaration, (), params)
        chain.state, info = self._kernel.step(chain.key, chain.declaration.target, chain.state)
        chain.lp.append(float(info["lp"].sum()))
        chain.sites = chain.current()
        return chain.sites

    def diagnostics(self) -> dict[str, Any]:
        """ArviZ's `from_pyro` insists on "divergences", which a Gibbs sampler never has."""
        lp: list[float] = [] if self._chain is None else self._chain.lp[self._chain.num_warmup :]
        return {"divergences": [], "lp": lp}

    def cleanup(self) -> None:
        """Forget the start too, or sequential chains would all share it."""
        self.initial_params = None


class BlockGibbs(samplers.BlockGibbs, PyroSampler):
    __doc__ = samplers.BlockGibbs.__doc__
