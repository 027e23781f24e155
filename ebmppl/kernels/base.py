"""What every kernel is, and where its chains start."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ebmppl.arrays import Array, Key, Shape, backend, compiled, replayed
from ebmppl.density.batch import Batch
from ebmppl.density.path import broadened, spread
from ebmppl.density.target import Target, Values

Info = dict[str, Array]
"""A step's figures, whose leading axes are the batch's. "lp" is the unnormalized log density."""
Tune: TypeAlias = Any
"""Whether a step may adapt the kernel's tuning: a bool, which may be traced, or a traced 0 or 1."""

_START_SCALE = 1.0


class ChainState(NamedTuple):
    values: Values
    tuning: dict[str, Any]
    """Step sizes and the like, for each copy. They cache nothing, so values can be swapped in."""


class Kernel(ABC):
    """A Markov transition. Instances hold settings only, and are hashable.

    The target is an argument because training changes it between steps. A state is any tree of
    arrays with a `values` attribute, whose leading axes count the chains and the rows.
    """

    is_invariant: ClassVar[bool] = True
    """Whether a step leaves the target's distribution as it is."""

    @abstractmethod
    def init(self, target: Target, values: Values, data: Batch | None) -> Any:
        """The state at `values`. `data` are the rows that the chains are to be compared with."""

    @abstractmethod
    def step(self, key: Key, target: Target, state: Any, tune: Tune) -> tuple[Any, Info]: ...


class PlainKernel(Kernel):
    """A kernel whose state is a `ChainState`, so that it can be tempered."""

    def init(self, target: Target, values: Values, data: Batch | None) -> ChainState:
        return ChainState(values, {})

    @abstractmethod
    def reversed(self) -> PlainKernel:
        """The kernel T̃ with p(x) T(x → y) = p(y) T̃(y → x), at the same tuning."""


def batch_shape_of(values: Values) -> Shape:
    return tuple(next(iter(values.values())).shape[:-1])


def first_values(key: Key, target: Target, batch_shape: Shape, given: Values) -> Values:
    """Where chains start, with the layers in `given` at those values.

    The other layers are drawn from their conditionals; were they left at random, the first sweep
    would redraw the given ones from that noise. With nothing given, discrete layers start
    uniformly at random, so that chains are spread widely enough for R-hat to see separate modes.
    """
    ops, guesses = backend(key), {} if target.remainder is None else target.remainder.guesses
    values = {
        name: target[name].pinned(ops.xp.broadcast_to(x, (*batch_shape, target[name].size)))
        for name, x in given.items()
    }
    for layer, layer_key in zip(target.layers, ops.split(key, len(target.layers)), strict=True):
        if layer.name not in given:
            if layer.name in guesses:
                layer = layer.with_natural(guesses[layer.name])
            elif given or target.link_to(layer.name):
                layer = spread(target.conditional(layer.name, values), _START_SCALE)
            else:
                layer = broadened(layer, _START_SCALE)
            values[layer.name] = layer.sample(layer_key, batch_shape)
    return values


def start(
    key: Key,
    target: Target,
    kernel: Kernel,
    batch_shape: Shape,
    given: Values,
    data: Batch | None = None,
) -> Any:
    return kernel.init(target, first_values(key, target, batch_shape, given), data)


@replayed
def stepped(key: Key, target: Target, kernel: Kernel, state: Any, tune: Tune) -> tuple[Any, Info]:
    return kernel.step(key, target, state, tune)


def advance(
    key: Key, target: Target, kernel: Kernel, state: Any, count: Any, tune: Tune
) -> tuple[Key, Any]:
    """Take `count` steps. Returns the key to go on with, and the state."""
    ops = backend(key)

    def step(_: Any, carry: tuple[Key, Any]) -> tuple[Key, Any]:
        key, step_key = ops.split(carry[0])
        return key, stepped(step_key, target, kernel, carry[1], tune)[0]

    return ops.loop(count, step, (key, state))


compiled_first_values = compiled("batch_shape")(first_values)
compiled_start = compiled("kernel", "batch_shape")(start)
compiled_advance = compiled("kernel", "tune")(advance)
