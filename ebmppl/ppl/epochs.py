"""The loop of `fit`: shuffle, step, watch for divergence, and report."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Backend, Key, backend, tree_leaves, tree_map
from ebmppl.errors import warn
from ebmppl.ppl.data import Dataset
from ebmppl.ppl.history import History, is_far_worse
from ebmppl.ppl.host import Params
from ebmppl.ppl.keeping import Keeper
from ebmppl.ppl.training import Training

_CHUNK_STEPS = 100
"""The most steps in one compiled run. The centering offsets move between runs."""
_CHUNK_BYTES = 2**25
_STEPS_TO_COME_ALIVE = 1000
_RESEEDING_SHARE = 0.7
"""Later in a run, a new atom would have too little time to learn."""

_RUNAWAY = 100
"""A loss has diverged at this many times the number of units plus its own first size."""


@dataclass(frozen=True)
class Batches:
    """Every row once an epoch, in a fresh order, in chunks of batches that all have one shape."""

    dataset: Dataset
    size: int
    rng: np.random.Generator

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.dataset) / self.size)

    def epoch(self, ops: Backend) -> Iterator[tuple[Any, Array, int]]:
        """Yield arrays shaped (steps, size, ...), their rows' weights, and how many steps count."""
        batch_bytes = self.size * sum(x[0].nbytes for x in tree_leaves(self.dataset.arrays))
        length = max(1, min(_CHUNK_STEPS, self.per_epoch, _CHUNK_BYTES // batch_bytes))
        order = self.rng.permutation(len(self.dataset))
        for step in range(0, self.per_epoch, length):
            places = step * self.size + np.arange(length * self.size).reshape(length, self.size)
            batches = tree_map(ops.asarray, self.dataset[order[places % len(order)]])
            weights = ops.asarray((places < len(order)).astype(float))
            yield batches, weights, min(length, self.per_epoch - step)


@dataclass(eq=False)
class Runaway(Exception):
    step: int
    finding: str
    good_step: int
    good_params: Params


class _Watchdog:
    """Notices a loss that has run away, and holds the last parameters that gave a sound one."""

    def __init__(self, params: Params, scale: float, is_in_nats: bool) -> None:
        self._scale, self._good = scale, (0, params)
        self._is_in_nats = is_in_nats

    def check(self, step: int, params: Params, is_proper: bool, losses: np.ndarray) -> None:
        """`losses` starts with that of `params`, which are `step` updates old."""
        if not is_proper:
            raise Runaway(step, "the model can no longer be normalized", *self._good)
        if step == 0:
            self._scale += float(np.nan_to_num(abs(losses[0]), posinf=0))
        sizes = np.abs(losses) if self._is_in_nats else losses
        is_sound = np.isfinite(losses) & (sizes <= _RUNAWAY * self._scale)
        if is_sound[0]:
            self._good = step, params
        if not is_sound.all():
            first = int(is_sound.argmin())
            raise Runaway(step + first, f"the loss is {losses[first]:.3g} a row", *self._good)


def run_epochs(
    key: Key,
    training: Training,
    batches: Batches,
    history: History,
    keeper: Keeper,
    num_epochs: int,
    bar: Any,
    after_epoch: Callable[[int, Params], None],
) -> tuple[int, Params]:
    """Train, filling in `history`. Returns the parameters to keep and their step, or raises."""
    ops, step = backend(key), 0
    state, params, is_proper = training.initial_state(key), training.start.params, True
    first_score = history.score(params)[history.headline]
    scale = training.start.declaration.target.size + abs(first_score)
    watchdog = _Watchdog(params, scale, training.objective.is_in_nats)
    keeper.offer(step, params)
    for epoch in range(1, num_epochs + 1):
        if epoch <= max(1, _RESEEDING_SHARE * num_epochs):
            state = training.reseeded(state, params, batches.rng)
        epoch_start = step, params
        for rows, weights, count in batches.epoch(ops):
            state, losses = training.run(state, rows, weights, count)
            watchdog.check(step, params, bool(is_proper), ops.to_numpy(losses)[:count])
            state, params, is_proper = training.review(state)
            step += count
            history.watch(step, state.chains)
            keeper.offer(step, params)
            bar.update(count)
        scores = history.score(params)
        watchdog.check(step, params, bool(is_proper), -np.array([scores[history.headline]]))
        if history.has_collapsed(scores):
            raise Runaway(step, "a layer of hidden units has saturated", *epoch_start)
        history.add(scores := history.tracked(params, scores))
        training.optimizer.end_epoch(-scores[history.headline])
        shown = {
            name: f"{x:.2f}"
            for name, x in scores.items()
            if name.removeprefix("valid_") == history.best_figure
        }
        bar.set_postfix(shown, refresh=False)
        after_epoch(epoch, params)
        if keeper.should_stop(step, params, scores.get(f"valid_{history.best_figure}")):
            break
    history.warn_of_lost_track()
    if step >= _STEPS_TO_COME_ALIVE and training.start.learned:
        history.warn_of_dead_layers()
    final = keeper.final(step, params)
    score = history.figures[history.headline][final[0] // batches.per_epoch - 1]
    if is_far_worse(score, first_score):
        warn(
            f"Training made the model worse: its {history.headline} fell from {first_score:.4g} "
            f"to {score:.4g} a row. Lower the learning rate."
        )
    return final
