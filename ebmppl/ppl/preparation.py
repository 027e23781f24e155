"""What `fit` settles before its first step: sound data and starting values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Key, backend, detached, tree_map
from ebmppl.density.families import Moments
from ebmppl.density.target import Values
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.centering import bias_params
from ebmppl.ppl.data import Dataset, as_call
from ebmppl.ppl.evidence import check_has_visible, read_rows, visible_moments
from ebmppl.ppl.host import Params, Preprocess
from ebmppl.ppl.reader import Reader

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

    @property
    def learned(self) -> list[str]:
        """The model's params that aren't frozen."""
        return [name for name, x in self.declaration.recording.params.items() if not x.is_frozen]


def prepare(
    key: Key,
    reader: Reader,
    dataset: Dataset,
    preprocess: Preprocess | None,
    rng: np.random.Generator,
) -> Start:
    """Check every row, and find the values from which training starts."""
    ops = backend(key)
    key, probe_key, init_key = ops.split(key, 3)
    head = preprocessed(probe_key, dataset[:PROBE_ROWS], preprocess)
    recording = reader.record(as_call(head.arrays), seed=init_key, use_store=False)
    params = detached(tree_map(ops.asarray, recording.values_of_params))

    def checked_blocks(key: Key) -> Iterator[Declaration]:
        for first_row, block in dataset.blocks():
            key, block_key = ops.split(key)
            rows = preprocessed(block_key, block, preprocess).arrays
            check_has_visible(declaration := read_rows(reader, rows, params, first_row))
            yield declaration

    moments = visible_moments(checked_blocks(key))
    probe = preprocessed(probe_key, dataset[rng.permutation(len(dataset))[:PROBE_ROWS]], preprocess)
    declaration = read_rows(reader, probe.arrays, params)
    biases = bias_params(declaration)
    means = {name: ops.asarray(m.mean, declaration.target.offset) for name, m in moments.items()}
    params |= _biases_from_data(declaration, biases, moments)
    return Start(params, probe, read_rows(reader, probe.arrays, params), biases, means)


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
