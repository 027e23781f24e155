"""A model together with a data set, checked whole and then read a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import tree_leaves
from ebmppl.density.families import Moments
from ebmppl.errors import quoted
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data, check_values, warn_if_untrained
from ebmppl.ppl.data import BLOCK_ROWS, Dataset, as_call
from ebmppl.ppl.host import Host, Model, Params
from ebmppl.ppl.reader import Reader


class Evidence:
    """For a model that should have been trained by now. Raises at once if any row is unfit."""

    def __init__(self, reader: Reader, data: Any) -> None:
        self.reader, self.dataset = reader, Dataset.of(data)
        self._head, self._feeds = self._read_head()
        blocks = self.dataset.blocks()
        if self._head is None:
            self.first = read_rows(reader, next(blocks)[1])
            for first_row, block in blocks:
                check_data(reader.record(as_call(block)), first_row)
        else:
            for first_row, block in blocks:
                for name, x in self._visible(block).items():
                    check_values(name, self._head.target[name].family, x, first_row)
            self.first = self._read(self.dataset[:BLOCK_ROWS])
        warn_if_untrained(self.first.recording)

    def __iter__(self) -> Iterator[Declaration]:
        for first_row, block in self.dataset.blocks():
            yield self._read(block) if first_row else self.first

    def _read_head(self) -> tuple[Declaration | None, dict[str, int]]:
        """If the data only fill visible sites, two rows show the model that all the rows share.

        With it comes the place of each visible site's array among the data's.
        """
        try:
            head = read_rows(self.reader, self.dataset[:2])
        except Exception:  # it is met again on a whole block, and told with the true shapes
            return None, {}
        arrays, sites = head.recording.arrays, head.recording.sites
        feeds = {
            n: i for n in head.batch.visible for i, x in enumerate(arrays) if sites[n].given is x
        }
        is_plain = not head.batch.has_covariates and head.target.remainder is None
        is_whole = sorted(feeds.values()) == list(range(len(arrays)))
        if is_plain and is_whole and feeds.keys() == head.batch.visible.keys():
            return head, feeds
        return None, {}

    def _visible(self, block: Any) -> dict[str, np.ndarray]:
        return {name: tree_leaves(block)[place] for name, place in self._feeds.items()}

    def _read(self, block: Any) -> Declaration:
        if (head := self._head) is None:
            return read_rows(self.reader, block)
        target, visible = head.target, self._visible(block)
        flat = {
            n: target.ops.asarray(target[n].flattened(x), target.offset) for n, x in visible.items()
        }
        return replace(head, batch=replace(head.batch, visible=flat), rows=(len(Dataset(block)),))


def read_without_data(host: Host, model: Model) -> Declaration:
    try:
        return Reader(host, model, has_data=False).read(((), {}))
    except (TypeError, AttributeError) as error:
        error.add_note(
            "The model was called with nothing. If it needs its arguments, as one with covariates "
            "does, pass data."
        )
        raise


def read_rows(
    reader: Reader, block: Any, params: Params | None = None, first_row: int = 0
) -> Declaration:
    """The checked declaration for a block of a data set."""
    declaration = reader.inspect(reader.record(as_call(block), params), first_row)
    if declaration.rows != (num_rows := len(Dataset(block)),):
        raise ValueError(
            f"The model was given {num_rows} rows, but its layers have rows of shape "
            f"{declaration.rows}. Pass data shaped (rows, units), and declare the layers inside "
            "`with ebm.data_plate(...)`."
        )
    return declaration


def check_has_visible(declaration: Declaration) -> None:
    if not declaration.batch.visible:
        raise ValueError(
            f"The data reach none of the model's sites ({quoted(declaration.target.names)}). Pass "
            "the model's argument on to its visible layer: sample(..., obs=v)."
        )


def visible_moments(declarations: Iterable[Declaration]) -> dict[str, Moments]:
    """The mean and variance of each visible unit, over all the rows."""
    moments: dict[str, Moments] = {}
    for declaration in declarations:
        for name, x in declaration.batch.visible.items():
            block = Moments.of(declaration.target.ops.to_numpy(x))
            moments[name] = moments[name].merged(block) if name in moments else block
    return moments
