"""Redraw one conjugate layer: all at once, or colour by colour if it is coupled to itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ebmppl.arrays import Array, Key, Shape, backend
from ebmppl.density.colouring import Colouring, colouring
from ebmppl.density.edges import Gather, Pattern
from ebmppl.density.target import total
from ebmppl.density.terms import Coupling, Layer

Choose: TypeAlias = Callable[[Layer, Key, Shape], Array]
"""A function that gives values for independent units, as `Layer.sample` does."""

_MAX_COLOURS = 32
"""The most colours at which a fairly dense graph is redrawn by colour, and not a unit at a time.

Each colour is compiled apart.
"""
_MAX_SPARSITY = 100


def redraw(
    key: Key,
    layer: Layer,
    coupling: Coupling | None,
    x: Array,
    is_reversed: bool = False,
    choose: Choose = Layer.sample,
) -> tuple[Array, Array | None]:
    """Redraw a layer, and return its new value and the term of its self-coupling there, if any.

    `layer` is under the fields of all the other layers.
    """
    if coupling is None:
        return choose(layer, key, tuple(x.shape[:-1])), None
    if isinstance(coupling.pattern, Pattern):
        plan = colouring(coupling.pattern, layer.family.group_size)
        is_sparse = layer.size**2 > _MAX_SPARSITY * len(coupling.pattern)
        if len(plan.colours) <= _MAX_COLOURS or is_sparse or coupling.weight.ndim > 1:
            return _by_colour(key, layer, coupling, x, plan, is_reversed, choose)
        coupling = replace(coupling, weight=coupling.matrix_from(layer.name), pattern=None)
    x = _by_group(key, layer, coupling, x, is_reversed, choose)
    return x, coupling.self_score(x)


def _by_colour(
    key: Key,
    layer: Layer,
    coupling: Coupling,
    x: Array,
    plan: Colouring,
    is_reversed: bool,
    choose: Choose,
) -> tuple[Array, Array]:
    """Redraw a layer one colour at a time, and return its value and its self-coupling's term."""
    ops, batch_shape = backend(x), tuple(x.shape[:-1])
    parts = [ops.take(x, colour.units) for colour in plan.colours]

    def field(gather: Gather | None, sources: list[Array]) -> list[Array]:
        if gather is None:
            return []
        joined = sources[0] if len(sources) == 1 else ops.xp.concat(sources, axis=-1)
        return [coupling.scaled(gather(coupling.weight, joined))]

    terms = []
    turns = list(zip(enumerate(plan.colours), ops.split(key, len(parts)), strict=True))
    for (i, colour), colour_key in turns[::-1] if is_reversed else turns:
        earlier, later = field(colour.earlier, parts[:i]), field(colour.later, parts[i + 1 :])
        units = layer.part(lambda a, units=colour.units: ops.take(a, units))  # type: ignore[misc]
        parts[i] = choose(units.shifted(total(earlier + later)), colour_key, batch_shape)
        # The colours already redrawn are final, and their fields count each edge once.
        terms += [(parts[i] * f).sum(-1) for f in (later if is_reversed else earlier)]
    return ops.take(ops.xp.concat(parts, axis=-1), plan.order), total(terms)


def _by_group(
    key: Key, layer: Layer, coupling: Coupling, x: Array, is_reversed: bool, choose: Choose
) -> Array:
    """Redraw a layer one group at a time, since under a full matrix each is a colour of its own."""
    ops, family, count = backend(x), layer.family, layer.num_groups
    blocks = coupling.weight.reshape((*coupling.weight.shape[:-2], count, family.group_size, -1))
    places = ops.asarray(np.arange(count)[:, None])

    def update(turn: Any, carry: tuple[Key, Array]) -> tuple[Key, Array]:
        key, group_key = ops.split(carry[0])
        i, x = count - 1 - turn if is_reversed else turn, carry[1]
        group = layer.part(lambda a: family.grouped(a)[..., i, :])
        field = coupling.scaled(x @ blocks[..., i, :, :].mT)
        new = choose(group.shifted(field), group_key, tuple(x.shape[:-1]))
        return key, ops.xp.where(places == i, new[..., None, :], family.grouped(x)).reshape(x.shape)

    return ops.loop(count, update, (key, x))[1]
