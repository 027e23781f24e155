"""Fill the missing values in data with their posterior means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, compiled, tree_leaves, tree_map
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_chains, check_rows
from ebmppl.density.target import Target, Values
from ebmppl.errors import check_count, warn
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.posteriors.averages import guided_means, sampled_means
from ebmppl.posteriors.base import Codes
from ebmppl.ppl.data.columns import order_for
from ebmppl.ppl.data.containers import remember_labels
from ebmppl.ppl.data.conversion import (
    arguments,
    as_call,
    as_native,
    as_numpy,
    row_orders,
    with_arguments,
)
from ebmppl.ppl.data.streams import open_data
from ebmppl.ppl.evaluation.codes import count_rows, read_dataset, warn_if_unconverged
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.guides.iterative import is_cheap_to_sum
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model, default_float, make_key
from ebmppl.ppl.sampling.base import BoundKernel, inner_kernel
from ebmppl.ppl.tracing.dataset_reader import DatasetReader

_MAX_UNMIXED = 0.02
"""The share of the rows whose chains may disagree by chance."""


@on_its_device
def impute(
    host: Host,
    model: Model,
    data: Any,
    seed: Any = None,
    *,
    guide: BoundGuide | None = None,
    kernel: BoundKernel | None = None,
    num_chains: int = 8,
    num_samples: int = 200,
    device: Any = None,
) -> Any:
    """The data, with each NaN replaced by its mean given the rest of its row.

    For a Bernoulli or one-hot unit that is a probability. A `Categorical` label has no mean, and
    becomes the most probable one. The means are exact if that takes up to 2^12 states a row. Beyond
    that they are averages over Gibbs chains, with a warning if those disagree. For draws in place
    of means, use `run_chains` on `clamp(model, ...)`.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        guide: a `MeanFieldGuide` or `MAPGuide` to use instead, which is faster but approximate.
        kernel: a kernel to use instead, such as `ParallelTempering(BlockGibbs(model))`.
        num_chains: chains for each row.
        num_samples: steps of each chain to average, after half as many of warm-up.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.

    Returns:
        The host's arrays, in the form and the shapes of `data`. A DataFrame stays one.
    """
    num_chains = check_count("num_chains", num_chains, minimum=2)
    num_samples = check_count("num_samples", num_samples, minimum=2)
    if guide is not None and kernel is not None:
        raise ValueError("impute takes a guide or a kernel, but it got both. Leave one out.")
    core = BlockGibbs() if kernel is None else inner_kernel(host, kernel, "impute")
    key, source = make_key(host, seed), open_data(data)
    width = sum(math.prod(x.shape[1:]) for x in tree_leaves(next(source.blocks(1))[1]))
    check_rows(len(source), width, default_float(host), "The filled data")
    guide = as_guide(host, guide)
    dataset_reader = read_dataset(host, model, source, guide, "marginalize")
    first = dataset_reader.first.batch
    is_exact = kernel is None and is_cheap_to_sum(first, _to_average(first))

    def means(key: Key, batch: Batch) -> Codes:
        if not batch.known:
            return Codes({})
        if guide is not None:
            return guided_means(batch, guide.trained_inference(batch), _linear(batch))
        if is_exact:
            return Codes(_exact_means(batch, batch.rows))
        target, shape = _to_average(batch), (num_chains, *batch.rows)
        wanted = {*batch.known, *(link.parent for link in target.links if link.known is not None)}
        names = tuple(name for name in target.names if name in wanted)
        if not names:
            return Codes({})
        check_chains(target, math.prod(shape))
        return sampled_means(key, target, core, names, shape, num_samples)

    blocks, unconverged = [], []
    for block, traced in dataset_reader.with_blocks():
        key, block_key = host.ops.split(key)
        found = means(block_key, traced.batch)
        rows = _rows(traced.batch, found.means)
        rows = {n: host.ops.asarray(traced.to_site(n, x), x) for n, x in rows.items()}
        blocks.append(_filled(dataset_reader, block, rows))
        unconverged.append(found.is_unconverged)
    if guide is not None:
        warn_if_unconverged(host, unconverged)
    else:
        _warn_if_unmixed(host, unconverged, len(dataset_reader.dataset))
    return _as_given(
        dataset_reader, data, tree_map(lambda *parts: host.ops.xp.concat(parts), *blocks)
    )


def _linear(batch: Batch) -> list[str]:
    """The leaves whose means follow from those of their parents."""
    return [x.child for x in batch.model.links if x.is_normal and x.child in batch.leaves]


def _to_average(batch: Batch) -> Target:
    """The target whose means give the missing values, with the linear leaves summed out."""
    return batch.unobserved(_linear(batch)).core()


@compiled("rows")
def _exact_means(batch: Batch, rows: Shape) -> Values:
    return exact.means(_to_average(batch), rows)


def _rows(batch: Batch, means: Values) -> Values:
    """The values of each incomplete visible layer, with its missing entries filled in."""
    values = batch.visible | means
    linear = _linear(batch)
    values |= {
        x.child: x.predictor(values[x.parent]) for x in batch.model.links if x.child in linear
    }
    where = batch.model.ops.xp.where
    return {
        name: where(mask, batch.visible[name], values[name]) for name, mask in batch.known.items()
    }


def _filled(dataset_reader: DatasetReader, block: Any, rows: Values) -> Any:
    """A block in its own form, with each observed argument replaced by its filled `rows`."""
    ops, label = dataset_reader.reader.host.ops, dataset_reader.first.trace.label
    given = {k: x for k, x in arguments(as_call(block)).items() if x is not None}
    return with_arguments(
        block,
        {
            k: rows[label(k)].reshape(x.shape) if label(k) in rows else as_native(ops, x)
            for k, x in given.items()
        },
    )


def _as_given(dataset_reader: DatasetReader, data: Any, filled: Any) -> Any:
    """Give the filled data the caller's order of columns, and tables their index and all digits."""
    ops, arrays = dataset_reader.reader.host.ops, arguments(as_call(filled))
    given = arguments(as_call(data))
    for k, order in row_orders(given, "data").items():
        arrays[k] = ops.take(arrays[k], np.argsort(order), 0)
    for k, names in dataset_reader.given_columns.items():
        order = order_for(dataset_reader.dataset.columns[k], names, "data")
        arrays[k] = ops.take(arrays[k], np.argsort(order), 1)
        remember_labels(arrays[k], names if arrays[k].ndim == 2 else None)
    for k, x in given.items():
        if hasattr(x, "iloc") and x.ndim == 2:
            seen = as_numpy(x, "data")
            values = np.where(np.isnan(seen), ops.to_numpy(arrays[k]), seen)
            arrays[k] = type(x)(values, x.index, x.columns)
    return with_arguments(filled, arrays)


def _warn_if_unmixed(host: Host, blocks: list[Array | None], num_rows: int) -> None:
    if (count := count_rows(host, blocks)) > _MAX_UNMIXED * num_rows:
        warn(
            f"The chains of {count} of the {num_rows} rows disagree about their missing values, so "
            "those means are unreliable. Raise num_samples, or give a tempered kernel."
        )
