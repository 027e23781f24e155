"""The figures that `fit` reports after each epoch."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, backend
from ebmppl.density import exact
from ebmppl.density.target import Batch
from ebmppl.diagnostics.persistence import ChainWatch
from ebmppl.objectives.monitor import pseudo_log_likelihood
from ebmppl.ppl.data import Dataset
from ebmppl.ppl.host import Params

_WATCHED_CHAINS = 100
_PSEUDO_BUDGETS = 2**17, 2**22
"""Unit evaluations for the pseudo-likelihood of a block of rows. Between these bounds it follows
the size of an epoch, so that watching a small data set costs less than training on it."""
_EXACT_BUDGET = 2**23
"""The exact likelihood is reported too if it costs no more unit evaluations than this."""


class History:
    """Scores the same rows, at the same units, after every epoch, so that the curves are smooth.

    Args:
        read: gives the `Batch` for some parameters and rows.
        datasets: preprocessed rows, by the prefix of their figures' names.
        chain_watch: follows the persistent chains, if there are any.
    """

    def __init__(
        self,
        key: Key,
        read: Callable[[Params, Any], Batch],
        datasets: dict[str, Dataset],
        example: Batch,
        num_rows: int,
        chain_watch: ChainWatch | None,
    ) -> None:
        self._budget = int(np.clip(num_rows * example.model.size, *_PSEUDO_BUDGETS))
        self._chain_watch, self._visible = chain_watch, list(example.visible)
        self.figures: dict[str, list[float]] = {}
        self._ops, self._read, self._datasets = backend(key), read, datasets
        self._seed = int(self._ops.numpy_generator(key).integers(2**30))
        self._is_exact = (
            math.prod(example.model.batch_shape) * exact.cost(example.model) <= _EXACT_BUDGET
        )
        self._score_block = self._ops.jit(self._sums)
        self._started = time.perf_counter()

    @property
    def headline(self) -> str:
        """The name of the most telling figure on the training rows."""
        return "log_likelihood" if self._is_exact else "pseudo_log_likelihood"

    def score(self, params: Params) -> dict[str, float]:
        """Mean nats per row."""
        scores: dict[str, float] = defaultdict(float)
        for prefix, dataset in self._datasets.items():
            for first_row, block in dataset.blocks():
                sums = self._score_block(params, block, self._ops.key(self._seed + first_row))
                for name, value in sums.items():
                    scores[prefix + name] += float(value) / len(dataset)
        return scores

    def watch(self, step: int, chains: Any) -> None:
        if self._chain_watch is not None and self._chain_watch.is_due(step):
            values = chains.values
            units = [self._ops.to_numpy(values[name][:_WATCHED_CHAINS]) for name in self._visible]
            self._chain_watch.look(step, np.concatenate(units, axis=-1))

    def add(self, scores: dict[str, float]) -> None:
        if self._chain_watch is not None:
            scores = {**scores, "chain_autocorrelation": self._chain_watch.autocorrelation}
        for name, value in {**scores, "seconds": time.perf_counter() - self._started}.items():
            self.figures.setdefault(name, []).append(value)

    def as_arrays(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self.figures.items()}

    def _sums(self, params: Params, rows: Any, key: Key) -> dict[str, Array]:
        batch = self._read(params, rows)
        sums = {"pseudo_log_likelihood": pseudo_log_likelihood(key, batch, self._budget).sum()}
        if self._is_exact:
            sums["log_likelihood"] = (
                exact.log_mass(batch.posterior) - exact.log_mass(batch.model)
            ).sum()
        return sums
