"""Kernels as a caller meets them: bound to a model. Each host adds its `MCMCKernel` interface."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density.batch import Batch
from ebmppl.density.self_coupling import sparsified
from ebmppl.density.target import Values
from ebmppl.diagnostics.conversion import Columns, Groups
from ebmppl.errors import quoted
from ebmppl.kernels.base import Kernel, compiled_start
from ebmppl.kernels.collect import Arrays
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.data.conversion import Call, in_order
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.placement import placed_call
from ebmppl.ppl.host.protocol import Host, Message, Model, check_model
from ebmppl.ppl.host.reprs import ShownAsCalled
from ebmppl.ppl.tracing import records
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_values
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.tracing.roles import Reading

_NUM_CHAINS = 100


class BoundKernel(ShownAsCalled, Hosted):
    """A Markov kernel as a caller meets it: bound to the model whose free sites it samples.

    A subclass checks its arguments and builds its core. `run_chains` and each host's `MCMC` then
    take the same steps, and use only the names here that have no underscore:

    1. `read_model(call)` gives the traced model, after `specialized` has adapted its target.
    2. `side_input(traced)` gives whatever else the core needs in order to start.
    3. `start_chains(...)` gives the first state, and `running_core.step` each later one.

    Each has a default that suits a kernel which needs nothing but its target.

    Attributes:
        model_fn: the model function.
        core: the pure `Kernel`.
    """

    why_not_composable: str | None = None
    """Why other code can't run this kernel on its own targets, and what to use; None if it can."""
    _reads_plain_code = False
    """Only a kernel that 0.1.0 pickled keeps this value, so that its chains go on as they began."""
    _reading: Reading | None = None
    """The structure that `read_model` found, which can't be checked on traced values."""
    _adds_row = False

    def __init__(self, model: Model, core: Kernel) -> None:
        check_model(model)
        self.model_fn, self.core, self._reads_plain_code = model, core, True

    @property
    def model(self) -> Model:
        """The model as ArviZ's converters should see it. It compares equal to the model itself."""
        return _FreeSites(self)

    def run_model(self, call: Call) -> None:
        """Run the model once under the handlers in force, with its arguments converted."""
        self.model_reader().trace_call(call)

    def for_arviz(self, draws: Arrays, call: Call) -> tuple[Groups, Columns]:
        """The groups for the draws of the host's `MCMC`, and the names of columns."""
        work = partial(records.for_arviz, self.model_reader(), self.pointwise, draws, call)
        return placed_call(self.host, work, self, call)

    def pointwise(self, draws: Arrays, call: Call) -> Arrays:
        """The log-likelihood of each row at each draw, if it is cheap and includes log Z."""
        return {}

    def model_reader(self) -> ModelReader:
        """A reader for the model that this kernel samples, with its observed sites held fixed."""
        reader = ModelReader(self.host, self.model_fn, has_data=False)
        reader.reads_plain_code = self._reads_plain_code
        return reader

    def read_model(self, call: Call) -> TracedModel:
        """Trace and check the model on these arguments, and specialize it for a run."""
        traced = self.model_reader().read(call)
        self._reading, self._adds_row = traced.reading, traced.trace.adds_row
        self.check_applies(traced)
        return self.specialized(traced)

    def reread_model(self, call: Call) -> TracedModel:
        """The result of the last `read_model`, for arguments whose values may be out of sight."""
        reader = self.model_reader()
        reader.reading, reader.adds_row = self._reading, self._adds_row
        return self.specialized(reader.assemble(reader.trace_call(call)))

    @property
    def running_core(self) -> Kernel:
        """The kernel that steps on the target of the last `read_model`."""
        return self.core

    def default_num_chains(self, traced: TracedModel) -> int:
        return _NUM_CHAINS

    def check_applies(self, traced: TracedModel) -> None:
        """Refuse a model that this kernel is to sample or to train, if it doesn't suit."""

    def specialized(self, traced: TracedModel) -> TracedModel:
        """The traced model, with its target in the form that this kernel runs best on."""
        if not (self.core.is_invariant or self.core.is_approximate):  # it moves the weights
            return traced
        return traced.with_target(sparsified(traced.target))

    def side_input(self, traced: TracedModel) -> Any:
        """What this kernel was given beside its model, such as data, checked and ready for it."""
        return None

    def default_start(self, data: Batch | None, chains: Shape) -> Values:
        """The starting values by site when the caller gives none. Sites left out are drawn."""
        return {}

    def check_thinning(self, thinning: int) -> None:
        """Warn if this kernel's draws lose by being thinned."""

    def start_chains(
        self,
        key: Key,
        traced: TracedModel,
        data: Any,
        chains: Shape,
        given: Values,
    ) -> Any:
        """The first state of chains with the leading shape `chains`."""
        given, batch_shape = (
            given or self.default_start(data, chains),
            (*chains, *traced.rows),
        )
        return compiled_start(key, traced.target, self.running_core, batch_shape, given, data)


class _FreeSites(HasMovedFields):
    """A model with its observed sites and factors hidden.

    ArviZ would export each as a pointwise log-likelihood, which without log Z it is not, and `loo`
    would then be silently meaningless.
    """

    def __init__(self, kernel: BoundKernel) -> None:
        self.kernel = kernel

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        def hide_observed(message: Message) -> None:
            if message["type"] == "sample" and message["is_observed"]:
                message["stop"] = True

        with self.kernel.host.intercept(hide_observed, lambda message: None):
            self.kernel.run_model((args, kwargs))

    def __eq__(self, other: object) -> bool:
        """Compare as the model does, since NumPyro's `Gibbs` needs its blocks to share one."""
        return self.kernel.model_fn == (
            other.kernel.model_fn if isinstance(other, _FreeSites) else other
        )

    def __hash__(self) -> int:
        return hash(self.kernel.model_fn)


def expects_divergences(traced: TracedModel) -> bool:
    """Whether the statistics must have "diverging", even if no step is one of HMC.

    A caller who expects HMC needn't know whether plain code was read as conjugate.
    """
    return bool(traced.reading) and not all(x.family.is_discrete for x in traced.target.layers)


def check_kernel(host: Host, kernel: Any) -> None:
    """Refuse anything but one of this host's kernels."""
    if not isinstance(kernel, BoundKernel):
        raise TypeError(
            "kernel must be an ebmppl kernel, such as ebm.BlockGibbs(model), but it is "
            f"{kernel!r:.80}."
        )
    if kernel.host.name != host.name:
        raise TypeError(
            f"This kernel comes from ebmppl.{kernel.host.name}, but it was given to "
            f"ebmppl.{host.name}. Use one of them throughout."
        )


def inner_kernel(
    host: Host, kernel: Any, user: str, fix: str = "", *, may_be_approximate: bool = False
) -> Kernel:
    """The core of `kernel`, checked for a `user` that will run it on targets of its own."""
    check_kernel(host, kernel)
    if not (kernel.core.is_invariant or (may_be_approximate and kernel.core.is_approximate)):
        what = repr(kernel) if kernel.core.is_approximate else type(kernel).__name__
        raise ValueError(
            f"{user} needs a kernel that samples the model, but {what} doesn't leave the model's "
            f"distribution invariant. Use ebm.BlockGibbs(model){fix}."
        )
    if kernel.why_not_composable is not None:
        raise ValueError(f"{user} can't run this kernel: {kernel.why_not_composable}")
    return kernel.core


def check_free_sites(option: str, names: Any, traced: TracedModel) -> None:
    """Refuse any of `names` that is not a free site. `option` says where they were given."""
    if unknown := [name for name in names if name not in traced.target.names]:
        raise ValueError(
            f"{option} names {quoted(unknown)}, but the model's free sites are "
            f"{quoted(traced.target.names)}. Choose among those."
        )


def flat_start(init_values: Any, traced: TracedModel, chains: Shape) -> Values:
    """A caller's starting values, checked, as their layers hold them."""
    if init_values is None:
        return {}
    if not isinstance(init_values, Mapping):
        raise TypeError(
            f"The initial values must be a dict by site name, not a {type(init_values).__name__}."
        )
    check_free_sites("The dict of initial values", init_values, traced)
    return {name: _flat_site(name, x, traced, chains) for name, x in init_values.items()}


def _flat_site(name: str, x: Any, traced: TracedModel, chains: Shape) -> Array:
    target, info = traced.target, traced.trace.sites[name].info
    ops, layer = target.ops, target[name]
    if ops.is_concrete(x):
        names, axis = traced.trace.columns.get(name), traced.trace.sites[name].column_axis
        x = in_order(x, names, f"The initial values of {name!r}", axis).copy()
    shapes = [(*chains, *info.shape), info.shape, info.shape[len(traced.rows) :]]
    if tuple(x.shape) == info.event_shape != shapes[-1]:  # one value for every place in its plates
        x = ops.xp.broadcast_to(ops.asarray(x), shapes[-1])
    if tuple(x.shape) not in shapes:
        raise ValueError(
            f"The initial values of {name!r} have the shape {tuple(x.shape)}, but they need one "
            f"of {list(dict.fromkeys(shapes))}: a value for each chain, or one for all."
        )
    x, given = ops.asarray(x, target.offset), x
    if info.codec is None:
        if isinstance(given, np.ndarray):
            check_values(name, layer.family, given)
        return layer.flattened(x)
    if layer.prior is None:
        flat = layer.flattened(info.codec.from_site(x))
    else:
        flat = layer.flattened(ops.xp.where(layer.prior.inside(x) == x, x, np.nan))
    if ops.is_concrete(flat) and not layer.family.contains(ops.to_numpy(flat)).all():
        raise ValueError(
            f"Site {name!r} is {info.label}, and some of its initial values lie outside its "
            "support or on its edge. Start it from values inside."
        )
    return flat
