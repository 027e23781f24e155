"""The loop of `fit`: shuffle, step, watch for divergence, and report."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Team, backend, tree_leaves, tree_map
from ebmppl.errors import warn
from ebmppl.ppl.history import History, is_far_worse
from ebmppl.ppl.host import Params
from ebmppl.ppl.keeping import Keeper
from ebmppl.ppl.sources import Source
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

    source: Source
    size: int
    rng: np.random.Generator
    team: Team

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.source) / self.size)

    @functools.cached_property
    def _chunk_steps(self) -> int:
        batch_bytes = self.size * sum(x.nbytes for x in tree_leaves(self.source[:1]))
        return max(1, min(_CHUNK_STEPS, self.per_epoch, _CHUNK_BYTES // batch_bytes))

    def epoch(self, first_step: int) -> Iterator[tuple[Any, Array, int]]:
        """Yield this worker's rows, shaped (steps, share, ...), their weights, and the steps.

        The weights are 0 for rows that only pad out a batch.
        """
        team, size, length = self.team, self.size, self._chunk_steps
        share = math.ceil(size / team.size)
        own = team.rank * share + np.arange(share)
        picks = size * np.arange(length)[:, None] + own % size
        chunks = self.source.shuffled(self.rng, length * size, first_step * size, picks)
        for rows, step in zip(chunks, range(first_step, self.per_epoch, length), strict=True):
            counts = (own < size) & (step * size + picks < len(self.source))
            weights = team.ops.asarray(counts * (share * team.size / size))
            yield tree_map(team.ops.asarray, rows), weights, min(length, self.per_epoch - step)


@dataclass(eq=False)
class Runaway(Exception):
    step: int
    finding: str
    good_step: int
    good_params: Params


class _Watchdog:
    """Notices a loss that has run away, and holds the last parameters that gave a sound one."""

    def __init__(self, params: Params, scale: float, is_in_nats: bool) -> None:
        self.scale, self.good = scale, (0, params)
        self._is_in_nats = is_in_nats

    def check(self, step: int, params: Params, is_proper: bool, losses: np.ndarray) -> None:
        """`losses` starts with that of `params`, which are `step` updates old."""
        if not is_proper:
            raise Runaway(step, "the model can no longer be normalized", *self.good)
        if step == 0:
            self.scale += float(np.nan_to_num(abs(losses[0]), posinf=0))
        sizes = np.abs(losses) if self._is_in_nats else losses
        is_sound = np.isfinite(losses) & (sizes <= _RUNAWAY * self.scale)
        if is_sound[0]:
            self.good = step, params
        if not is_sound.all():
            first = int(is_sound.argmin())
            raise Runaway(step + first, f"the loss is {losses[first]:.3g} a row", *self.good)


class Run:
    """A training run, which can be saved wherever `stages` pauses."""

    def __init__(
        self,
        key: Key,
        training: Training,
        batches: Batches,
        history: History,
        keeper: Keeper,
        num_epochs: int,
    ) -> None:
        self._training, self._batches, self.history, self._keeper = (
            training,
            batches,
            history,
            keeper,
        )
        self._num_epochs, self.num_steps = num_epochs, num_epochs * batches.per_epoch
        self.team, self._ops, self._state = batches.team, backend(key), training.initial_state(key)
        self.step, self.params, self._is_proper = 0, training.start.params, True
        self._first_score = self.score(self.params)
        scale = training.start.declaration.target.size + abs(self._first_score)
        self._watchdog = _Watchdog(self.params, scale, training.objective.is_in_nats)
        self._order = batches.rng.bit_generator.state
        """The generator as it was before it drew this epoch's order of rows."""
        keeper.offer(0, self.params)

    @property
    def epochs_done(self) -> int:
        return self.step // self._batches.per_epoch

    @property
    def is_over(self) -> bool:
        return self.step >= self.num_steps or self._keeper.is_out_of_patience

    def score(self, params: Params) -> float:
        return self.team.agreed(self.history.score(params)[self.history.headline])

    def stages(self) -> Iterator[bool]:
        """Train, and after each chunk of steps yield whether an epoch ended. Raises `Runaway`."""
        training, batches = self._training, self._batches
        while not self.is_over:
            done, epoch_start = self.step % batches.per_epoch, (self.step, self.params)
            if not done and self.epochs_done + 1 <= max(1, _RESEEDING_SHARE * self._num_epochs):
                self._state = training.reseeded(self._state, self.params, batches.rng)
            self._order = batches.rng.bit_generator.state
            for chunk in batches.epoch(done):
                self._take(*chunk)
                if self.step % batches.per_epoch:
                    yield False
            self._order = batches.rng.bit_generator.state
            self._end_epoch(epoch_start)
            yield True

    def finish(self) -> tuple[int, Params]:
        """The parameters to keep, and their step."""
        history, (step, params) = self.history, self._keeper.final(self.step, self.params)
        history.warn_of_lost_track()
        self._training.check_gaps(params)
        if self.step >= _STEPS_TO_COME_ALIVE and self._training.start.learned:
            history.warn_of_dead_layers()
        score = history.figures[history.headline][step // self._batches.per_epoch - 1]
        if is_far_worse(score, self._first_score):
            warn(
                f"Training made the model worse: its {history.headline} fell from "
                f"{self._first_score:.4g} to {score:.4g} a row. Lower the learning rate."
            )
        return step, params

    def saved(self) -> dict[str, Any]:
        """All but `params`."""
        return {
            "step": self.step,
            "order": self._order,
            "state": self._training.saved(self._state),
            "history": self.history.saved(),
            "keeper": self._keeper.saved(),
            "watchdog": (
                self._watchdog.scale,
                self._watchdog.good,
                self._is_proper,
                self._first_score,
            ),
        }

    def restore(self, params: Params, saved: dict[str, Any]) -> None:
        self.step, self.params = saved["step"], params
        self._order = self._batches.rng.bit_generator.state = saved["order"]
        self.history.restore(params, saved["history"])
        self._keeper.restore(saved["keeper"])
        watchdog = self._watchdog
        watchdog.scale, watchdog.good, self._is_proper, self._first_score = saved["watchdog"]
        self._state = self._training.restored(self._state, saved["state"])

    def _take(self, rows: Any, weights: Array, count: int) -> None:
        state, losses = self._training.run(self._state, rows, weights, count)
        self._check(self._ops.to_numpy(losses)[:count])
        self._state, self.params, self._is_proper = self._training.review(state)
        self.step += count
        self.history.watch(self.step, self._state.chains)
        self._keeper.offer(self.step, self.params)

    def _end_epoch(self, epoch_start: tuple[int, Params]) -> None:
        history, scores = self.history, self.team.agreed(self.history.score(self.params))
        self._check(-np.array([scores[history.headline]]))
        if history.has_collapsed(scores):
            raise Runaway(self.step, "a layer of hidden units has saturated", *epoch_start)
        history.add(scores := self.team.agreed(history.tracked(self.params, scores)))
        self._training.optimizer.end_epoch(-scores[history.headline])
        self._keeper.judge(self.step, self.params, scores.get(f"valid_{history.best_figure}"))

    def _check(self, losses: np.ndarray) -> None:
        self._watchdog.check(self.step, self.params, self._is_proper, losses)
