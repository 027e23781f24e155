"""Networks as pure functions of their weights, and the one that is built in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

from ebmppl.arrays import Array, Key, backend
from ebmppl.density.batch import Batch
from ebmppl.errors import check_choice, check_sizes
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.stages import Unrolled


class Network(ABC):
    """A network as a pure function of its weights.

    Its inputs are the visible sites' values, each with one leading axis of rows.
    """

    is_channels_last: ClassVar[bool] = False
    """Whether its library's convolutions take and give images with the channels last."""

    @abstractmethod
    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights: ...

    @abstractmethod
    def __call__(self, weights: Weights, inputs: list[Array]) -> Any: ...


@dataclass(frozen=True)
class MLP(Network):
    """A multilayer perceptron for `AmortizedGuide`, which sizes its input and its output.

    Args:
        hidden_sizes: the widths of the hidden layers. With none, it is linear.
        activation: "relu" or "tanh".
    """

    hidden_sizes: Sequence[int] = (256,)
    activation: str = "relu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden_sizes", check_sizes("hidden_sizes", self.hidden_sizes, 0))
        check_choice("activation", self.activation, ["relu", "tanh"])

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        ops, x, weights = backend(key), _joined(inputs), {}
        shapes = list(pairwise([x.shape[-1], *self.hidden_sizes, num_outputs]))
        for i, layer_key in enumerate(ops.split(key, len(shapes))):
            gain = 0.1 if i == len(self.hidden_sizes) else 1.0
            weights[f"weight{i}"] = (
                gain * shapes[i][0] ** -0.5 * ops.normal(layer_key, shapes[i], x)
            )
            weights[f"bias{i}"] = ops.xp.zeros_like(weights[f"weight{i}"][0])
        return weights

    def __call__(self, weights: Weights, inputs: list[Array]) -> Array:
        x = _joined(inputs)
        ops = backend(x)
        for i in range(len(self.hidden_sizes) + 1):
            if i:
                x = ops.xp.tanh(x) if self.activation == "tanh" else ops.xp.clip(x, min=0.0)
            x = ops.affine(x, weights[f"weight{i}"], weights[f"bias{i}"])
        return x


@dataclass(frozen=True, eq=False)
class Plain(Network):
    """An `Unrolled` stack as a `Network`."""

    network: Unrolled

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        return self.network.weights

    def __call__(self, weights: Weights, inputs: list[Array]) -> Array:
        return self.network.with_weights(weights)(_joined(inputs))


def visible_inputs(batch: Batch, network: Network | None = None) -> list[Array]:
    """The inputs of a network: each visible layer's values, shaped (rows, *layer.shape).

    For a `network` that is the built-in one, each family puts its values in a form that suits it.
    """
    visible = [layer for layer in batch.model.layers if layer.name in batch.visible]
    inputs = [batch.visible[layer.name].reshape((-1, *layer.shape)) for layer in visible]
    if not isinstance(network, MLP):
        return inputs
    return [layer.family.as_input(x) for layer, x in zip(visible, inputs, strict=True)]


def _joined(inputs: list[Array]) -> Array:
    flat = [x.reshape((len(x), -1)) for x in inputs]
    return flat[0] if len(flat) == 1 else backend(flat[0]).xp.concat(flat, axis=-1)
