"""A model together with a data set, checked whole and then read a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import tree_leaves
from ebmppl.arrays.tree import tree_outline
from ebmppl.density.batch import Batch
from ebmppl.density.families import Moments
from ebmppl.errors import check_choice, quoted
from ebmppl.ppl.data.columns import Names, is_default, order_for
from ebmppl.ppl.data.conversion import Argument, arguments, as_call
from ebmppl.ppl.data.sources import BLOCK_ROWS, Source, num_rows
from ebmppl.ppl.data.streams import open_data
from ebmppl.ppl.host.protocol import Host, Model, Params, default_float
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_labels, check_values, warn_if_untrained
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.tracing.trace import ModelTrace, ShapeError

_INCOMPLETE_ROWS = 250
"""The rows in a block with missing values, where each may have its own covariance matrix."""


class DatasetReader:
    """A trained model on a data set, which yields a traced model for each block of rows.

    It raises at once if any row is unfit, and warns if the model seems untrained.
    """

    def __init__(self, reader: ModelReader, data: Any, weights: Any = None) -> None:
        source = open_data(data, weights=weights)
        self.reader, self.dataset = reader, in_the_models_order(reader, source)[0]
        self.given_columns = source.columns
        if not self.dataset.is_steady:
            raise ValueError(
                "data gives other rows on each pass, as a DataLoader with shuffle=True does, so "
                "results couldn't be matched to rows. Turn that off, or pass iter(data)."
            )
        self._head, self._feeds = self._read_head()
        for first_row, block in self.dataset.blocks():
            if self._head is not None and not first_row:
                continue
            if self._feeds:
                self._check_fed(block, first_row)
            else:
                reader.check(reader.trace_call(as_call(block)), first_row)
        self._block_rows = _INCOMPLETE_ROWS if reader.incomplete else BLOCK_ROWS
        is_current = self._feeds or len(self.dataset) <= BLOCK_ROWS  # no later block added a mask
        self.first = (is_current and self._head) or self._read(self.dataset[: self._block_rows])
        warn_if_untrained(self.first.trace)

    def __iter__(self) -> Iterator[TracedModel]:
        return (traced for _, traced in self.with_blocks())

    def with_blocks(self) -> Iterator[tuple[Any, TracedModel]]:
        """Yield each block of rows, and the traced model for it."""
        for first_row, block in self.dataset.blocks(self._block_rows):
            yield block, self._read(block) if first_row else self.first

    def sample(self) -> TracedModel:
        """The traced model for one block of rows, evenly spaced since data are often sorted.

        Under weights, they are spaced through the rows that the data stand for.
        """
        if (weights := self.dataset.weights) is not None:
            edges = np.cumsum(weights / min(1, weights.max()))
            count = min(self._block_rows, round(edges[-1]))
            marks = np.arange(count) * edges[-1] / count
            return self._read(self.dataset[np.searchsorted(edges, marks, "right")])
        if len(self.dataset) <= self._block_rows:
            return self.first
        places = np.arange(self._block_rows) * len(self.dataset) // self._block_rows
        return self._read(self.dataset[places])

    def _read_head(self) -> tuple[TracedModel | None, dict[str, int]]:
        """Read the first block, unless missing values call for smaller ones.

        If the data only fill visible sites, every block shares that reading. The second result then
        has the place of each visible site's array among the data's, and is otherwise empty.
        Later calls share it too, if they have the same reader, and its checksums are unchanged.
        """
        reader, block = self.reader, self.dataset[:BLOCK_ROWS]
        if reader.allows_missing:
            return None, {}
        form, like = (
            tree_outline(block, lambda x: (x.shape[1:], x.dtype)),
            default_float(reader.host),
        )
        signature = reader.checksums, form, like.dtype, reader.host.ops.working_device()
        if (
            reader.head is not None
            and reader.head[0] == signature
            and self._can_be_kept(reader.head[1])
        ):
            _, self._head, self._feeds = reader.head
            self._check_fed(block, 0)
            return self._read(block), self._feeds
        head = read_rows(reader, block)
        arrays, sites, visible = head.trace.arrays, head.trace.sites, head.batch.visible
        feeds = {n: i for n in visible for i, x in enumerate(arrays) if sites[n].given is x}
        is_plain = not (head.batch.has_covariates or head.target.remainder or self.reader.pinned)
        is_plain &= not self.reader.keeps_inputs
        is_whole = sorted(feeds.values()) == list(range(len(arrays)))
        if not (is_plain and is_whole and feeds.keys() == visible.keys()):
            return head, {}
        if self._can_be_kept(head):
            reader.head = signature, head, feeds
        return head, feeds

    def _can_be_kept(self, head: TracedModel) -> bool:
        """Whether the checksums cover all the params, apart from any at their initial values."""
        checksums, stored = self.reader.checksums, self.reader.host.stored_value
        return checksums is not None and all(
            name in checksums or stored(name) is None for name in head.trace.params
        )

    def _check_fed(self, block: Any, first_row: int) -> None:
        """Check the visible sites' values in a block on which the model isn't run."""
        assert self._head is not None
        for name, values in self._visible(block).items():
            info = (site := self._head.trace.sites[name]).info
            if info.is_index:
                check_labels(site, values, first_row)
            check_values(name, None if info.is_index else info.family, values, first_row)

    def _visible(self, block: Any) -> dict[str, np.ndarray]:
        assert self._head is not None
        leaves, sites = tree_leaves(block), self._head.trace.sites
        return {n: leaves[i].reshape((-1, *sites[n].shape[1:])) for n, i in self._feeds.items()}

    def _read(self, block: Any) -> TracedModel:
        if (head := self._head) is None or not self._feeds:
            return read_rows(self.reader, block)
        target, sites = head.target, head.trace.sites
        flat = {
            n: target[n].flattened(sites[n].info.as_units(target.ops.asarray(x, target.offset)))
            for n, x in self._visible(block).items()
        }
        return replace(head, batch=replace(head.batch, visible=flat), rows=(num_rows(block),))


def data_reader(host: Host, model: Model, missing: str = "raise") -> ModelReader:
    """A reader for a model whose observed sites are data, under a caller's `missing` option."""
    check_choice("missing", missing, ["raise", "marginalize"])
    return ModelReader(host, model, has_data=True, allows_missing=missing == "marginalize")


def in_the_models_order(
    reader: ModelReader,
    source: Source,
    prepare: Callable[[Any], Any] = lambda rows: rows,
    use_store: bool = True,
) -> tuple[Source, dict[str, Names]]:
    """The data with their columns as they were when the params were learned, and those names.

    The model sees rows after `prepare`. Where that changes their width, the names no longer apply.
    """
    if not source.columns:
        return source, {}
    call = as_call(prepare(source[:2]))
    try:
        trace, seen = reader.trace_call(call, use_store=use_store), arguments(call)
    except ShapeError as error:
        raise _for_the_table(error, source) from None
    kept = {k: x for k, x in source.columns.items() if np.shape(seen.get(k, ()))[1:2] == (len(x),)}
    flat = {k for k in kept if np.ndim(seen[k]) == 2}
    expected = trace.expected_columns(
        {k: x for k, x in kept.items() if k in flat or _has_named_groups(trace, k, x)}
    )
    return source.in_order(expected, "data"), {trace.label(k): x for k, x in expected.items()}


def _for_the_table(error: ShapeError, source: Source) -> ValueError:
    """Restate an error about the first rows of a table for all of it, with its columns."""
    message = error.for_rows(len(source))
    for names in source.columns.values():
        if error.found[1:] == (len(names),) and not is_default(names):
            if error.columns:
                order_for(error.columns, names, "data")
            message += f" The table's columns start {quoted(names[:8])}."
    return ShapeError(message)


def _has_named_groups(trace: ModelTrace, argument: Argument, found: Names) -> bool:
    """Whether an argument's site has labels for the axis after its rows, as opposed to pixels."""
    return len(trace.columns.get(trace.label(argument), ())) == len(found)


def read_without_data(host: Host, model: Model) -> TracedModel:
    """Trace and check a trained model that is called with no arguments."""
    try:
        return ModelReader(host, model, has_data=False).read(((), {}))
    except (TypeError, AttributeError) as error:
        error.add_note(
            "The model was called with nothing. If it needs its arguments, as one with covariates "
            "does, pass data."
        )
        raise


def read_rows(
    reader: ModelReader, block: Any, params: Params | None = None, first_row: int = 0
) -> TracedModel:
    """Trace and check the model on a block of a data set."""
    traced = reader.inspect(reader.trace_call(as_call(block), params), first_row)
    if traced.rows != (count := num_rows(block),):
        raise ValueError(
            f"The model was given {count} rows, but its layers have rows of shape "
            f"{traced.rows}. Pass data shaped (rows, units), and declare the layers inside "
            "`with ebm.data_plate(...)`."
        )
    return traced


def check_has_visible(traced: TracedModel) -> None:
    """Refuse a model whose data reach none of its sites."""
    if not traced.batch.visible:
        raise ValueError(
            f"The data reach none of the model's sites ({quoted(traced.target.names)}). Pass "
            "the model's argument on to its visible layer: sample(..., obs=v)."
        )


def visible_moments(blocks: Iterable[tuple[Batch, np.ndarray]]) -> dict[str, Moments]:
    """The moments of each visible unit where it is known, from batches and their rows' weights."""
    sums: dict[str, np.ndarray] = {}
    size = 0
    for batch, weights in blocks:
        size, to_numpy = size + len(weights), batch.model.ops.to_numpy
        for name, values in batch.visible.items():
            x = to_numpy(values).astype(float)
            count = weights @ to_numpy(batch.known[name]) if name in batch.known else weights.sum()
            powers = np.broadcast_arrays(count, weights @ x, weights @ (x * x))
            sums[name] = sums.get(name, 0) + np.stack(powers)
    with np.errstate(invalid="ignore"):  # a unit that is never known gets NaN
        means = {name: x[1:] / x[0] for name, x in sums.items()}
    return {n: Moments(size, x[0], (x[1] - x[0] ** 2).clip(min=0)) for n, x in means.items()}
