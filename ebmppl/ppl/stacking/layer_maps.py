"""The feed-forward maps of a trained model, from one layer's values to another's means."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ebmppl.density.batch import Batch
from ebmppl.density.target import Target, total
from ebmppl.density.terms import Layer
from ebmppl.posteriors.autoencoders import Autoencoder
from ebmppl.posteriors.predictive import PSD
from ebmppl.posteriors.stages import Stage
from ebmppl.ppl.guides.base import BoundGuide


def takes_them_as_they_are(batch: Batch, rows: np.ndarray) -> bool:
    """Whether the visible layers hold these rows, which the model has at most reshaped."""
    flat, held = (
        rows.reshape((len(rows), -1)),
        map(batch.model.ops.to_numpy, batch.visible.values()),
    )
    return all(x.shape == flat.shape and np.allclose(x, flat) for x in held)


def coupled_stage(model: Target, sources: Collection[str], layer: Layer) -> Stage | None:
    """The mean of `layer` under the couplings from `sources`, which all have the same value."""
    couplings = [
        c for c in model.couplings if c.touches(layer.name) and c.other(layer.name) in sources
    ]
    is_plain = model.remainder is None and not model.links and not model.self_coupling(layer.name)
    if not (is_plain and couplings) or any(
        c.strength is not None or not c.is_bilinear for c in couplings
    ):
        return None
    (first, *others), family, bias = couplings, layer.family, layer.natural.linear
    if first.pattern is not None and not others:
        stage = Stage(first.weight, bias, "linear", first.pattern, first.left == layer.name)
    else:
        stage = Stage(total(c.matrix_from(c.other(layer.name)) for c in couplings), bias, "linear")
    if (activation := family.activation) is None:
        return None
    gain = family.activation_gain(layer.natural)
    return replace(stage, activation=activation, gain=gain, is_pooled=family.is_pooled)


def up_stage(batch: Batch, guide: BoundGuide | None) -> Stage | None:
    """The map from a one-layer learner's visible units to its codes, if one pass finds them."""
    if guide is None:
        is_factorized = not batch.posterior.couplings
        return coupled_stage(batch.model, batch.visible, batch.hidden[0]) if is_factorized else None
    inference = guide.core
    is_psd = isinstance(inference, PSD) and not inference.num_refinements
    if is_psd or (isinstance(inference, Autoencoder) and isinstance(inference.encoder, str)):
        assert isinstance(inference, PSD | Autoencoder)
        stage = inference.stage(batch.posterior.links[0], guide.trained_inference(batch).weights)
        return replace(stage, is_clipped=batch.hidden[0].has_nonnegative_prior)
    return None


def down_stage(batch: Batch) -> Stage | None:
    """The map from a one-layer learner's codes to the means of its visible units, if it has one."""
    visible = batch.model[next(iter(batch.visible))]
    if (link := batch.model.link_to(visible.name)) is not None:
        return Stage.down(link)
    if batch.hidden[0].family.is_pooled:
        return None
    return coupled_stage(batch.model, [layer.name for layer in batch.hidden], visible)
