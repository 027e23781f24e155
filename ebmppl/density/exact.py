"""Exact total masses: list the states of some layers, and sum the others out in closed form."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Shape, backend
from ebmppl.density import gaussian
from ebmppl.density.families.normal import Normal
from ebmppl.density.graph import heaviest_independent_set
from ebmppl.density.room import has_room
from ebmppl.density.sparse_gaussian import is_sparse
from ebmppl.density.statistics import Statistic
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Coupling, Layer
from ebmppl.errors import quoted

MAX_BITS = 25
"""The base-2 log of the most states that an exact sum may list."""

_CHUNK_VALUES = 2**20
"""The most unit values in memory at once."""
_BITS_A_LOOKUP = 8
_PAIRS_AN_EVALUATION = 64
"""A sparse factor is taken to cost a unit evaluation for this many of its pairs of units."""


class Plan(NamedTuple):
    """The layers whose states are listed, and the number of those states."""

    listed: tuple[str, ...]
    num_states: Any
    """The number of listed states, or infinity where a continuous layer has no closed form."""
    obstacle: str = "has no closed form"

    @property
    def is_feasible(self) -> bool:
        return self.num_states <= 2**MAX_BITS

    def __str__(self) -> str:
        if self.num_states == math.inf:
            return f"every value of {quoted(self.listed)}, which is continuous and {self.obstacle}"
        return f"2^{math.log2(self.num_states):.4g} states of {quoted(self.listed)}"


def plan(target: Target) -> Plan:
    """The cheapest way to sum over `target` in the memory that there is."""
    cheapest, normals = _cheapest(target), gaussian.coupled_normals(target)
    if cheapest.is_feasible and normals and not has_room(gaussian.factor_bytes(target, normals)):
        obstacle = "has a precision matrix whose factor doesn't fit in memory"
        return Plan(tuple(x.name for x in normals), math.inf, obstacle)
    return cheapest


def _cheapest(target: Target) -> Plan:
    """The sum over `target` that lists the fewest states.

    Continuous layers can only be integrated, so their discrete neighbours must be listed, and so
    must the spikes of slabs that depend on each other. Of the other layers, the uncoupled set with
    the most states is summed in closed form.
    """
    beyond = [name for name in target.non_conjugate if not target[name].family.is_discrete]
    parents = [target[link.parent] for link in target.links]
    beyond += [x.name for x in parents if not (x.family.is_discrete or x.family.has_precision)]
    if beyond := beyond + [c.left for c in target.couplings if _has_no_integral(target, c)]:
        return Plan(tuple(dict.fromkeys(beyond)), math.inf)
    counts = {
        layer.name: layer.family.num_states**layer.num_groups
        for layer in target.layers
        if layer.family.num_states is not None
    }
    summable = {n: math.log2(c) for n, c in counts.items() if target.neighbours(n) <= set(counts)}
    summed = heaviest_independent_set(target, summable)
    for layer in gaussian.coupled_normals(target):
        if layer.family.has_spikes:
            counts[layer.name] = 2**layer.num_groups
    listed = tuple(name for name in counts if name not in summed)
    return Plan(listed, math.prod(counts[name] for name in listed))


def _has_no_integral(target: Target, coupling: Coupling) -> bool:
    """Whether `coupling` joins continuous layers in a way that no list of spikes makes Gaussian."""
    ends = target[coupling.left], target[coupling.right]
    if any(x.family.is_discrete for x in ends) or Statistic.SPIKE in coupling.statistics:
        return False
    return not coupling.is_bilinear or not all(x.family.has_precision for x in ends)


def cost(target: Target) -> int:
    """The rough number of unit evaluations in an exact sum over one copy."""
    normals = gaussian.coupled_normals(target)
    num_pairs = sum(x.size for x in normals) ** 2 * is_sparse(target, normals)
    return _cheapest(target).num_states * (_width(target) + num_pairs // _PAIRS_AN_EVALUATION)


def _width(target: Target) -> int:
    """The number of values that one state of one copy takes up."""
    size = sum(x.size * x.family.cost for x in target.layers)
    return max(size + sum(x.bias.shape[-1] for x in target.links if x.value is not None), 1)


def check_feasible(target: Target, what: str, fix: str = "") -> None:
    """Refuse to compute `what` if the sum over `target` is out of reach."""
    if not (cheapest := plan(target)).is_feasible:
        limit, default = "", "Those sites must be discrete, or Normal with only linear terms."
        if cheapest.num_states < math.inf:
            limit = f", and the limit is 2^{MAX_BITS}"
            default = "Make those layers smaller, or remove the couplings among hidden units."
        raise ValueError(f"{what} would need a sum over {cheapest}{limit}. {fix or default}")


def log_mass(target: Target) -> Array:
    """The log of the total mass of each copy in `target`, in bounded memory, gradient included."""
    listed, num_states, _ = _cheapest(target)
    if not listed:
        return _closed_form(target)
    ops, xp, batch_shape = target.ops, target.ops.xp, target.batch_shape
    normals = gaussian.coupled_normals(target)
    matrix_size = 0 if is_sparse(target, normals) else sum(x.size for x in normals) ** 2
    per_state = math.prod(batch_shape) * _width(target) + matrix_size
    length = min(num_states, max(1, _CHUNK_VALUES // per_state))
    ramp = ops.asarray(np.arange(length).reshape((length, *(1,) * len(batch_shape))))

    def log_masses(index: Array) -> Array:
        values = _states([target[name] for name in listed], index)
        allowed, rest = index < num_states, target
        for name in listed:
            layer = rest[name]
            if layer.mask is not None:
                known = layer.value != 0 if layer.family.has_spikes else layer.value
                allowed = allowed & (~layer.mask | (values[name] == known)).all(-1)
            if layer.family.has_spikes:
                rest = _with_spikes(rest, layer, values.pop(name))
        return xp.where(allowed, _closed_form(rest.given(values)), -math.inf)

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


def means(target: Target, batch_shape: Shape, keeps_gradient: bool = False) -> Values:
    """The mean of every unit, shaped (*batch_shape, size): the gradient of the log mass."""
    xp, normals = target.ops.xp, gaussian.coupled_normals(target)
    if is_sparse(target, normals) and not _cheapest(target).listed:  # so no determinant is needed
        joint = gaussian.joint(target, normals)
        found = joint.split(xp.broadcast_to(joint.mean, (*batch_shape, joint.mean.shape[-1])))
        found |= means(target.given(found), batch_shape, keeps_gradient)
        return {name: found[name] for name in target.names}

    def summed_log_mass(linears: Values) -> Array:
        layers = [layer.with_linear(linears[layer.name]) for layer in target.layers]
        return log_mass(target.with_layers(layers)).sum()

    at = {x.name: xp.broadcast_to(x.natural.linear, (*batch_shape, x.size)) for x in target.layers}
    grad = target.ops.differentiable_grad if keeps_gradient else target.ops.grad
    return grad(summed_log_mass, at) if at else {}


def _closed_form(target: Target) -> Array:
    """The log mass of a target whose only couplings and links are between Normal layers."""
    terms = []
    if layers := gaussian.coupled_normals(target):
        # Taken at the mean, the density has no large terms that cancel.
        joint = gaussian.joint(target, layers)
        target = target.given(joint.split(joint.mean))
        terms.append(joint.log_volume)
    return total([target.offset, *terms, *(layer.log_normalizer() for layer in target.layers)])


def _with_spikes(target: Target, layer: Layer, spikes: Array) -> Target:
    """Condition `target` on the spikes of a spike-and-slab layer.

    The layer becomes a Normal one with some units clamped at 0.
    """
    is_off = spikes == 0
    slabs = replace(
        layer,
        family=Normal(),
        natural=layer.natural.slab,
        value=0 * layer.natural.precision if layer.value is None else layer.value,
        mask=is_off if layer.mask is None else is_off | layer.mask,
    )
    gain = (spikes * layer.natural.gate).sum(-1)
    target, kept = replace(target.with_layers([slabs]), offset=target.offset + gain), []
    for c in target.couplings:
        if c.touches(layer.name) and c.statistic(layer.name) is Statistic.SPIKE:
            target = target.with_layers([c.applied_to(target[c.other(layer.name)], spikes)])
        else:
            kept.append(c)
    return replace(target, couplings=tuple(kept))


def _states(layers: list[Layer], index: Array) -> Values:
    """Decode each index as a mixed-radix number, with one digit for each group of units."""
    values, place = {}, 1
    for layer in layers:
        ops = backend(layer.natural.linear)
        spikes = np.outer([0, 1], np.ones(layer.family.group_size))
        states: Any = spikes if layer.family.has_spikes else layer.family.states
        # Dividing integers is slow, so several groups are looked up at once.
        count = min(
            layer.num_groups, max(1, _BITS_A_LOOKUP // max(len(states) - 1, 1).bit_length())
        )
        digits = np.indices([len(states)] * count).reshape((count, -1))[::-1].T
        table = ops.asarray(states[digits].reshape((len(digits), -1)), layer.natural.linear)
        places = place * len(table) ** np.arange(math.ceil(layer.num_groups / count))
        found = ops.take(table, index[..., None] // ops.asarray(places, index) % len(table), axis=0)
        values[layer.name] = found.reshape((*index.shape, -1))[..., : layer.size]
        place *= len(states) ** layer.num_groups
    return values
