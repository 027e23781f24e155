"""What is found out about a remainder by trying it, once, before a run."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import tree_leaves, tree_map
from ebmppl.density.families.normal import NormalNatural
from ebmppl.density.references import broad_reference
from ebmppl.density.target import Target, Values
from ebmppl.errors import quoted
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.remainder import remainder_of
from ebmppl.ppl.tracing.roles import Roles

_NUM_PROBES, _NUM_PRIOR_DRAWS = 4, 200
_MIN_SCALE, _MAX_CONSTRAINED_SCALE = 1.0, 3.0


def is_surveyable(target: Target) -> bool:
    """Whether a target has a remainder, and concrete values with which to try it."""
    return target.remainder is not None and all(map(target.ops.is_concrete, tree_leaves(target)))


def check_rows_apart(traced: TracedModel, roles: Roles) -> None:
    """Refuse a model in which changing some rows changes the terms of others.

    Its plate has promised otherwise, and each row's proposal is accepted on its own term alone.
    """
    target, rows = traced.target, traced.rows
    if np.prod(rows) < 2:
        return
    ops, layers = target.ops, {layer.name: layer for layer in target.layers}
    remainder = remainder_of(traced.trace, roles, layers, rows, are_rows_alike=False)
    shape = (_NUM_PROBES, *rows)
    first, second = (_probes(traced, roles, seed) for seed in (0, 1))
    ranks = np.random.default_rng(0).random((_NUM_PROBES, np.prod(rows))).argsort(-1)
    is_kept = (ranks % 2 == 0).reshape(shape)
    kept = ops.asarray(is_kept)[..., None]
    mixed = tree_map(lambda a, b: ops.xp.where(kept, a, b), first, second)
    before, after = (tree_leaves(remainder.given(values).terms()) for values in (first, mixed))
    for a, b in zip(map(ops.to_numpy, before), map(ops.to_numpy, after), strict=True):
        if not np.allclose(a[is_kept], b[is_kept], rtol=1e-4, atol=1e-4, equal_nan=True):
            raise ValueError(
                f"The rows of the plate depend on each other, through {quoted(roles.dependents)}. "
                "A plate declares them independent. Make that axis part of each site's event "
                "instead, with .to_event. In a network, use LayerNorm in place of BatchNorm."
            )


def _probes(traced: TracedModel, roles: Roles, seed: int) -> Values:
    """Random values for every layer. An unlisted one can't be drawn, and gets rows of its data."""
    target, shape, values = traced.target, (_NUM_PROBES, *traced.rows), Values()
    if drawn := tuple(x for x in target.layers if x.name not in roles.unlisted):
        reference = broad_reference(replace(target, layers=drawn), {})
        values = reference.sample(target.ops.key(seed), shape)
    for name in roles.unlisted:
        data = traced.batch.visible[name].reshape((-1, target[name].size))
        picks = np.random.default_rng(seed).integers(len(data), size=shape)
        values[name] = target.ops.take(data, picks, axis=0)
    return values


def with_guesses(traced: TracedModel) -> Target:
    """Note roughly where each continuous site that has no term of its own lies, from its prior."""
    target, host, guesses = traced.target, traced.trace.host, {}
    assert target.remainder is not None
    for layer in target.layers:
        site = traced.trace.sites[layer.name]
        if layer.family.is_discrete or site.info.codec is None or layer.prior is not None:
            continue
        try:
            draws = host.draw(host.ops.key(0), site.distribution, _NUM_PRIOR_DRAWS)
        except NotImplementedError:  # an improper prior
            continue
        flat = target.ops.to_numpy(layer.flattened(site.info.codec.from_site(draws)))
        low, middle, high = np.quantile(
            np.nan_to_num(flat).astype(float), [0.03, 0.5, 0.97], axis=0
        )
        if site.info.codec.is_identity:
            centre, scale = (low + high) / 2, np.maximum((high - low) / 3, _MIN_SCALE)
        else:  # a vague prior's logarithm reaches far beyond what floats can hold
            centre = middle.clip(-20, 20)
            scale = ((high - low) / 3).clip(_MIN_SCALE, _MAX_CONSTRAINED_SCALE)
        natural = NormalNatural(centre / scale**2, scale**-2)
        guesses[layer.name] = tree_map(lambda x: target.ops.asarray(x, target.offset), natural)
    return replace(target, remainder=replace(target.remainder, guesses=guesses))


def reusable(target: Target) -> Target:
    """A copy of the target whose compiled code will also serve the model with other weights."""
    remainder = target.remainder
    assert remainder is not None
    function: Any = copy.copy(remainder.function)
    blank = {name: target[name].natural.linear for name in remainder.sites}
    function.identity = target.ops.fingerprint(remainder.function, remainder.inputs, blank)
    return replace(target, remainder=replace(remainder, function=function))
