"""What `fit` settles before its first step: sound data and starting values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebmppl.arrays import Key, backend, detached, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.families import Moments
from ebmppl.density.target import Values
from ebmppl.errors import quoted
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.centering import bias_params
from ebmppl.ppl.columns import Names
from ebmppl.ppl.data import arguments, as_call
from ebmppl.ppl.evidence import check_has_visible, read_rows, visible_moments
from ebmppl.ppl.host import Params, Preprocess
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.sources import Dataset, Source
from ebmppl.ppl.streams import open_data

PROBE_ROWS = 500
"""The training rows on which the figures and the hidden layers' means are taken."""


@dataclass(frozen=True)
class Start:
    params: Params
    probe: Dataset
    """A random sample of the rows, preprocessed."""
    declaration: Declaration
    """The model on the probe."""
    biases: dict[str, str]
    """For each layer whose bias is itself a param, that param's name."""
    visible_means: Values
    columns: dict[str, Names]

    @property
    def learned(self) -> list[str]:
        """The model's params that aren't frozen."""
        return [name for name, x in self.declaration.recording.params.items() if not x.is_frozen]


def arranged(
    reader: Reader, source: Source, preprocess: Preprocess | None
) -> tuple[Source, dict[str, Names]]:
    """The data in the order of any columns that the model knows, and all of the names by label."""
    if not source.columns:
        return source, {}
    rows = preprocessed(reader.host.ops.key(0), source[:2], preprocess).arrays
    recording, seen = reader.record(as_call(rows), use_store=False), arguments(as_call(rows))
    kept = {k: x for k, x in source.columns.items() if np.shape(seen.get(k, ()))[1:] == (len(x),)}
    expected = recording.expected_columns(kept)
    return source.in_order(expected, "data"), {recording.label(k): x for k, x in expected.items()}


def prepare(
    key: Key,
    reader: Reader,
    source: Source,
    preprocess: Preprocess | None,
    rng: np.random.Generator,
    valid: Dataset | None,
    columns: dict[str, Names],
) -> Start:
    """Check every row, and find the values from which training starts."""
    ops = backend(key)
    key, probe_key, init_key = ops.split(key, 3)
    head = preprocessed(probe_key, source[:PROBE_ROWS], preprocess)
    recording = reader.record(as_call(head.arrays), seed=init_key, use_store=False)
    params = ops.placed(detached(tree_map(ops.asarray, recording.values_of_params)))

    def checked_blocks(key: Key) -> Iterator[tuple[Batch, np.ndarray]]:
        for first_row, block in source.blocks():
            key, block_key = ops.split(key)
            rows = preprocessed(block_key, block, preprocess).arrays
            check_has_visible(declaration := read_rows(reader, rows, params, first_row))
            yield declaration.batch, source.weights_of(first_row, block)

    moments = visible_moments(checked_blocks(key))
    _check_all_seen(moments)
    for first_row, block in () if valid is None else valid.blocks():
        _check_alike(moments, read_rows(reader, block, params, first_row).batch.visible)
    probe = preprocessed(probe_key, source.sample(rng, PROBE_ROWS), preprocess)
    declaration = read_rows(reader, probe.arrays, params)
    biases = bias_params(declaration)
    means = {name: ops.asarray(m.mean, declaration.target.offset) for name, m in moments.items()}
    params |= _biases_from_data(declaration, biases, moments)
    declaration = read_rows(reader, probe.arrays, params)
    return Start(params, probe, declaration, biases, means, recording.columns | columns)


def held_out(
    key: Key,
    reader: Reader,
    valid: Any,
    weights: Any,
    source: Source,
    preprocess: Preprocess | None,
) -> Dataset | None:
    if valid is None:
        return None
    opened = open_data(valid, "valid", weights).in_order(source.columns, "valid")
    opened = arranged(reader, opened, preprocess)[0]
    return replace(preprocessed(key, opened[:], preprocess), weights=opened.weights)


def _check_alike(data: Iterable[str], valid: Iterable[str]) -> None:
    if list(data) != list(valid):
        raise ValueError(
            f"data observes the sites {quoted(data)}, but valid observes {quoted(valid)}. Give "
            "valid the same form as data."
        )


def _check_all_seen(moments: dict[str, Moments]) -> None:
    for name, x in moments.items():
        if len(unseen := np.flatnonzero(np.isnan(x.mean))):
            raise ValueError(
                f"The units {unseen[:8].tolist()} of site {name!r} are missing in every row, so "
                "nothing can be learned about them. Drop those columns."
            )


def preprocessed(key: Key, rows: Any, preprocess: Preprocess | None) -> Dataset:
    if preprocess is None:
        return Dataset(rows)
    result = Dataset.of(
        preprocess(key, tree_map(backend(key).asarray, rows)), "preprocess's result"
    )
    if len(result) != len(Dataset(rows)):
        raise ValueError(
            f"preprocess turned {len(Dataset(rows))} rows into {len(result)}. It must return one "
            "row for each that it is given."
        )
    return result


def _biases_from_data(
    declaration: Declaration, biases: dict[str, str], moments: dict[str, Moments]
) -> Params:
    """For each visible bias that is all zeros, the value that matches the data's means."""
    target, found = declaration.target, {}
    for name in [name for name in moments if name in biases]:
        declared = declaration.recording.params[biases[name]].value
        if not target.ops.to_numpy(declared).any():
            bias = target[name].family.matching_bias(moments[name])
            found[biases[name]] = target.ops.asarray(target[name].unflattened(bias), declared)
    return found
