"""Exact total masses: list the states of some layers, and sum the others out in closed form."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Shape, backend
from ebmppl.density import gaussian
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.errors import quoted

MAX_BITS = 25
"""An exact sum lists at most 2 to this power states."""

_CHUNK_VALUES = 2**20
"""The most unit values in memory at once."""


class Plan(NamedTuple):
    """The layers whose states are listed, and the number of those states."""

    listed: tuple[str, ...]
    num_states: Any
    """An integer, or infinity where a continuous layer has no closed form."""

    @property
    def is_feasible(self) -> bool:
        return self.num_states <= 2**MAX_BITS

    def __str__(self) -> str:
        if self.num_states == math.inf:
            return f"every value of {quoted(self.listed)}, which is continuous and not conjugate"
        return f"2^{math.log2(self.num_states):.4g} states of {quoted(self.listed)}"


def plan(target: Target) -> Plan:
    """The cheapest way to sum over `target`.

    Normal layers can only be integrated, so their discrete neighbours must be listed. Of the
    other layers, the uncoupled set with the most states is summed in closed form.
    """
    if beyond := tuple(name for name in target.non_conjugate if target[name].family.states is None):
        return Plan(beyond, math.inf)
    counts = {
        layer.name: len(layer.family.states) ** layer.num_groups
        for layer in target.layers
        if layer.family.states is not None
    }
    summable = {n: math.log2(c) for n, c in counts.items() if target.neighbours(n) <= set(counts)}
    summed = heaviest_independent_set(target, summable)
    listed = tuple(name for name in counts if name not in summed)
    return Plan(listed, math.prod(counts[name] for name in listed))


def cost(target: Target) -> int:
    """Roughly, the unit evaluations in an exact sum over one copy."""
    return plan(target).num_states * max(target.size, 1)


def check_feasible(target: Target, what: str, fix: str = "") -> None:
    """Refuse to compute `what` if the sum over `target` is out of reach."""
    if not (cheapest := plan(target)).is_feasible:
        fix = fix or "Make those layers smaller, or remove the couplings among hidden units."
        raise ValueError(
            f"{what} would need a sum over {cheapest}, and the limit is 2^{MAX_BITS}. {fix}"
        )


def log_mass(target: Target) -> Array:
    """The log of the total mass of each copy in `target`, in bounded memory, gradient included."""
    listed, num_states = plan(target)
    if not listed:
        return _closed_form(target)
    ops, xp, batch_shape = target.ops, target.ops.xp, target.batch_shape
    length = min(num_states, max(1, _CHUNK_VALUES // (math.prod(batch_shape) * target.size)))
    ramp = ops.asarray(np.arange(length).reshape((length, *(1,) * len(batch_shape))))

    def log_masses(index: Array) -> Array:
        values = _states([target[name] for name in listed], index)
        allowed = index < num_states
        for name in listed:
            if target[name].mask is not None:
                allowed = allowed & (target[name].pinned(values[name]) == values[name]).all(-1)
        return xp.where(allowed, _closed_form(target.given(values)), -math.inf)

    if length == num_states:
        return ops.logsumexp(log_masses(ramp), 0)

    # The running sum is kept as exp(peak) · mass. Adding in the log domain would round away
    # chunks that each hold a small share.
    @ops.checkpoint
    def add_chunk(chunk: Any, peak: Array, mass: Array) -> tuple[Array, Array]:
        terms = log_masses(chunk * length + ramp)
        new_peak = ops.stop_gradient(xp.maximum(peak, xp.max(terms, axis=0)))
        return new_peak, mass * xp.exp(peak - new_peak) + xp.exp(terms - new_peak).sum(0)

    zero = ops.asarray(np.zeros(batch_shape), target.offset)
    num_chunks = math.ceil(num_states / length)
    peak, mass = ops.loop(num_chunks, lambda i, sums: add_chunk(i, *sums), (zero - 1e30, zero))
    return peak + xp.log(mass)


def means(target: Target, batch_shape: Shape) -> Values:
    """The mean of every unit, shaped (*batch_shape, size): the gradient of the log mass."""
    xp = target.ops.xp

    def summed_log_mass(linears: Values) -> Array:
        layers = [layer.with_linear(linears[layer.name]) for layer in target.layers]
        return log_mass(target.with_layers(layers)).sum()

    at = {x.name: xp.broadcast_to(x.natural.linear, (*batch_shape, x.size)) for x in target.layers}
    return target.ops.grad(summed_log_mass, at) if at else {}


def _closed_form(target: Target) -> Array:
    """The log mass of a target whose only couplings are between Normal layers."""
    joint = gaussian.coupled_normals(target)
    terms = [layer.log_normalizer() for layer in target.layers if layer not in joint]
    if joint:
        terms.append(gaussian.log_normalizer(target, joint))
    return total([target.offset, *terms])


def _states(layers: list[Layer], index: Array) -> Values:
    """Decode each index as a mixed-radix number, with one digit for each group of units."""
    values, place = {}, 1
    for layer in layers:
        ops = backend(layer.natural.linear)
        table = ops.asarray(layer.family.states, layer.natural.linear)
        places = ops.asarray(place * len(table) ** np.arange(layer.num_groups), index)
        digits = index[..., None] // places % len(table)
        values[layer.name] = table[digits].reshape((*index.shape, layer.size))
        place *= len(table) ** layer.num_groups
    return values
