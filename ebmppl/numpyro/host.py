"""The `Host` protocol on NumPyro."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from ebmppl.arrays import Array, Backend, Key, Shape, jax_backend
from ebmppl.arrays.turns import Turn, Undo, attributes, contents
from ebmppl.internals import of_numpyro
from ebmppl.internals.call_stack import call_within
from ebmppl.numpyro import distributions, messages, modules, networks, operations, pytrees
from ebmppl.numpyro.optimizers import NumPyroOptimizer, ScheduledAdam
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network
from ebmppl.posteriors.stages import Unrolled
from ebmppl.ppl.data.columns import LabelledParams
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.operations import Known, Operation
from ebmppl.ppl.host.protocol import (
    Hook,
    Host,
    Message,
    Model,
    Optimizer,
    StateWatch,
    UntraceableError,
)
from ebmppl.ppl.host.site_info import SiteInfo


class _Intercept(Messenger):
    """A handler that calls `before` and `after` on each message."""

    def __init__(self, before: Hook, after: Hook) -> None:
        super().__init__()
        self.process_message, self.postprocess_message = before, after


class NumPyroHost:
    """The `Host` that runs models on NumPyro and JAX."""

    name = "numpyro"

    @property
    def ops(self) -> Backend:
        return jax_backend

    @property
    def dist(self) -> Any:
        return dist

    @property
    def our_dist(self) -> Any:
        return distributions

    def param(
        self, name: str, init: Array | Callable[[Key], Array], constraint: Any = None
    ) -> Array:
        return numpyro.param(name, init, constraint=constraint or dist.constraints.real)

    def sample(self, name: str, distribution: Any, obs: Array | None = None) -> Array:
        return numpyro.sample(name, distribution, obs=obs)

    def plate(self, name: str, size: int, dim: int | None = None) -> AbstractContextManager[Any]:
        return numpyro.plate(name, size, dim=dim)

    def plates_in_force(self) -> dict[int, int]:
        plates = [x for x in of_numpyro.handler_stack() if isinstance(x, numpyro.plate)]
        return {x.dim: x.subsample_size for x in plates if x.dim is not None}

    def factor(self, name: str, log_factor: Array) -> None:
        numpyro.factor(name, log_factor)

    def deferred_factor(
        self, name: str, shape: Shape, compute: Callable[[], Array], infer: dict[str, Any]
    ) -> None:
        unit, infer = messages.DeferredUnit(shape, compute), {**infer, "is_auxiliary": True}
        numpyro.sample(name, unit, obs=np.empty((*shape, 0)), infer=infer)

    def factors_are_ignored(self) -> bool:
        return numpyro.get_mask() is False

    def on_gradient(self, x: Array, action: Callable[[], None]) -> Array:
        def forward(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            action()
            return primals[0], tangents[0]

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(forward)
        return identity(x)

    def intercept(self, before: Hook, after: Hook) -> AbstractContextManager[Any]:
        return Turn(_handlers, around=_Intercept(before, after))

    def hidden(self) -> AbstractContextManager[Any]:
        return Turn(_handlers, around=numpyro.handlers.block())

    def isolated(self, seed: int | Key) -> AbstractContextManager[Any]:
        return Turn(_handlers, around=numpyro.handlers.seed(rng_seed=seed))

    def is_site(self, message: Message) -> bool:
        return not of_numpyro.is_left_by_do(message)

    def is_deterministic(self, message: Message) -> bool:
        return message["type"] == "deterministic"

    def describe(self, message: Message, earlier: Mapping[str, Message]) -> SiteInfo:
        return messages.REGISTRY.describe(message, earlier)

    def stand_in(self, info: SiteInfo) -> Array:
        if info.is_index:
            return np.broadcast_to(np.zeros((), np.int32), info.shape)
        if info.codec is not None:
            return info.codec.to_site(jnp.zeros(info.layer_shape))
        is_integer = info.declared is None or info.declared.family.has_integer_draws
        return np.broadcast_to(np.ones((), np.int32 if is_integer else float), info.shape)

    def draw(self, key: Key, distribution: Any, count: int, keeps_gradient: bool = False) -> Array:
        return distribution.sample(key, (count,))

    def site_value(self, value: Any, info: SiteInfo) -> Array:
        return jnp.array(value).astype(jnp.int32) if info.is_index else jnp.array(value)

    def initial_value(self, message: Message, use_store: bool) -> tuple[Any, bool]:
        value = message["fn"](*message["args"], **message["kwargs"])
        return value, modules.is_trained(value)

    def declared_shape(self, message: Message) -> Shape | None:
        return getattr(message["args"][0], "shape", None) if message["args"] else None

    def constraint(self, message: Message) -> Any | None:
        constraint = message["kwargs"].get("constraint")
        return (
            None
            if constraint in (dist.constraints.real, dist.constraints.real_vector)
            else constraint
        )

    def same_array(self, a: Any, b: Any) -> bool:
        return a is b

    def dependencies(
        self, fn: Callable[[dict[str, Array]], dict[str, list[Array]]], inputs: dict[str, Array]
    ) -> dict[str, set[str]]:
        try:
            flows = eval_provenance(lambda **inputs: fn(inputs), **inputs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise UntraceableError.beyond("jax.numpy") from error
        return {name: set().union(*sources) for name, sources in flows.items()}

    def record(
        self,
        fn: Callable[[dict[str, Array]], dict[str, Array]],
        inputs: Mapping[str, Array],
        followed: Collection[str],
    ) -> dict[str, Operation | Known]:
        return operations.record(fn, inputs, followed)

    def next_key(self) -> Key:
        with Turn():
            key = numpyro.prng_key()
        if key is None:
            raise ValueError("A guide draws random numbers. Call it under numpyro.handlers.seed.")
        return jax_backend.key(key)

    def is_plate(self, message: Message) -> bool:
        return message["type"] == "plate"

    def point(
        self, name: str, value: Array, log_prob: Array, like: Message, row_weight: float, infer: Any
    ) -> None:
        def place(message: Message) -> None:
            message["cond_indep_stack"] = list(like["cond_indep_stack"])
            message["scale"] = None if row_weight == 1 else row_weight

        with self.intercept(place, lambda message: None):
            outcome = dist.Delta(value, log_prob, like["fn"].event_dim, validate_args=False)
            numpyro.sample(name, outcome, infer=infer)

    def plain(self, value: Any) -> Any:
        return pytrees.plain(value)

    def as_declared(self, message: Message, value: Any) -> Any:
        def initial() -> Any:
            with self.hidden(), self.isolated(0):
                return self.initial_value(message, use_store=False)[0]

        return pytrees.rebuilt(message["name"], value, initial)

    def bound_value(self, message: Message, value: Any) -> Any:
        return self.as_declared(message, value)

    def svi_value(self, message: Message, seen: set[str]) -> Any:
        """The value that a running `SVI` substitutes for a param, or else the message's own.

        Were the statement itself let through, `SVI` would start from the guide's value.
        """
        held = of_numpyro.substituted_values()
        return next((x[message["name"]] for x in held if message["name"] in x), message["value"])

    def stored_value(self, name: str) -> Array | None:
        return None

    def running_elbo(self) -> tuple[Model, tuple[Any, Any]] | None:
        return call_within(numpyro.infer.ELBO)

    @contextmanager
    def watching_state(self) -> Iterator[StateWatch]:
        sites = modules.MutableSites()
        with self.intercept(lambda message: None, sites.note):
            yield sites

    def note_copied(self, messages: Iterable[Message]) -> None:
        """Do nothing, since no param here is trained in place: one that is unbound is untrained."""

    def was_left_behind(self, message: Message, value: Any) -> bool:
        return False

    def weight_shapes(self, module: Any) -> dict[str, Shape] | None:
        return modules.weight_shapes(module)

    def with_weights(self, module: Any, weights: Weights) -> Any:
        return modules.with_weights(module, weights)

    def network(self, module: Any) -> Network | None:
        return networks.network(module)

    def module(self, network: Unrolled) -> Any:
        return network

    def optimizer(self, optimizer: Any) -> Optimizer:
        return NumPyroOptimizer(optimizer)

    def adam(self, step_sizes: np.ndarray, momentum: float, epsilon: float) -> Optimizer:
        return ScheduledAdam(step_sizes, momentum, epsilon)

    def unvalidated(self) -> AbstractContextManager[Any]:
        return Turn(
            lambda: attributes(*of_numpyro.validation_flags()),
            change=lambda: numpyro.enable_validation(False),
        )

    def allowing_pins(self) -> AbstractContextManager[Any]:
        own = distributions.Spin, distributions.OneHot
        kinds = dist.BernoulliLogits, dist.CategoricalLogits, *own
        return Turn(
            lambda: attributes(*((kind, "arg_constraints") for kind in kinds)),
            change=lambda: of_numpyro.pass_infinite_logits(*kinds),
        )


def _handlers() -> Undo:
    return contents(of_numpyro.handler_stack())


jax.tree_util.register_pytree_node(
    LabelledParams,
    lambda x: ([dict(x)], tuple(x.columns.items())),
    lambda columns, parts: LabelledParams(parts[0], dict(columns)),
)

HOST: Host = NumPyroHost()


class OnNumPyro(Hosted):
    """The mixin that gives a shared class NumPyro as its host."""

    host = HOST
