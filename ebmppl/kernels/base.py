"""The interface that every kernel implements, and the functions that start and step chains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from ebmppl.arrays import Array, Key, Shape, backend, capturable, compiled
from ebmppl.density.batch import Batch
from ebmppl.density.independent import draw_apart
from ebmppl.density.references import broadened, made_proper
from ebmppl.density.target import Target, Values

Info = dict[str, Array]
"""A step's statistics, whose leading axes are the batch's. "lp" is the unnormalized log density."""


class Tune(Protocol):
    """Whether a step may adapt the kernel's tuning: a bool, or a 0 or 1. It may be traced.

    It is used as a factor, so that a compiled step needs no branch.
    """

    def __mul__(self, other: Any, /) -> Any: ...
    def __rmul__(self, other: Any, /) -> Any: ...
    def __radd__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...


class KernelState(Protocol):
    """The state of a kernel: a tree of arrays, whose leading axes count chains and rows."""

    @property
    def values(self) -> Values:
        """The current draw of each layer."""


S = TypeVar("S", bound=KernelState)
D = TypeVar("D")

_START_SCALE = 1.0


class ChainState(NamedTuple):
    """The state of a plain kernel: each layer's current values, and the kernel's tuning."""

    values: Values
    tuning: dict[str, Any]
    """Step sizes and the like, for each copy. They cache nothing, so values can be swapped in."""


class Kernel(ABC, Generic[S, D]):
    """A Markov transition on states of type S. Instances hold settings only, and are hashable.

    The target is an argument because training changes it between steps. D is whatever else the
    kernel needs in order to start: for most, the rows that their chains are to be compared with.
    """

    is_invariant: ClassVar[bool] = True
    """Whether a step leaves the target's distribution as it is."""
    is_approximate: ClassVar[bool] = False
    """Whether a kernel that isn't invariant still comes near enough to the target to train with."""
    needs_tuning: ClassVar[bool] = False
    """Whether it is of no use until it has tuned itself."""
    can_be_a_block: ClassVar[bool] = True
    """Whether the state stays valid when another kernel changes the target between steps."""
    mixing_advice: ClassVar[str] = "Raise num_temperatures or num_steps, or train for less long."
    """Advice on what to try if persistent chains stop mixing under this kernel."""

    @abstractmethod
    def init(self, target: Target, values: Values, data: D) -> S:
        """The kernel's first state, with its chains at `values`."""

    @abstractmethod
    def step(self, key: Key, target: Target, state: S, tune: Tune) -> tuple[S, Info]:
        """Take one step, and return the next state and the step's statistics."""

    def leap(self, key: Key, target: Target, state: S, count: Any, tune: Tune) -> S | None:
        """The state after `count` steps, if there is a quicker way than one at a time."""
        return None


class PlainKernel(Kernel[ChainState, Batch | None]):
    """A kernel whose state is a `ChainState`, so that it can be tempered."""

    mixing_advice = "Use objective=ebm.PersistentCD(ebm.ModeJumps(model)), as fit does by default."

    def init(self, target: Target, values: Values, data: Batch | None) -> ChainState:
        return ChainState(values, {})

    def noise(self, key: Key, target: Target, batch_shape: Shape) -> Values:
        """Values from which chains can start afresh."""
        return first_values(key, target, batch_shape, {})

    @abstractmethod
    def reversed(self) -> PlainKernel:
        """The kernel T̃ with p(x) T(x → y) = p(y) T̃(y → x), at the same tuning."""


def batch_shape_of(values: Values) -> Shape:
    return tuple(next(iter(values.values())).shape[:-1])


def first_values(key: Key, target: Target, batch_shape: Shape, given: Values) -> Values:
    """Draw the values at which chains start, with the layers in `given` at those values.

    The other layers are drawn from their conditionals; were they left at random, the first sweep
    would redraw the given ones from that noise. With nothing given, discrete layers start
    uniformly at random, so that chains are spread widely enough for R-hat to see separate modes.
    """
    ops, guesses = backend(key), {} if target.remainder is None else target.remainder.guesses
    if not (given or guesses or target.links):
        return draw_apart(key, [broadened(x, _START_SCALE) for x in target.layers], batch_shape)
    values = {
        name: target[name].pinned(ops.xp.broadcast_to(x, (*batch_shape, target[name].size)))
        for name, x in given.items()
    }
    for layer, layer_key in zip(target.layers, ops.split(key, len(target.layers)), strict=True):
        if layer.name not in given:
            if layer.name in guesses:
                layer = layer.with_natural(guesses[layer.name])
            elif given or target.link_to(layer.name):
                layer = made_proper(target.conditional(layer.name, values), _START_SCALE)
            else:
                layer = broadened(layer, _START_SCALE)
            values[layer.name] = layer.sample(layer_key, batch_shape)
    return values


def start(
    key: Key,
    target: Target,
    kernel: Kernel[S, Any],
    batch_shape: Shape,
    given: Values,
    data: Any = None,
) -> S:
    """Draw the chains' first values, and return the kernel's state at them."""
    return kernel.init(target, first_values(key, target, batch_shape, given), data)


@capturable
def stepped(
    key: Key, target: Target, kernel: Kernel[S, Any], state: S, tune: Tune
) -> tuple[S, Info]:
    """Take one step of `kernel`, which torch on a GPU may run as one graph."""
    return kernel.step(key, target, state, tune)


def advance(
    key: Key, target: Target, kernel: Kernel[S, Any], state: S, count: Any, tune: Tune
) -> tuple[Key, S]:
    """Take `count` steps. Returns the key to go on with, and the state."""
    ops, (next_key, leap_key) = backend(key), backend(key).split(key)
    if (far := kernel.leap(leap_key, target, state, count, tune)) is not None:
        return next_key, far

    def step(_: Any, carry: tuple[Key, S]) -> tuple[Key, S]:
        key, step_key = ops.split(carry[0])
        return key, stepped(step_key, target, kernel, carry[1], tune)[0]

    return ops.loop(count, step, (key, state))


compiled_first_values = compiled("batch_shape")(first_values)
compiled_start = compiled("kernel", "batch_shape")(start)
_advance = compiled("kernel", "tune")(advance)


def compiled_advance(
    key: Key, target: Target, kernel: Kernel[S, Any], state: S, count: int, tune: bool
) -> tuple[Key, S]:
    """Call `advance` from outside compiled code. A new count needs no new compilation."""
    next_key, leap_key = backend(key).split(key)
    far = kernel.leap(leap_key, target, state, count, tune)
    return _advance(key, target, kernel, state, count, tune) if far is None else (next_key, far)
