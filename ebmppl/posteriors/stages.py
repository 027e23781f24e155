"""Feed-forward layers: what a one-layer learner computes, and the network that a stack makes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ebmppl.arrays import Array, array_tree, backend
from ebmppl.density.families import Family, Linear
from ebmppl.density.links import Link
from ebmppl.density.operators import Operator

ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear")


@array_tree
@dataclass(frozen=True, eq=False)
class Stage:
    """One feed-forward layer: gain · activation(x @ weight + bias)."""

    weight: Array
    bias: Array
    activation: str | Family = field(metadata={"static": True})
    """The activation: one of `ACTIVATIONS`, "shrink", or a discrete family, for its means."""
    pattern: Operator | None = field(default=None, metadata={"static": True})
    is_transposed: bool = field(default=False, metadata={"static": True})
    gain: Array | None = None
    threshold: Array = None
    is_pooled: bool = field(default=False, metadata={"static": True})
    """Whether each group of a softmax is summed."""
    is_clipped: bool = field(default=False, metadata={"static": True})
    """Whether negative results become 0."""

    @classmethod
    def up(cls, link: Link, weight: Array, bias: Array, activation: str) -> Stage:
        """The stage from a link's child to its parent, with a weight shaped like the link's own."""
        return cls(weight, link.for_units(bias), activation, link.pattern, is_transposed=True)

    @classmethod
    def down(cls, link: Link) -> Stage:
        """The stage from a link's parent to its child's mean."""
        return cls(link.weight, link.bias, "linear" if link.is_normal else "sigmoid", link.pattern)

    @property
    def num_inputs(self) -> int:
        return (self.weight if self.pattern is None else self.pattern).shape[self.is_transposed]

    def product(self, x: Array) -> Array:
        if self.pattern is not None:
            return self.pattern.times(self.weight, x, self.is_transposed)
        return x @ self._matrix

    @property
    def _matrix(self) -> Array:
        return self.weight.mT if self.is_transposed else self.weight

    def __call__(self, x: Array) -> Array:
        if self.pattern is None:
            y = self.activated(backend(x).affine(x, self._matrix, self.bias))
        else:
            y = self.activated(self.product(x) + self.bias)
        y = y if self.gain is None else self.gain * y
        return backend(y).xp.clip(y, min=0.0) if self.is_clipped else y

    def derivative(self, y: Array) -> Array:
        """The derivative of one of `ACTIVATIONS`, from its output."""
        if self.activation in ("relu", "linear"):
            return backend(y).asarray((y > 0) | (self.activation == "linear"), y)
        return y * (1 - y) if self.activation == "sigmoid" else 1 - y * y

    def activated(self, predictor: Array) -> Array:
        ops, kind = backend(predictor), self.activation
        if isinstance(kind, Family):
            means = kind.mean(Linear(predictor))
            return kind.grouped(means).sum(-1) if self.is_pooled else means
        if kind == "shrink":
            return ops.soft_threshold(predictor, abs(self.threshold))
        if kind == "relu":
            return ops.xp.clip(predictor, min=0.0)
        return {"sigmoid": ops.sigmoid, "tanh": ops.xp.tanh, "linear": lambda x: x}[kind](predictor)

    def centered(self, mean: Array) -> Stage:
        """The stage that applies this one to x − mean."""
        return replace(self, bias=self.bias - self.product(mean))


@array_tree
@dataclass(frozen=True, eq=False)
class Unrolled:
    """A feed-forward network on rows, which it flattens. On JAX it is a pytree of its weights."""

    stages: tuple[Stage, ...]

    def __call__(self, x: Array) -> Array:
        like = self.stages[0].weight
        x = backend(like).asarray(x, like)
        x = x.reshape((len(x), -1))
        if x.shape[1] != (width := self.stages[0].num_inputs):
            raise ValueError(f"The network takes rows of {width} units, but got {x.shape[1]}.")
        for stage in self.stages:
            x = stage(x)
        return x

    @property
    def weights(self) -> dict[str, Array]:
        """The network's arrays, by names such as "0.weight"."""
        names = ("weight", "bias", "gain", "threshold")
        each = {f"{i}.{n}": getattr(stage, n) for i, stage in enumerate(self.stages) for n in names}
        return {name: x for name, x in each.items() if x is not None}

    def with_weights(self, weights: dict[str, Array]) -> Unrolled:
        stages = list(self.stages)
        for name, x in weights.items():
            place, _, part = name.partition(".")
            stages[int(place)] = replace(stages[int(place)], **{part: x})
        return Unrolled(tuple(stages))

    def __repr__(self) -> str:
        return (
            f"Unrolled({', '.join(f'{tuple(x.weight.shape)} {x.activation}' for x in self.stages)})"
        )
