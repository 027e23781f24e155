"""Kernels as a caller meets them: bound to a model. Each host adds its `MCMCKernel` interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density.batch import Batch
from ebmppl.density.self_coupling import sparsified
from ebmppl.density.target import Values
from ebmppl.errors import quoted
from ebmppl.kernels.base import Kernel, compiled_start
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.binding import check_model
from ebmppl.ppl.checks import check_values
from ebmppl.ppl.columns import Names
from ebmppl.ppl.data import Call, as_numpy
from ebmppl.ppl.host import Host, Hosted, Message, Model
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.reprs import ShownAsCalled


class Sampler(ShownAsCalled, Hosted):
    """A Markov kernel, and the model whose free sites it samples."""

    _why_it_stands_alone: str | None = None
    """For a kernel that needs more than a target, why, and what to use in its place."""

    def __init__(self, model: Model, kernel: Kernel) -> None:
        check_model(model)
        self._model, self._kernel = model, kernel

    @property
    def model(self) -> Model:
        """The model as ArviZ's converters should see it. It compares equal to the model itself."""
        return _FreeSites(self)

    def _run_model(self, call: Call) -> None:
        self._reader().record(call)

    def _columns(self, call: Call) -> dict[str, Names]:
        """For `to_arviz`."""
        return self._reader().record(call).columns

    def _reader(self) -> Reader:
        return Reader(self._host, self._model, has_data=False)

    def _read(self, call: Call) -> Declaration:
        """The checked model, for a run."""
        return self._specialized(self._reader().read(call))

    def _specialized(self, declaration: Declaration) -> Declaration:
        if not self._kernel.is_invariant:  # it moves the weights
            return declaration
        return declaration.with_target(sparsified(declaration.target).for_many_sweeps())

    def _read_data(self, declaration: Declaration) -> Any:
        """What this kernel was given beside its model, such as data, checked and ready for it."""
        return None

    def _default_start(self, data: Batch | None, chains: Shape) -> Values:
        return {}

    def _check_thinning(self, thinning: int) -> None:
        """Warn if this kernel's draws lose by being thinned."""

    def _start(
        self,
        key: Key,
        declaration: Declaration,
        data: Batch | None,
        chains: Shape,
        given: Values,
    ) -> Any:
        """The first state of chains with the leading shape `chains`."""
        given, batch_shape = (
            given or self._default_start(data, chains),
            (*chains, *declaration.rows),
        )
        return compiled_start(key, declaration.target, self._kernel, batch_shape, given, data)


class _FreeSites:
    """A model with its observed sites and factors hidden.

    ArviZ would export each as a pointwise log-likelihood, which without log Z it is not, and `loo`
    would then be silently meaningless.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        def hide_observed(message: Message) -> None:
            if message["type"] == "sample" and message["is_observed"]:
                message["stop"] = True

        with self._sampler._host.intercept(hide_observed, lambda message: None):
            self._sampler._run_model((args, kwargs))

    def __eq__(self, other: object) -> bool:
        """NumPyro's `Gibbs` insists that its blocks share one model."""
        return self._sampler._model == (
            other._sampler._model if isinstance(other, _FreeSites) else other
        )

    def __hash__(self) -> int:
        return hash(self._sampler._model)


def check_sampler(host: Host, kernel: Any) -> None:
    if not isinstance(kernel, Sampler):
        raise TypeError(
            "kernel must be an ebmppl kernel, such as ebm.BlockGibbs(model), but it is "
            f"{kernel!r:.80}."
        )
    if kernel._host.name != host.name:
        raise TypeError(
            f"This kernel comes from ebmppl.{kernel._host.name}, but it was given to "
            f"ebmppl.{host.name}. Use one of them throughout."
        )


def inner_kernel(host: Host, kernel: Any, user: str, fix: str = "") -> Kernel:
    """What `kernel` runs, for a `user` that will run it on targets of its own."""
    check_sampler(host, kernel)
    if not kernel._kernel.is_invariant:
        raise ValueError(
            f"{user} needs a kernel that samples the model, but {type(kernel).__name__} doesn't "
            f"leave the model's distribution invariant. Use ebm.BlockGibbs(model){fix}."
        )
    if kernel._why_it_stands_alone is not None:
        raise ValueError(f"{user} can't run this kernel: {kernel._why_it_stands_alone}")
    return kernel._kernel


def check_free_sites(option: str, names: Any, declaration: Declaration) -> None:
    if unknown := [name for name in names if name not in declaration.target.names]:
        raise ValueError(
            f"{option} names {quoted(unknown)}, but the model's free sites are "
            f"{quoted(declaration.target.names)}. Choose among those."
        )


def flat_start(init_values: Any, declaration: Declaration, chains: Shape) -> Values:
    """A caller's starting values, checked, as their layers hold them."""
    if init_values is None:
        return {}
    if not isinstance(init_values, Mapping):
        raise TypeError(
            f"The initial values must be a dict by site name, not a {type(init_values).__name__}."
        )
    check_free_sites("The dict of initial values", init_values, declaration)
    return {name: _flat_site(name, x, declaration, chains) for name, x in init_values.items()}


def _flat_site(name: str, x: Any, declaration: Declaration, chains: Shape) -> Array:
    target, about = declaration.target, declaration.recording.sites[name].about
    ops, layer = target.ops, target[name]
    if ops.is_concrete(x):
        x = as_numpy(x, f"The initial values of {name!r}")
    shapes = [(*chains, *about.shape), about.shape, about.shape[len(declaration.rows) :]]
    if tuple(x.shape) not in shapes:
        raise ValueError(
            f"The initial values of {name!r} have the shape {tuple(x.shape)}, but they need one "
            f"of {list(dict.fromkeys(shapes))}: a value for each chain, or one for all."
        )
    x, given = ops.asarray(x, target.offset), x
    if about.codec is None:
        if isinstance(given, np.ndarray):
            check_values(name, layer.family, given)
        return layer.flattened(x)
    if layer.prior is None:
        flat = layer.flattened(about.codec.from_site(x))
    else:
        flat = layer.flattened(ops.xp.where(layer.prior.inside(x) == x, x, np.nan))
    if ops.is_concrete(flat) and not layer.family.contains(ops.to_numpy(flat)).all():
        raise ValueError(
            f"Site {name!r} is {about.label}, and some of its initial values lie outside its "
            "support or on its edge. Start it from values inside."
        )
    return flat
