"""Put a guide's first weights, and their steps, into the units of the data."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ebmppl.arrays import Key
from ebmppl.density.batch import Batch
from ebmppl.density.terms import Layer
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.predictive import PSD, ModeEncoder
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.language.data_scale import COLUMN_SCALE, DATA_SCALE, as_declared
from ebmppl.ppl.training.atoms import dictionaries
from ebmppl.ppl.training.preparation import Start
from ebmppl.ppl.training.units import inputs
from ebmppl.ppl.training.units.change import (
    Leaves,
    Units,
    in_numpy,
    leaves_of,
    on_host,
    with_leaves,
)
from ebmppl.ppl.training.units.columns import Columns, odd_sites
from ebmppl.ppl.training.units.followed import Followed
from ebmppl.ppl.training.units.mismatch import warn_of_code_units, warn_of_tied_encoder
from ebmppl.ppl.training.units.model import follow_model


class Beginning(NamedTuple):
    """The model's start, the guide with its first params, and the units of the steps for both."""

    start: Start
    guide: BoundGuide | None
    encoder: Params
    units: Units


def in_declared_units(key: Key, start: Start, guide: BoundGuide | None) -> Beginning:
    """Begin without regard to the data's units."""
    weights = {} if guide is None else guide.as_params(guide.first_weights(key, start.traced.batch))
    return Beginning(start, guide, weights, Units())


@np.errstate(all="ignore")  # a move that overflows is only a poor candidate
def in_data_units(key: Key, start: Start, guide: BoundGuide | None) -> Beginning:
    """Begin with the model and its guide in the units of the data."""
    core, sites = None if guide is None else guide.core, odd_sites(start)
    if core and core.is_tied_network:
        warn_of_tied_encoder(sites)
        return in_declared_units(key, start, guide)
    moved, units = follow_model(start, has_noise=core is None or core.uses_noise)
    if guide and isinstance(core, ModeEncoder) and as_declared(moved.declared, moved.params):
        if core.is_network:
            warn_of_code_units(sites)
        return _follow_mode_encoder(key, moved, guide, core, units)
    if guide and guide.core.is_network and sites:
        if dictionaries(start.traced) and COLUMN_SCALE not in moved.params:
            # Under atoms of fixed length the codes are in the data's units, so no weight has any.
            warn_of_code_units(sites if guide.core.uses_noise else {})
            sites = {n: x._replace(scale=np.ones_like(x.scale)) for n, x in sites.items()}
        weights = guide.first_weights(key, start.traced.batch)
        return Beginning(moved, guide, *_follow_encoder(start, guide, weights, sites, units))
    return in_declared_units(key, moved, guide)._replace(units=units)


def _follow_mode_encoder(
    key: Key, start: Start, guide: BoundGuide, core: ModeEncoder, units: Units
) -> Beginning:
    """Convert an encoder of sparse codes to the units that were measured for their model."""
    params, ops, guide = start.params, start.reader.host.ops, copy.copy(guide)
    if isinstance(core, PSD) and core.is_tied and COLUMN_SCALE in params:
        warn_of_tied_encoder(odd_sites(start))
    code = float(params.get(DATA_SCALE, 1.0))
    guide.core, gains, shifts = core.in_units(code * params.get(COLUMN_SCALE, 1.0), code)
    standard = start.at(params | as_declared(start.declared, params))
    weights = guide.first_weights(key, standard.traced.batch)
    gains = {n: ops.asarray(gains[n] + 0 * x, x) for n, x in weights.items() if n in gains}
    weights = {n: x * gains.get(n, 1) + shifts.get(n, 0) for n, x in weights.items()}
    units = replace(units, gains=units.gains | leaves_of(guide.as_params(gains)))
    return Beginning(start, guide, guide.as_params(weights | guide.bound_weights), units)


def _follow_encoder(
    start: Start, guide: BoundGuide, weights: Weights, sites: dict[str, Columns], units: Units
) -> tuple[Params, Units]:
    """Convert the first layer of a guide's network. Returns its params, and `units` with theirs."""
    ops, batch, params = start.reader.host.ops, start.traced.batch, guide.as_params(weights)
    parts = [sites.get(x.name) or Columns.unchanged(x.size) for x in _visible_layers(batch)]
    columns = Columns(*map(np.concatenate, zip(*parts, strict=True)))
    followed, bound = Followed(in_numpy(ops, params)), guide.as_params(guide.bound_weights)
    respond = functools.partial(_codes, guide, params, batch)
    for found in inputs.input_weights(respond, followed.values, columns.mean.size):
        followed.add_input(found, columns, is_centered=False)
        is_new = guide.core.draws_its_weights or followed.needs_converting(found, columns)
        if is_new and found.weight[0] not in bound:
            followed.convert_input(found, found.bias is None or found.bias[0] not in bound)
    params = followed.params(ops, params)
    return params, followed.units(ops, params, units)


def _visible_layers(batch: Batch) -> list[Layer]:
    return [layer for layer in batch.model.layers if layer.name in batch.visible]


def _codes(
    guide: BoundGuide, params: Params, batch: Batch, values: Leaves, rows: np.ndarray
) -> np.ndarray:
    """The guide's codes as one vector, for rows that hold the visible layers side by side."""
    ops, layers = batch.model.ops, _visible_layers(batch)
    rows = np.resize(rows, (*batch.rows, rows.shape[-1]))
    parts = np.split(rows, np.cumsum([x.size for x in layers])[:-1], axis=-1)
    visible = {
        x.name: ops.asarray(y, batch.model.offset) for x, y in zip(layers, parts, strict=True)
    }
    weights = guide.weights_in(with_leaves(params, on_host(ops, values, params)))
    codes = guide.core.codes(replace(batch, visible=visible), weights).means
    return np.concatenate([ops.to_numpy(x).ravel() for x in codes.values()])
