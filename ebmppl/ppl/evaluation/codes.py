"""Encode data as hidden codes, and decode them again."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape, compiled, tree_leaves
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_rows
from ebmppl.density.target import Target, Values
from ebmppl.errors import warn
from ebmppl.partition.estimate import Estimate
from ebmppl.partition.methods import summarized
from ebmppl.posteriors import mean_field
from ebmppl.posteriors.averages import guided_means
from ebmppl.posteriors.base import Codes, PointInference, VariationalInference, WeightedInference
from ebmppl.posteriors.bound import lower_bound
from ebmppl.posteriors.mean_field import MeanField
from ebmppl.ppl.data.sources import BLOCK_ROWS, Dataset, num_rows
from ebmppl.ppl.data.streams import open_dataset
from ebmppl.ppl.guides.base import BoundGuide, check_guide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.guides.iterative import MAPGuide, MeanFieldGuide, iterative_guide
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model
from ebmppl.ppl.language.identity import Identity
from ebmppl.ppl.language.saving import bound_params
from ebmppl.ppl.sampling.base import check_free_sites
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.dataset_reader import (
    DatasetReader,
    check_has_visible,
    data_reader,
    read_without_data,
)


@on_its_device
def encode(
    host: Host,
    model: Model,
    data: Any,
    guide: BoundGuide | Model | None = None,
    *,
    missing: str = "raise",
    device: Any = None,
) -> dict[str, Array]:
    """The codes of each row: posterior means, or the values that a point guide gives.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments. A visible site
            given as None counts as hidden, so a label layer's mean is its class probabilities.
        guide: how to find them, always for this `model`. By default they are exact means, if that
            takes up to 2^16 states a row. Beyond that, they are `MAPGuide`'s under a sparse prior,
            and otherwise `MeanFieldGuide`'s. Under a guide, the means of an unobserved linear child
            are taken over 200 draws of the codes.
        missing: "marginalize" treats NaN entries as unobserved.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.

    Returns:
        An array shaped (rows, ...) for each site that the data don't observe.
    """
    guide = as_guide(host, guide)
    dataset_reader = read_dataset(host, model, data, guide, missing, covariates_suffice=True)
    first = dataset_reader.first.batch
    width = sum(x.size for x in first.model.layers if x.name not in first.visible)
    check_rows(len(dataset_reader.dataset), width, first.model.offset, "The codes")
    guide = guide or (iterative_guide(model, dataset_reader.first) if first.visible else None)
    if guide is None:
        fix = "Give a guide: result.guide from ebm.fit, or for real codes ebm.MAPGuide(model)."
        exact.check_feasible(first.unobserved(first.leaves), "The posterior means", fix)
        return _joined(host, [_exact_codes(traced.batch, traced.rows) for traced in dataset_reader])
    guided = guide.trained_inference(first)
    found = [_codes(traced.batch, guided) for traced in dataset_reader]
    warn_if_unconverged(host, [codes.is_unconverged for codes in found])
    means = _joined(host, [codes.means for codes in found])
    return {name: _as_its_site(dataset_reader.first, name, x) for name, x in means.items()}


def _as_its_site(traced: TracedModel, name: str, mean: Array) -> Array:
    """A layer's mean within its site's bounds. That of labels stays their probabilities."""
    codec = traced.codec(name)
    return mean if codec is None or traced.trace.sites[name].info.is_index else codec.to_site(mean)


@on_its_device
def amortization_gap(
    host: Host,
    model: Model,
    data: Any,
    guide: Any,
    *,
    weights: Any = None,
    device: Any = None,
) -> Estimate:
    """The nats per row that one pass of a trained guide loses against iterating to convergence.

    For `PSDGuide` and `LISTAGuide` that is log p(x, h) at `MAPGuide`'s codes, less that at theirs.
    For `AmortizedGuide` it is the rise in `MeanFieldGuide`'s bound when that starts from the
    network's factors.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        guide: a trained guide.
        weights: how many rows each one stands for in the mean.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
    """
    check_guide(host, guide := as_guide(host, guide))
    dataset_reader = read_dataset(host, model, data, guide, weights=weights)
    guided = guide.trained_inference(dataset_reader.first.batch)
    is_point = isinstance(guided.inference, PointInference)
    iterative = (MAPGuide if is_point else MeanFieldGuide).on(host)(model)
    if (reason := iterative.why_unsupported(dataset_reader.first)) is not None:
        raise ValueError(
            f"The gap is measured against {type(iterative).__name__}, which doesn't apply to this "
            f"model: {reason} Compare the guide's ebm.log_likelihood under "
            'method="variational" and under method="importance" instead.'
        )
    found = [_gap(x.batch, guided, WeightedInference(iterative.core, {})) for x in dataset_reader]
    warn_if_unconverged(host, [is_unconverged for _, is_unconverged in found])
    gaps = np.concatenate([host.ops.to_numpy(gap) for gap, _ in found])
    like, weights = dataset_reader.first.target.offset, dataset_reader.dataset.weights
    return summarized(gaps, 0.0, "exact", like, weights=weights)


def read_dataset(
    host: Host,
    model: Model,
    data: Any,
    guide: BoundGuide | None,
    missing: str = "raise",
    covariates_suffice: bool = False,
    weights: Any = None,
) -> DatasetReader:
    """Open the data for a trained model, and check that the guide applies, if there is one."""
    is_kept = guide is not None and missing == "raise"
    reader = guide.reader_for(model) if guide and is_kept else data_reader(host, model, missing)
    reader.keeps_inputs = guide is not None and guide.takes_inputs
    reader.checksums = _checksums(host, model) if is_kept else None
    dataset_reader = DatasetReader(reader, data, weights)
    if guide or not (covariates_suffice and dataset_reader.first.batch.has_covariates):
        check_has_visible(dataset_reader.first)
    if guide is not None:
        guide.check_applies(dataset_reader.first)
    return dataset_reader


def _checksums(host: Host, model: Model) -> dict[str, Hashable] | None:
    """Those of a ready-made model's params. A person's own code may depend on anything."""
    identity, params = Identity.of(model), bound_params(model)
    is_concrete = all(map(host.ops.is_concrete, tree_leaves(params)))
    if identity.settings is None or not (identity.is_plain and is_concrete):
        return None
    # A tensor can be changed in place, in ways that leave no other mark.
    return {n: zlib.crc32(host.ops.to_numpy(x).tobytes()) for n, x in params.items()}


@on_its_device
def decode(
    host: Host,
    model: Model,
    codes: Mapping[str, Any],
    data: Any = None,
    *,
    device: Any = None,
) -> dict[str, Array]:
    """The mean of each other site, with the sites in `codes` held at those values: E[v | h].

    Args:
        model: a model function with its parameters bound.
        codes: an array shaped (rows, ...) by site name, as `encode` returns it. The values may be
            means rather than states.
        data: the covariates for these rows, if the model has any. Visible values are ignored.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.

    Returns:
        An array shaped (rows, ...) for each site that is not in `codes`.
    """
    if not isinstance(codes, Mapping):
        raise TypeError(
            f"codes must be a dict of arrays by site name, such as {{'h': ...}}, but it is a "
            f"{type(codes).__name__}."
        )
    dataset = Dataset.of(codes, "codes")
    if data is None:
        first = read_without_data(host, model)
        traced_blocks: Any = [first] * -(-len(dataset) // BLOCK_ROWS)
        rows = first.target.batch_shape or (len(dataset),)
    else:
        source = open_dataset(data).in_row_order(dataset.index, "data")
        traced_blocks = DatasetReader(data_reader(host, model), source)
        first, rows = traced_blocks.first, (len(traced_blocks.dataset),)
    if rows != (len(dataset),):
        raise ValueError(
            f"codes has {len(dataset)} rows, but the model has {rows}. Pass one for each."
        )
    dataset = dataset.in_order(first.trace.columns, "codes")
    width = sum(x.size for x in first.target.layers if x.name not in codes)
    check_rows(len(dataset), width, first.target.offset, "The means")
    means = []
    for traced, (_, block) in zip(traced_blocks, dataset.blocks(), strict=True):
        _check_codes(block, first)
        target = traced.target
        values = {
            n: target[n].flattened(host.ops.asarray(x, target.offset)) for n, x in block.items()
        }
        exact.check_feasible(target.given(values), "The means")
        means.append(_means(target, values, (num_rows(block),)))
    return _joined(host, means)


@compiled("rows")
def _exact_codes(batch: Batch, rows: Shape) -> Values:
    return _shaped(batch, exact.means(batch.unobserved(batch.leaves), rows))


def _codes(batch: Batch, guide: WeightedInference) -> Codes:
    means, is_unconverged = guided_means(batch, guide, batch.leaves)
    return Codes(_shaped(batch, means), is_unconverged)


def _shaped(batch: Batch, means: Values) -> Values:
    """The means of the layers that aren't visible, in their sites' shapes."""
    return {n: batch.model[n].unflattened(x) for n, x in means.items() if n not in batch.visible}


@compiled()
def _gap(
    batch: Batch, guide: WeightedInference, iterative: WeightedInference
) -> tuple[Array, Array | None]:
    """The amortization gap of each row, and whether its iteration failed to converge."""
    posterior, inference = batch.posterior, iterative.inference
    if isinstance(inference, MeanField):
        assert isinstance(guide.inference, VariationalInference)
        start = guide.inference.factors(batch, guide.weights)
        end, is_unconverged = mean_field.solve(posterior, batch.rows, inference.budget, start)
        return lower_bound(posterior, end) - lower_bound(posterior, start), is_unconverged
    guess, (best, is_unconverged) = (
        guide.inference.codes(batch, guide.weights),
        inference.codes(batch, {}),
    )
    return posterior.log_density(best) - posterior.log_density(guess.means), is_unconverged


def count_rows(host: Host, flags: list[Array | None]) -> int:
    """The number of rows that are flagged, over all blocks."""
    return sum(int(host.ops.to_numpy(block).sum()) for block in flags if block is not None)


def warn_if_unconverged(host: Host, blocks: list[Array | None]) -> None:
    if count := count_rows(host, blocks):
        warn(
            f"The codes of {count} rows had not converged when the guide ran out of steps. Give it "
            "a larger max_steps, or a larger tolerance."
        )


@compiled("rows")
def _means(target: Target, values: Values, rows: Shape) -> dict[str, Array]:
    means = exact.means(target.given(values), rows)
    return {name: target[name].unflattened(x) for name, x in means.items()}


def _joined(host: Host, blocks: list[dict[str, Array]]) -> dict[str, Array]:
    if len(blocks) == 1:
        return blocks[0]
    return {name: host.ops.xp.concat([block[name] for block in blocks]) for name in blocks[0]}


def _check_codes(codes: Mapping[str, np.ndarray], traced: TracedModel) -> None:
    check_free_sites("codes", codes, traced)
    for name, x in codes.items():
        layer = traced.target[name]
        if x is None or x.shape[1:] != layer.shape:
            raise ValueError(
                f"Site {name!r} needs codes with rows of shape {layer.shape}, but they have the "
                f"shape {np.shape(x)}. Pass them as encode returns them, with a row axis."
            )
        states = layer.family.states
        low, high = (-np.inf, np.inf) if states is None else (min(states.min(), 0), states.max())
        slack = 1e-3  # a computed mean may round to just outside
        if not (np.isfinite(x).all() and low - slack <= x.min() and x.max() <= high + slack):
            raise ValueError(
                f"The codes for site {name!r} must be finite and lie between {low:g} and {high:g}, "
                f"but they range from {x.min():g} to {x.max():g}. Pass states or their means."
            )
