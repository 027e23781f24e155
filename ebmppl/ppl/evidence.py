"""A model together with a data set, checked whole and then read a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ebmppl.density.families import Moments
from ebmppl.errors import quoted
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data, warn_if_untrained
from ebmppl.ppl.data import Dataset, as_call
from ebmppl.ppl.host import Host, Model, Params
from ebmppl.ppl.reader import Reader


class Evidence:
    """For a model that should have been trained by now. Raises at once if any row is unfit."""

    def __init__(self, host: Host, model: Model, data: Any, needs_visible: bool = True) -> None:
        self.reader, self.dataset = Reader(host, model, has_data=True), Dataset.of(data)
        blocks = self.dataset.blocks()
        self.first = read_rows(self.reader, next(blocks)[1])
        if needs_visible:
            check_has_visible(self.first)
        for first_row, block in blocks:
            check_data(self.reader.record(as_call(block)), first_row)
        warn_if_untrained(self.first.recording)

    def __iter__(self) -> Iterator[Declaration]:
        for first_row, block in self.dataset.blocks():
            yield read_rows(self.reader, block) if first_row else self.first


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
