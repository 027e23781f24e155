"""What every kernel is, and where its chains start."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from ebmppl.arrays import Array, Key, Shape, backend, compiled
from ebmppl.density.families import Natural
from ebmppl.density.target import Target, Values

Info = dict[str, Array]
"""A step's figures, one for each copy of the model. "lp" is the unnormalized log density."""


class ChainState(NamedTuple):
    values: Values


class Kernel(ABC):
    """A Markov transition. Instances hold settings only, and are hashable.

    The target is an argument because training changes it between steps. A state is any tree of
    arrays with a `values` attribute, whose leading axes count the chains and the rows.
    """

    def init(self, key: Key, target: Target, values: Values) -> Any:
        return ChainState(values)

    @abstractmethod
    def step(self, key: Key, target: Target, state: Any) -> tuple[Any, Info]: ...


def start(key: Key, target: Target, kernel: Kernel, batch_shape: Shape, given: Values) -> Any:
    """The first state of chains that start from the `given` layers.

    The other layers are drawn from their conditionals; were they left at random, the first sweep
    would redraw the given ones from that noise. With nothing given, discrete layers start
    uniformly at random, so that chains are spread widely enough for R-hat to see separate modes.
    """
    ops = backend(key)
    init_key, *keys = ops.split(key, 1 + len(target.layers))
    values = {
        name: target[name].pinned(ops.xp.broadcast_to(x, (*batch_shape, target[name].size)))
        for name, x in given.items()
    }
    for layer in target.layers:
        if layer.name not in given:
            if given:
                layer = target.with_fields(layer, values)
            elif layer.family.states is not None:
                layer = replace(layer, natural=Natural(ops.xp.zeros_like(layer.natural.linear)))
            values[layer.name] = layer.sample(keys.pop(), batch_shape)
    return kernel.init(init_key, target, values)


def advance(key: Key, target: Target, kernel: Kernel, state: Any, count: Any) -> tuple[Key, Any]:
    """Take `count` steps. Returns the key to go on with, and the state."""
    ops = backend(key)

    def step(_: Any, carry: tuple[Key, Any]) -> tuple[Key, Any]:
        key, step_key = ops.split(carry[0])
        return key, kernel.step(step_key, target, carry[1])[0]

    return ops.loop(count, step, (key, state))


compiled_start = compiled("kernel", "batch_shape")(start)
compiled_advance = compiled("kernel")(advance)
