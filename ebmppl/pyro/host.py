"""The `Host` protocol on Pyro."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.util import site_is_subsample

from ebmppl.arrays import Array, Backend, Key, Shape, torch_backend
from ebmppl.arrays.base import RawKey
from ebmppl.arrays.turns import Turn
from ebmppl.internals import of_pyro
from ebmppl.internals.call_stack import call_within
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network
from ebmppl.posteriors.stages import Unrolled
from ebmppl.ppl.data.conversion import as_numpy
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.operations import Known, Operation
from ebmppl.ppl.host.protocol import Hook, Host, Message, Model, Optimizer, StateWatch
from ebmppl.ppl.host.site_info import SiteInfo
from ebmppl.pyro import (
    distributions,
    global_state,
    messages,
    modules,
    operations,
    provenance,
    store,
)
from ebmppl.pyro.handlers import Intercept, declared_value
from ebmppl.pyro.networks import TorchNetwork, UnrolledModule
from ebmppl.pyro.optimizers import PyroOptimizer, ScheduledAdam


class PyroHost:
    """The `Host` that runs models on Pyro and torch."""

    name = "pyro"

    @property
    def ops(self) -> Backend:
        return torch_backend

    @property
    def dist(self) -> Any:
        return dist

    @property
    def our_dist(self) -> Any:
        return distributions

    def param(
        self, name: str, init: Array | Callable[[Key], Array], constraint: Any = None
    ) -> Array:
        start = (lambda: init(torch_backend.key(None))) if callable(init) else init
        return pyro.param(name, start, constraint=constraint or dist.constraints.real)

    def sample(self, name: str, distribution: Any, obs: Array | None = None) -> Array:
        return pyro.sample(name, distribution, obs=obs)

    def plate(self, name: str, size: int, dim: int | None = None) -> AbstractContextManager[Any]:
        return pyro.plate(name, size, dim=dim)

    def plates_in_force(self) -> dict[int, int]:
        plates = [x for x in of_pyro.handler_stacks()[0] if isinstance(x, pyro.plate)]
        return {x.dim: x.subsample_size for x in plates if x.dim is not None}

    def factor(self, name: str, log_factor: Array) -> None:
        if pyro.poutine.runtime.am_i_wrapped():  # or else Pyro warns of a stray observation
            pyro.factor(name, log_factor)

    def deferred_factor(
        self, name: str, shape: Shape, compute: Callable[[], Array], infer: dict[str, Any]
    ) -> None:
        unit, infer = messages.DeferredUnit(shape, compute), {**infer, "is_auxiliary": True}
        pyro.sample(name, unit, obs=torch.empty((*shape, 0)), infer=infer)

    def factors_are_ignored(self) -> bool:
        return pyro.poutine.get_mask() is False

    def on_gradient(self, x: Array, action: Callable[[], None]) -> Array:
        x = x[...]
        if x.requires_grad:
            x.register_hook(lambda gradient: action())
        return x

    def intercept(self, before: Hook, after: Hook) -> AbstractContextManager[Any]:
        return global_state.handled_by(Intercept(before, after))

    def hidden(self) -> AbstractContextManager[Any]:
        return global_state.handled_by(pyro.poutine.block())

    def isolated(self, seed: int | RawKey) -> AbstractContextManager[Any]:
        if not isinstance(seed, int):
            seed = int(torch.randint(2**62, (), generator=seed, device=seed.device))
        return global_state.seeded(seed)

    def is_site(self, message: Message) -> bool:
        is_unused = of_pyro.is_left_by_do(message) or of_pyro.is_deterministic(message)
        return not (is_unused or site_is_subsample(message))

    def is_deterministic(self, message: Message) -> bool:
        return message["type"] == "sample" and of_pyro.is_deterministic(message)

    def describe(self, message: Message, earlier: Mapping[str, Message]) -> SiteInfo:
        return messages.REGISTRY.describe(message, earlier)

    def stand_in(self, info: SiteInfo) -> Array:
        if info.is_index:
            return torch.zeros((), dtype=torch.int64).expand(info.shape)
        if info.codec is not None:
            return info.codec.to_site(torch.zeros(info.layer_shape))
        if info.declared is None:  # counts, which a coupling may yet make a layer
            return torch.ones(()).expand(info.shape)
        return torch_backend.placed(info.declared.bias.new_ones(())).expand(info.shape)

    def draw(self, key: Key, distribution: Any, count: int, keeps_gradient: bool = False) -> Array:
        is_smooth = keeps_gradient and distribution.has_rsample
        with self.isolated(key):
            return (distribution.rsample if is_smooth else distribution.sample)((count,))

    def site_value(self, value: Any, info: SiteInfo) -> Array:
        if not torch.is_tensor(value):
            value = torch_backend.asarray(as_numpy(value, "An observed value"))
        if info.is_index:  # a missing label stands at 0, so that the model may index with it
            value = (value.nan_to_num(0.0) if value.is_floating_point() else value).long()
        elif info.declared is not None:
            bias = info.declared.bias
            value = value.to(bias.dtype if bias.is_floating_point() else torch.get_default_dtype())
        return value[...]

    def initial_value(self, message: Message, use_store: bool) -> tuple[Any, bool]:
        name, declared, params = message["name"], declared_value(message), pyro.get_param_store()
        if declared is None or (use_store and name in params):
            return params[name], True
        value = declared() if callable(declared) else declared
        return value, isinstance(value, torch.nn.Parameter)  # a network is trained in place

    def declared_shape(self, message: Message) -> Shape | None:
        declared = declared_value(message)
        return tuple(declared.shape) if torch.is_tensor(declared) else None

    def constraint(self, message: Message) -> Any | None:
        constraint = message["kwargs"].get("constraint")
        if declared_value(message) is None:
            constraint = global_state.stored_constraint(message["name"])
        return (
            None
            if constraint in (dist.constraints.real, dist.constraints.real_vector)
            else constraint
        )

    def same_array(self, a: Any, b: Any) -> bool:
        return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())

    def dependencies(
        self, fn: Callable[[dict[str, Array]], dict[str, list[Array]]], inputs: dict[str, Array]
    ) -> dict[str, set[str]]:
        return provenance.dependencies(fn, inputs)

    def record(
        self,
        fn: Callable[[dict[str, Array]], dict[str, Array]],
        inputs: Mapping[str, Array],
        followed: Collection[str],
    ) -> dict[str, Operation | Known]:
        return operations.record(fn, inputs, followed)

    def next_key(self) -> Key:
        return torch_backend.key(None)

    def is_plate(self, message: Message) -> bool:
        return message["type"] == "sample" and site_is_subsample(message)

    def point(
        self, name: str, value: Array, log_prob: Array, like: Message, row_weight: float, infer: Any
    ) -> None:
        def place(message: Message) -> None:
            message.update(cond_indep_stack=like["cond_indep_stack"], scale=row_weight)

        with self.intercept(place, lambda message: None):
            outcome = messages.Point(value, log_prob, like["fn"].event_dim, validate_args=False)
            pyro.sample(name, outcome, infer=infer)

    def plain(self, value: Any) -> Any:
        return value

    def as_declared(self, message: Message, value: Any) -> Any:
        return value

    def bound_value(self, message: Message, value: Any) -> Any:
        return store.continued(message, value) if of_pyro.is_under_svi() else value

    def svi_value(self, message: Message, seen: set[str]) -> Any:
        if not of_pyro.is_under_svi():
            return message["value"]
        return store.from_the_first_step(message, seen)

    def stored_value(self, name: str) -> Array | None:
        with Turn():
            params = pyro.get_param_store()
            return params.get_param(name) if name in params else None

    def running_elbo(self) -> tuple[Model, tuple[Any, Any]] | None:
        return call_within(pyro.infer.ELBO)

    def watching_state(self) -> AbstractContextManager[StateWatch]:
        return modules.watching_state()

    def note_copied(self, messages: Iterable[Message]) -> None:
        modules.note_copied(messages)

    def was_left_behind(self, message: Message, value: Any) -> bool:
        return modules.was_left_behind(message, value)

    def weight_shapes(self, module: Any) -> dict[str, Shape] | None:
        return modules.weight_shapes(module)

    def with_weights(self, module: Any, weights: Weights) -> Any:
        return modules.with_weights(module, weights)

    def network(self, module: Any) -> Network | None:
        return TorchNetwork(module) if isinstance(module, torch.nn.Module) else None

    def module(self, network: Unrolled) -> Any:
        return UnrolledModule(network)

    def optimizer(self, optimizer: Any) -> Optimizer:
        return PyroOptimizer(optimizer)

    def adam(self, step_sizes: np.ndarray, momentum: float, epsilon: float) -> Optimizer:
        return ScheduledAdam(step_sizes, momentum, epsilon)

    def unvalidated(self) -> AbstractContextManager[Any]:
        return global_state.validating(False)

    def allowing_pins(self) -> AbstractContextManager[Any]:
        return nullcontext()  # torch refuses only NaN


HOST: Host = PyroHost()


class OnPyro(Hosted):
    """The mixin that gives a shared class Pyro as its host."""

    host = HOST
