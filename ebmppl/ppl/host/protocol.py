"""What shared code needs from Pyro or NumPyro."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from ebmppl.arrays import Array, Backend, Key, ProcessGroup, Shape
from ebmppl.errors import check_count
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network
from ebmppl.posteriors.stages import Unrolled
from ebmppl.ppl.host.operations import Known, Operation
from ebmppl.ppl.host.site_info import SiteInfo

Model: TypeAlias = Callable[..., Any]
Params: TypeAlias = dict[str, Any]
Preprocess: TypeAlias = Callable[[Key, Any], Any]
Message: TypeAlias = Any
"""An effect message. Both hosts use a dict with "type", "name", "value" and "infer"."""
Hook: TypeAlias = Callable[[Message], None]

FROZEN = "ebmppl_frozen"
"""The type that `freeze` gives a param's message. The hosts' own handlers pass it over."""

DATA_PLATE = {"pyro": "data", "numpyro": "data rows"}
"""The name of `data_plate`, by host. NumPyro would take it for a site or param of that name."""


R = TypeVar("R")
LossFunction: TypeAlias = Callable[[Key, Params, Any], tuple[Array, R]]


class Wrapper:
    """A model function that ebmppl has put around another, `model`."""

    model: Model
    keeps_the_density = False
    """Whether the result is still `model`, with at most other values for its params."""

    @property
    def bound_params(self) -> Params:
        """The values that this wrapper itself gives to params."""
        return {}


class UntraceableError(ValueError):
    """A model hands a site or an argument to code that the host's array library can't follow."""

    @classmethod
    def beyond(cls, library: str) -> Self:
        return cls(
            "The model hands the value of a site or of an argument to Python or NumPy (in an `if`, "
            "say), or lets it decide the size of an array, so what depends on it can't be traced. "
            f"Write that step with {library} alone, with `where` in place of a selection."
        )


class Optimizer(Protocol):
    """A host's optimizer, over parameters in their constrained form."""

    def init(self, params: Params, constraints: Mapping[str, Any]) -> Any:
        """The first state, for these params and each one's constraint or None."""

    def params(self, state: Any) -> Params:
        """The current values of the params, safe from later steps."""

    def step(
        self,
        state: Any,
        loss: LossFunction[R],
        key: Key,
        inputs: Any,
        processes: ProcessGroup,
        pace: Any,
    ) -> tuple[Any, Array, R]:
        """Take one step down `loss(key, params, inputs)`, averaged over the processes.

        `run_captured` may run the loss. `Host.adam` multiplies its step size by `pace`, and a
        caller's optimizer doesn't. Returns the new state, that average, and the loss's second
        result.
        """

    def with_rows(self, state: Any, name: str, is_new: Array, rows: Array) -> Any:
        """The state with the rows `is_new` of the `unit_norm` param `name` taken from `rows`."""

    def end_epoch(self, loss: float) -> None:
        """Tell a scheduler, if this is one, that an epoch has passed."""

    def saved(self, state: Any) -> Any:
        """Everything that the optimizer and its state carry, as plain data."""

    def restored(self, like: Any, saved: Any) -> Any:
        """Rebuild the state that was `saved`, in the form of the fresh state `like`."""


class AdamState(NamedTuple):
    """Adam's count of steps, its unconstrained params, and their mean squared gradients."""

    num_steps: int
    params: dict[str, np.ndarray]
    squares: dict[str, np.ndarray]


@runtime_checkable
class Adam(Optimizer, Protocol):
    """The optimizer from `Host.adam`. Without momentum, other code can take its steps for it."""

    step_sizes: np.ndarray
    momentum: float
    epsilon: float

    def opened(self, state: Any) -> AdamState:
        """The state in NumPy's arrays, which are only to be read."""

    def closed(self, like: Any, opened: AdamState) -> Any:
        """The inverse of `opened`, given an earlier state."""


class StateWatch(Protocol):
    """The state that networks held before a model ran, such as BatchNorm's statistics."""

    def changed(self) -> list[str]:
        """The names of whatever holds other state by now."""

    def undo(self) -> None:
        """Put the state back as it was."""


class Host(Protocol):
    """One probabilistic programming language. Instances are stateless, and pickle."""

    name: str
    """The name of the host's package: "pyro" or "numpyro"."""

    @property
    def ops(self) -> Backend:
        """The backend for the host's arrays."""

    # The primitives of a model.

    @property
    def dist(self) -> Any:
        """The host's module of distributions."""

    @property
    def our_dist(self) -> Any:
        """The module of the distributions that ebmppl adds."""

    def param(
        self, name: str, init: Array | Callable[[Key], Array], constraint: Any = None
    ) -> Array:
        """Make a `param` statement. `init` is its initial value, or draws that from a key."""

    def sample(self, name: str, distribution: Any, obs: Array | None = None) -> Array:
        """Make a `sample` statement, and return its value."""

    def plate(self, name: str, size: int, dim: int | None = None) -> AbstractContextManager[Any]:
        """Make a `plate` of `size` independent rows."""

    def plates_in_force(self) -> dict[int, int]:
        """The size of each plate around the caller, by its axis."""

    def factor(self, name: str, log_factor: Array) -> None:
        """Make a `factor` statement, which adds `log_factor` to the log density."""

    def deferred_factor(
        self, name: str, shape: Shape, compute: Callable[[], Array], infer: dict[str, Any]
    ) -> None:
        """Make a factor that is computed only if its log-probability is asked for."""

    def factors_are_ignored(self) -> bool:
        """Whether the whole model is masked out, as under `Predictive`."""

    def on_gradient(self, x: Array, action: Callable[[], None]) -> Array:
        """The value of `x`, made to call `action` if a gradient is taken through it."""

    # Effect handlers. Each of these contexts is a `Turn`, which other threads wait for.

    def intercept(self, before: Hook, after: Hook) -> AbstractContextManager[Any]:
        """A handler that calls `before` on each message, and `after` once it has its value."""

    def hidden(self) -> AbstractContextManager[Any]:
        """A context that keeps every statement from the handlers further out."""

    def isolated(self, seed: int | Key) -> AbstractContextManager[Any]:
        """A context that draws from `seed`, and leaves the host's global state as it was."""

    # Reading messages.

    def is_site(self, message: Message) -> bool:
        """Whether a message is a term of the density, not a plate's or handler's bookkeeping."""

    def is_deterministic(self, message: Message) -> bool:
        """Whether a message comes from a `deterministic` statement."""

    def describe(self, message: Message, earlier: Mapping[str, Message]) -> SiteInfo:
        """Read a sample statement's distribution. `earlier` has the messages before it, by name."""

    def stand_in(self, info: SiteInfo) -> Array:
        """A value for a free site that has a `family`, which costs nothing to make."""

    def draw(self, key: Key, distribution: Any, count: int, keeps_gradient: bool = False) -> Array:
        """Draw `count` values from one of the host's distributions, along a new first axis."""

    def site_value(self, value: Any, info: SiteInfo) -> Array:
        """A new array object for `value`, in the dtype that the site's distribution takes."""

    def initial_value(self, message: Message, use_store: bool) -> tuple[Any, bool]:
        """The value of a param that no handler bound, and whether it may have been trained."""

    def declared_shape(self, message: Message) -> Shape | None:
        """The shape of a param's initial value, if that is known without computing it."""

    def constraint(self, message: Message) -> Any | None:
        """A param's constraint, or None if it has none."""

    def same_array(self, a: Any, b: Any) -> bool:
        """Whether `a` and `b` are one array, as opposed to two that may be equal."""

    def dependencies(
        self, fn: Callable[[dict[str, Array]], dict[str, list[Array]]], inputs: dict[str, Array]
    ) -> dict[str, set[str]]:
        """For each output of `fn`, the names of the inputs that flow into it."""

    def record(
        self,
        fn: Callable[[dict[str, Array]], dict[str, Array]],
        inputs: Mapping[str, Array],
        followed: Collection[str],
    ) -> dict[str, Operation | Known]:
        """For each output of `fn`, the last of the operations that lead to it from `followed`.

        The other inputs may vary from call to call. Whatever else `fn` uses counts as fixed.
        """

    # Guides under the host's own SVI.

    def next_key(self) -> Key:
        """Take a random key from the handlers around the call, or from the global generator."""

    def is_plate(self, message: Message) -> bool:
        """Whether a message comes from a `plate` statement."""

    def point(
        self, name: str, value: Array, log_prob: Array, like: Message, row_weight: float, infer: Any
    ) -> None:
        """Make a sample statement with one outcome, in the plates of the statement `like`."""

    def plain(self, value: Any) -> Any:
        """A param's value as an array, or as dicts, lists and tuples of arrays."""

    def as_declared(self, message: Message, value: Any) -> Any:
        """A `plain` value in the classes that its `param` statement declares."""

    def bound_value(self, message: Message, value: Any) -> Any:
        """The current value of a param that was bound to `value`, and `SVI` may have trained."""

    def svi_value(self, message: Message, seen: set[str]) -> Any:
        """The value that a running `SVI` has for a param, or else the message's own.

        `seen` is the caller's to keep from step to step.
        """

    def stored_value(self, name: str) -> Array | None:
        """A param's value in the host's global store, if it has one."""

    def running_elbo(self) -> tuple[Model, tuple[Any, Any]] | None:
        """The model and the arguments of the host's own ELBO, if this thread is computing one."""

    # A caller's networks.

    def watching_state(self) -> AbstractContextManager[StateWatch]:
        """A context that notes the state of the networks that run inside it."""

    def note_copied(self, messages: Iterable[Message]) -> None:
        """Note that copies of these params are being trained, and not any network's own."""

    def was_left_behind(self, message: Message, value: Any) -> bool:
        """Whether a param's value is a network's own, just as it was when a copy was trained."""

    def weight_shapes(self, module: Any) -> dict[str, Shape] | None:
        """The shape of each of a network's weights by its dotted path, or None if it holds none."""

    def with_weights(self, module: Any, weights: Weights) -> Any:
        """The network with these weights, which is the same one if it can be changed."""

    def network(self, module: Any) -> Network | None:
        """Adapt a network of the host's own library, if `module` is one."""

    def module(self, network: Unrolled) -> Any:
        """The same function, as a network of the host's own library."""

    # Training.

    def optimizer(self, optimizer: Any) -> Optimizer:
        """Adapt anything that the host's `SVI` takes."""

    def adam(self, step_sizes: np.ndarray, momentum: float, epsilon: float) -> Optimizer:
        """Build Adam from the size of each step, β₁ and ε."""

    def unvalidated(self) -> AbstractContextManager[Any]:
        """A context that skips the distributions' own argument checks."""

    def allowing_pins(self) -> AbstractContextManager[Any]:
        """A context in which a discrete distribution may have infinite logits, to pin its units."""


def make_key(host: Host, seed: Any) -> Key:
    """Make a random key from a caller's `seed`."""
    if isinstance(seed, numbers.Number):
        seed = check_count("seed", seed, minimum=0)
        if seed >= 2**32:  # both hosts would drop the high bits
            raise ValueError(f"seed must be below 2**32, but it is {seed}.")
    return host.ops.key(seed)


def default_float(host: Host) -> Array:
    """A zero with the host's default floating dtype and device."""
    return host.ops.xp.zeros(())


def check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(
            f"model must be a model function, but it is a {type(model).__name__}. Pass the "
            "function itself, uncalled; from ebm.fit, pass result.model."
        )
