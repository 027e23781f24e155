"""The data of a training run: opened, put in the model's order, and cut into batches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebmppl.arrays import (
    Array,
    Backend,
    Key,
    ProcessGroup,
    backend,
    to_numpy,
    tree_leaves,
    tree_map,
)
from ebmppl.ppl.data.columns import Names
from ebmppl.ppl.data.conversion import as_native
from ebmppl.ppl.data.sources import Dataset, Source
from ebmppl.ppl.data.streams import open_data
from ebmppl.ppl.host.protocol import Preprocess
from ebmppl.ppl.language.binarize import Binarizer, binarize
from ebmppl.ppl.tracing.dataset_reader import in_the_models_order
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.options import FitOptions
from ebmppl.storage import digest

_CHUNK_STEPS = 100
"""The most steps in one compiled run. The centering offsets move between runs."""
_CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class Batches:
    """The batches of a run, in chunks of one shape.

    An epoch has every row once, in a fresh order, unless the caller has given one.
    """

    source: Source
    size: int
    rng: np.random.Generator
    processes: ProcessGroup
    order: Any = None
    """The option `order`: the numbers of some rows, or a function of the epoch that gives them."""

    @property
    def order_setting(self) -> Any:
        """What identifies the order among a run's settings."""
        if self.order is None or callable(self.order):
            return self.order and "a function"
        return digest(self._ordered(1))

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.source) / self.size)

    @functools.cached_property
    def _chunk_steps(self) -> int:
        batch_bytes = self.size * sum(x.nbytes for x in tree_leaves(self.source[:1]))
        return max(1, min(_CHUNK_STEPS, self.per_epoch, _CHUNK_BYTES // batch_bytes))

    def epoch(self, number: int, first_step: int) -> Iterator[tuple[Any, Array, int]]:
        """Yield this process's rows, shaped (steps, share, ...), their weights, and the steps.

        The weights are 0 for rows that only pad out a batch.
        """
        processes, size, length = self.processes, self.size, self._chunk_steps
        share = math.ceil(size / processes.size)
        own = processes.rank * share + np.arange(share)
        picks = size * np.arange(length)[:, None] + own % size
        span, first = length * size, first_step * size
        if self.order is None:
            chunks = self.source.shuffled(self.rng, span, first, picks)
        else:
            order = processes.agreed(self._ordered(number))
            starts = range(first, len(order), span)
            chunks = (self.source[order[(start + picks) % len(order)]] for start in starts)
        for rows, step in zip(chunks, range(first_step, self.per_epoch, length), strict=True):
            counts = (own < size) & (step * size + picks < len(self.source))
            weights = processes.ops.asarray(counts * (share * processes.size / size))
            yield _on_host(processes.ops, rows), weights, min(length, self.per_epoch - step)

    def _ordered(self, epoch: int) -> np.ndarray:
        """The caller's order for an epoch, checked, and as long as the data."""
        order = to_numpy(self.order(epoch) if callable(self.order) else self.order)
        count, what = len(self.source), f"order({epoch})" if callable(self.order) else "order"
        if order.ndim != 1 or order.dtype.kind not in "iu" or not 0 < len(order) <= count:
            raise ValueError(
                f"{what} must be a list of 1 to {count} numbers of rows, but it has the shape "
                f"{order.shape} and the dtype {order.dtype}. For a mask, pass "
                "np.flatnonzero(mask); for scores, np.argsort(scores)."
            )
        if order.min() < 0 or order.max() >= count:
            raise ValueError(
                f"{what} ranges from {order.min()} to {order.max()}, but the rows are numbered "
                f"from 0 to {count - 1}, by their positions."
            )
        return np.resize(order.astype(np.int64), count)


@dataclass(frozen=True)
class TrainingData:
    """The training batches and the held-out rows of one run."""

    batches: Batches
    preprocess: Preprocess | None
    """The function that each batch goes through."""
    columns: dict[str, Names]
    valid: Dataset | None
    """The held-out rows, preprocessed."""

    @property
    def source(self) -> Source:
        return self.batches.source

    def in_a_step(self, key: Key, rows: Any) -> Any:
        """Preprocess one batch, in code that may be compiled."""
        try:
            return rows if self.preprocess is None else self.preprocess(key, rows)
        except TypeError as error:
            if backend(key).is_concrete(key):
                raise
            raise TypeError(
                "preprocess is compiled with the training step, but it fails on traced arrays. "
                "Write it with jax.numpy and jax.random alone, or apply it to the data beforehand."
            ) from error


def open_training_data(
    order_key: Key,
    valid_key: Key,
    reader: ModelReader,
    data: Any,
    options: FitOptions,
    processes: ProcessGroup,
) -> TrainingData:
    """Open the data and any held-out rows, with their columns in the model's order."""
    host, preprocess = reader.host, options.preprocess

    def arranged(source: Source, preprocess: Preprocess | None) -> tuple[Source, dict[str, Names]]:
        return in_the_models_order(
            reader,
            source,
            lambda rows: preprocessed(host.ops.key(0), rows, preprocess).arrays,
            use_store=False,
        )

    source = open_data(data, weights=options.weights)
    if options.order is not None and (
        source.weights is not None or not isinstance(source, Dataset)
    ):
        raise ValueError(
            "order picks rows by their numbers. So it can't go with weights, which draw the rows, "
            "nor with an iterable of batches: pass iter(data), to have that written to a file."
        )
    is_binarize = getattr(preprocess, "__wrapped__", None) is binarize
    each_batch = Binarizer(host, (x for _, x in source.blocks())) if is_binarize else preprocess
    source, columns = arranged(source, each_batch)
    rng, valid = host.ops.numpy_generator(order_key), None
    if options.valid is not None:
        opened = open_data(options.valid, "valid", options.valid_weights)
        opened = arranged(opened.in_order(source.columns, "valid"), preprocess)[0]
        valid = replace(preprocessed(valid_key, opened[:], preprocess), weights=opened.weights)
    batches = Batches(source, min(options.batch_size, len(source)), rng, processes, options.order)
    return TrainingData(batches, each_batch, columns, valid)


def preprocessed(key: Key, rows: Any, preprocess: Preprocess | None) -> Dataset:
    """Apply `preprocess`, if there is one, and check that it keeps the number of rows."""
    if preprocess is None:
        return Dataset(rows)
    result = Dataset.of(preprocess(key, _on_host(backend(key), rows)), "preprocess's result")
    if len(result) != len(Dataset(rows)):
        raise ValueError(
            f"preprocess turned {len(Dataset(rows))} rows into {len(result)}. It must return one "
            "row for each that it is given."
        )
    return result


def _on_host(ops: Backend, rows: Any) -> Any:
    return tree_map(lambda x: as_native(ops, x), rows)
