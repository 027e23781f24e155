"""The Ising and Potts models, on a lattice or on any graph."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape
from ebmppl.density.families import Family
from ebmppl.density.families.one_hot import OneHot
from ebmppl.density.families.spin import Spin
from ebmppl.errors import check_count
from ebmppl.models.parts import layer
from ebmppl.ppl.data.conversion import as_numpy
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import default_float
from ebmppl.ppl.host.reprs import ShownAsCalled
from ebmppl.ppl.language.edge_list import EdgeList, checked_edges
from ebmppl.ppl.language.primitives import couple, data_plate, reshape


class _Field(ShownAsCalled, Hosted):
    """A Markov random field of nodes of one family. Each edge couples its two nodes' like units."""

    def __init__(
        self, family: Family, shape: Any, coupling: Any, logits: Any, edges: Any, periodic: bool
    ) -> None:
        self.shape = tuple(check_count("shape", n) for n in np.atleast_1d(shape).tolist())
        self.edges = _lattice(self.shape, periodic) if edges is None else checked_edges(edges)
        if not len(self.edges) or self.edges.max() >= math.prod(self.shape):
            raise ValueError(
                f"There must be at least one edge, between nodes below {math.prod(self.shape)}, "
                f"the size of shape={self.shape}."
            )
        size = family.group_size
        self._family, self._site_shape = family, (*self.shape, *[size] * family.event_dim)
        self._units = (size * self.edges[:, None] + np.arange(size)[:, None]).reshape(-1, 2)
        self._coupling = _broadcast("coupling", coupling, (len(self.edges),))
        is_zero = logits is None and coupling is not None
        self._logits = _broadcast("field", 0.0 if is_zero else logits, self._site_shape)

    def __call__(self, s: Array | None = None) -> None:
        host, size = self.host, self._family.group_size
        J = self._fixed_or_param("J", self._coupling, (len(self.edges),))
        b = self._fixed_or_param("b", self._logits, self._site_shape)
        weights = host.ops.xp.broadcast_to(J[:, None], (len(J), size)).reshape((-1,))
        with data_plate(host, s):
            s = layer(host, "s", getattr(host.our_dist, self._family.name)(b), obs=s)
            flat = reshape(host, s, (*s.shape[: s.ndim - b.ndim], -1))
            couple(host, "ss", flat, EdgeList(self._units, weights), flat)

    def _fixed_or_param(self, name: str, value: np.ndarray | None, shape: Shape) -> Array:
        if value is None:
            return self.host.param(name, self.host.ops.xp.zeros(shape))
        return self.host.ops.asarray(value, default_float(self.host))


class Ising(_Field):
    """The Ising model: spins of −1 or +1, with p(s) ∝ exp(Σ coupling · sᵢsⱼ + Σ field · sᵢ).

    The sums run over the edges and over the nodes.

    The one site, "s", has the given `shape`. Without a `coupling`, the model is for learning: its
    params are "J", one for each row of its attribute `edges`, and unless a field is given, "b",
    the logits, which are twice the field.

    Args:
        shape: the lattice's sizes, or the number of nodes.
        coupling: one number, or one for each edge. It includes the inverse temperature.
        field: one number, or one for each node.
        edges: pairs of nodes, each listed once and numbered in C order. By default, the lattice's
            nearest neighbours.
        periodic: whether the lattice wraps around, along each axis longer than 2.
    """

    def __init__(
        self,
        shape: int | Shape,
        coupling: Any = None,
        field: Any = None,
        *,
        edges: Any = None,
        periodic: bool = True,
    ) -> None:
        logits = None if field is None else 2.0 * as_numpy(field, "field")
        super().__init__(Spin(), shape, coupling, logits, edges, periodic)


class Potts(_Field):
    """The Potts model: p(s) ∝ exp(Σ coupling · [sᵢ = sⱼ] + Σ field[i, sᵢ]), for categorical sᵢ.

    The one site, "s", is `OneHot`, shaped (*shape, num_states). Without a `coupling`, the params
    are "J", one for each row of the attribute `edges`, and unless a field is given, "b", the field.

    Args:
        shape, coupling, edges, periodic: as for `Ising`.
        num_states: the number of states of a node.
        field: anything that broadcasts to (*shape, num_states).
    """

    def __init__(
        self,
        shape: int | Shape,
        num_states: int,
        coupling: Any = None,
        field: Any = None,
        *,
        edges: Any = None,
        periodic: bool = True,
    ) -> None:
        family = OneHot(check_count("num_states", num_states, minimum=2))
        super().__init__(family, shape, coupling, field, edges, periodic)


def _lattice(shape: Shape, periodic: bool) -> np.ndarray:
    """The edges between a lattice's nearest neighbours, shaped (edges, 2)."""
    nodes, edges = np.arange(math.prod(shape)).reshape(shape), []
    for axis, size in enumerate(shape):
        pairs = np.stack([nodes, np.roll(nodes, -1, axis)], axis=-1)
        count = size if periodic and size > 2 else size - 1
        edges.append(pairs.take(range(count), axis).reshape(-1, 2))
    return np.concatenate(edges)


def _broadcast(name: str, value: Any, shape: Shape) -> np.ndarray | None:
    if value is None:
        return None
    array = as_numpy(value, name)
    try:
        return np.broadcast_to(array, shape).astype(float)
    except ValueError:
        raise ValueError(
            f"{name} must broadcast to the shape {shape}, but it has the shape {array.shape}."
        ) from None
