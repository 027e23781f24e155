"""Cluster updates of Ising and Potts fields (Swendsen and Wang 1987).

The labels are paired at random, and each node keeps its own or takes its partner. That choice is an
Ising model whatever the signs of the couplings (Wang, Swendsen and Kotecký 1989). Each edge that is
satisfied becomes a bond with the probability 1 − exp(−|J|), and each cluster of bonded nodes then
chooses as one, under the sum of its fields.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from ebmppl.arrays import Array, Key, backend, tree_map
from ebmppl.density.potts import graph_of
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import ChainState, Info, Tune
from ebmppl.kernels.fused.clusters import ClusterSteps
from ebmppl.kernels.moves import Move
from ebmppl.kernels.sweeps import Sweep

_NEVER = -1e30


@dataclass(frozen=True)
class Clusters(Move):
    """One cluster update of a layer. It does nothing while the weights make no Potts field."""

    site: str

    @property
    def name(self) -> str:
        return f"clusters_{self.site}"

    def __call__(
        self, key: Key, target: Target, values: Values, tuning: None, tune: Tune
    ) -> tuple[Values, None, Info]:
        ops, xp, x = target.ops, target.ops.xp, values[self.site]
        layer, coupling = target.conditional(self.site, values), target.self_coupling(self.site)
        graph, batch = graph_of(layer, coupling), tuple(x.shape[:-1])
        assert graph is not None
        assert coupling is not None
        potts, labels = graph.potts(layer, coupling), graph.labels(x)
        pair_key, bond_key, flip_key = ops.split(key, 3)
        partners = _partners(pair_key, (*batch, graph.num_labels), x)
        others = xp.take_along_axis(partners, labels, axis=-1)

        first, second = graph.ends
        wanted = xp.where(potts.couplings > 0, ops.take(labels, second), ops.take(others, second))
        is_bond = ops.take(labels, first) == wanted
        is_bond = is_bond & (
            ops.exponential(bond_key, (*batch, len(first)), x) < abs(potts.couplings)
        )

        fields = xp.broadcast_to(potts.fields, (*labels.shape, graph.num_labels))
        new, old = (xp.take_along_axis(fields, y[..., None], axis=-1) for y in (others, labels))
        gains = xp.where(potts.is_free & potts.is_exact, (new - old)[..., 0], _NEVER)
        noise = ops.uniform(flip_key, tuple(labels.shape), x)
        choose = functools.partial(_flips, graph.ends)
        flips = ops.in_numpy(choose, graph.num_nodes, gains, ops.asarray(is_bond, x), noise)
        classes = ops.asarray(np.arange(graph.num_labels), x)
        labels = ops.asarray(xp.where(flips > 0, others, labels), x)
        return {self.site: graph.values(labels, classes)}, None, {}


def _partners(key: Key, shape: tuple[int, ...], like: Array) -> Array:
    """Pair the labels at random, and give each one's partner. An odd one out is its own."""
    ops, count = backend(key), shape[-1]
    order = ops.xp.argsort(ops.uniform(key, shape, like), axis=-1)
    paired = ops.take(order, np.minimum(np.arange(count) ^ 1, count - 1))
    return ops.xp.take_along_axis(paired, ops.xp.argsort(order, axis=-1), axis=-1)


def _flips(ends: np.ndarray, gains: np.ndarray, bonds: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Whether each node's cluster changes, given what each node would gain in log density by it."""
    copies, edges = np.nonzero(bonds.reshape((-1, ends.shape[1])))
    links = np.ones(len(edges), bool), tuple(ends[:, edges] + copies * gains.shape[-1])
    count, clusters = connected_components(scipy.sparse.coo_array(links, (gains.size,) * 2), False)
    noise = noise.ravel()[:count].astype(float)
    flips = np.log(noise) - np.log1p(-noise) < np.bincount(clusters, gains.ravel())
    return flips[clusters].reshape(gains.shape)


@dataclass(frozen=True)
class SwendsenWang(Sweep):
    """A sweep that gives each Ising or Potts field a cluster update, and then a Gibbs sweep.

    Clusters seldom change against strong fields, and span the whole of a frustrated graph.
    """

    def moves(self, target: Target) -> list[Move]:
        clusters: list[Move] = [Clusters(name) for name in potts_fields(target)]
        usual = super().moves(target)
        return usual + clusters[::-1] if self.is_reversed else clusters + usual

    def leap(
        self, key: Key, target: Target, state: ChainState, count: Any, tune: Tune
    ) -> ChainState | None:
        if self.is_reversed or (steps := ClusterSteps.of(target)) is None:
            return None
        noise, ops = target.ops.uniform(key, (8,), target.offset), target.ops
        packed, values = tree_map(lambda x: x[None], (steps.packed(target), state.values))
        values = ops.on_host(steps, values, noise, packed, values, ops.asarray(count))
        return state._replace(values=tree_map(lambda x: x[0], values))


def potts_fields(target: Target) -> list[str]:
    """The layers that may be Ising or Potts fields given the others, depending on their weights."""
    return [
        x.name
        for x in target.layers
        if x.name not in target.non_conjugate and graph_of(x, target.self_coupling(x.name))
    ]
