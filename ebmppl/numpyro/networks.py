"""Flax and Equinox modules as pure functions of their weights. Neither is imported unasked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax

from ebmppl.arrays import Array, Key
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network


def network(module: Any) -> Network | None:
    """Adapt a Flax or Equinox module as a `Network`, or return None for anything else."""
    kinds: dict[str, Callable[[Any], Network]] = {
        "flax.linen": _Linen,
        "flax.nnx": _NNX,
        "equinox": _Equinox,
    }
    for name, adapter in kinds.items():
        if name in sys.modules and isinstance(module, sys.modules[name].Module):
            return adapter(module)
    return None


def named(tree: Any) -> Weights:
    """The leaves of a pytree, by their dotted paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def filled(tree: Any, weights: Weights) -> Any:
    """A pytree like `tree`, whose leaves come from `weights` by their dotted paths."""
    return jax.tree.unflatten(jax.tree.structure(tree), [weights[name] for name in named(tree)])


class _Linen(Network):
    """A Flax Linen module as a `Network`."""

    is_channels_last = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        variables = self._module.init(key, *inputs)
        if set(variables) != {"params"}:
            raise ValueError(
                f"The encoder has the collections {sorted(variables)}, but only params can be "
                "trained. Use LayerNorm in place of BatchNorm."
            )
        return named(variables["params"])

    def __call__(self, weights: Weights, inputs: list[Array]) -> Any:
        outline = jax.eval_shape(self._module.init, jax.random.key(0), *inputs)["params"]
        return self._module.apply({"params": filled(outline, weights)}, *inputs)


class _NNX(Network):
    """A Flax NNX module as a `Network`, in evaluation mode."""

    is_channels_last = True

    def __init__(self, module: Any) -> None:
        from flax import nnx

        module = nnx.clone(module)
        module.eval()
        self._graph, self._params, self._rest = nnx.split(module, nnx.Param, ...)

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        return named(self._params)

    def __call__(self, weights: Weights, inputs: list[Array]) -> Any:
        from flax import nnx

        rest = jax.tree.map(lambda x: x, self._rest)  # fresh variables, for this trace
        return nnx.merge(self._graph, filled(self._params, weights), rest)(*inputs)


class _Equinox(Network):
    """An Equinox module as a `Network`, in inference mode and mapped over the rows."""

    def __init__(self, module: Any) -> None:
        import equinox

        module = equinox.nn.inference_mode(module)
        self._params, self._rest = equinox.partition(module, equinox.is_inexact_array)

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        return named(self._params)

    def __call__(self, weights: Weights, inputs: list[Array]) -> Any:
        import equinox

        module = equinox.combine(filled(self._params, weights), self._rest)
        return jax.vmap(lambda *row: module(*row))(*inputs)
