"""A caller's Flax and Equinox modules: their weights, and the state that their runs change."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ebmppl.arrays import Shape, jax_backend
from ebmppl.numpyro.networks import filled, named
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.stages import Unrolled
from ebmppl.ppl.host.protocol import Message

_TRAINED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The arrays that have been put into modules, by their `id`."""


def is_trained(value: Any) -> bool:
    """Whether a param is declared with nothing but trained weights."""
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(id(x) in _TRAINED for x in leaves)


def weight_shapes(module: Any) -> dict[str, Shape] | None:
    if _is_of(module, "flax.linen"):
        return None
    return {name: tuple(x.shape) for name, x in named(_weights_of(module)).items()}


def with_weights(module: Any, weights: Weights) -> Any:
    weights = {name: jnp.array(x) for name, x in weights.items()}
    _TRAINED.update({id(x): x for x in weights.values()})
    if _is_of(module, "flax.linen"):
        from flax import traverse_util

        return module.bind({"params": traverse_util.unflatten_dict(weights, sep=".")})
    own = filled(_weights_of(module), weights)
    if isinstance(module, Unrolled):
        return module.with_weights(own)
    if _is_of(module, "equinox"):
        return sys.modules["equinox"].combine(own, module)
    sys.modules["flax.nnx"].update(module, own)
    return module


def _weights_of(module: Any) -> Any:
    """A module's learned arrays, as a pytree."""
    if isinstance(module, Unrolled):
        return module.weights
    if _is_of(module, "equinox"):
        equinox = sys.modules["equinox"]
        return equinox.filter(module, equinox.is_inexact_array)
    if _is_of(module, "flax.nnx"):
        nnx = sys.modules["flax.nnx"]
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))
    raise TypeError(f"module must be a Flax or Equinox module, but it is {module!r:.80}.")


def _is_of(module: Any, library: str) -> bool:
    return library in sys.modules and isinstance(module, sys.modules[library].Module)


class MutableSites:
    """The `mutable` sites of a model, with their leaves as they were when it declared them."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[Any, list[Any]]] = {}

    def note(self, message: Message) -> None:
        if message["type"] != "mutable":
            return
        if (value := message["value"]) is None and message["name"].endswith("$state"):
            raise ValueError(
                f"The Linen module {message['name'].removesuffix('$state')!r} is declared with "
                "mutable collections, such as those of BatchNorm and SpectralNorm. They are no "
                "params, so ebmppl can't keep them. Use LayerNorm or GroupNorm, or a module of "
                "Flax NNX in evaluation mode."
            )
        self._before[message["name"]] = value, jax.tree.leaves(value)

    def changed(self) -> list[str]:
        """The sites whose leaves are seen to differ. Those that JAX is tracing can't be."""
        return [
            name
            for name, (value, old) in self._before.items()
            if not all(map(_may_be_same, jax.tree.leaves(value), old))
        ]

    def undo(self) -> None:
        """Do nothing, since each run of a model declares its state afresh."""


def _may_be_same(x: Any, old: Any) -> bool:
    if not (jax_backend.is_concrete(x) and jax_backend.is_concrete(old)):
        return True
    with jax.ensure_compile_time_eval():  # or a key's bits would be traced
        new, old = jax_backend.saved([x, old])
    return np.array_equal(new, old, equal_nan=True)
