"""A training run: shuffle, step, guard against divergence, and report."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, ProcessGroup, backend, to_numpy, tree_leaves
from ebmppl.density.room import release_freed_memory
from ebmppl.diagnostics.collapse import gross_faults
from ebmppl.errors import DivergenceError, quoted, warn
from ebmppl.partition.tracking import Tracker
from ebmppl.ppl.data.columns import labelled
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.language.binding import with_learned
from ebmppl.ppl.language.identity import Identity, note_origin
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.archive import ParamArchive
from ebmppl.ppl.training.batches import TrainingData
from ebmppl.ppl.training.equilibrium import Equilibrium
from ebmppl.ppl.training.history import History, is_far_worse
from ebmppl.ppl.training.options import FitOptions
from ebmppl.ppl.training.plan import TrainingPlan
from ebmppl.ppl.training.result import FitResult
from ebmppl.ppl.training.shrinkage import can_reach_zero
from ebmppl.ppl.training.state import TrainingState
from ebmppl.ppl.training.steps import Training

_STEPS_TO_MOVE, _STEPS_TO_COME_ALIVE = 50, 1000
_RESEEDING_SHARE = 0.7
"""The share of a run in which idle atoms are replaced. Later, they'd have no time to learn."""
_MIN_TRACKED_STEPS = 2000
"""A shorter epoch may spend as much on tracking log Z as one of this many updates."""

_LARGE_BYTES = 2**24

_RUNAWAY = 100
"""The multiple of the number of units plus its own first size at which a loss has diverged."""
_IMPROPER = "the model can no longer be normalized"


@dataclass(eq=False)
class _Diverged(Exception):
    """The signal that a run has diverged, with the last params that were sound."""

    step: int
    finding: str
    good_step: int
    good_params: Params


class _DivergenceGuard:
    """A guard that notices a runaway loss, and holds the last params that gave a sound one."""

    def __init__(self, params: Params, scale: float, is_in_nats: bool) -> None:
        self.scale, self.good = scale, (0, params)
        self._is_in_nats = is_in_nats

    def check(self, step: int, params: Params, is_proper: bool, losses: np.ndarray) -> None:
        """Raise `_Diverged` if the model is improper, or any of the losses has run away.

        `losses` starts with that of `params`, which are `step` updates old.
        """
        if not is_proper:
            raise _Diverged(step, _IMPROPER, *self.good)
        if step == 0:
            self.scale += float(np.nan_to_num(abs(losses[0]), posinf=0))
        sizes = np.abs(losses) if self._is_in_nats else losses
        is_sound = np.isfinite(losses) & (sizes <= _RUNAWAY * self.scale)
        if is_sound[0]:
            self.good = step, params
        if not is_sound.all():
            first = int(is_sound.argmin())
            raise _Diverged(step + first, f"the loss is {losses[first]:.3g} a row", *self.good)


class Keys(NamedTuple):
    """A random key for each part of a run."""

    steps: Key
    order: Key
    start: Key
    valid: Key
    history: Key
    guide: Key
    tracker: Key

    @classmethod
    def of(cls, key: Key) -> Keys:
        return cls(*backend(key).split(key, len(cls._fields)))


class Run:
    """A training run, which can be saved wherever `stages` pauses."""

    def __init__(
        self,
        keys: Keys,
        reader: ModelReader,
        plan: TrainingPlan,
        data: TrainingData,
        options: FitOptions,
    ) -> None:
        key, batches = keys.steps, data.batches
        training, tracker = Training(reader, plan, data), _tracker(keys.tracker, plan, options)
        self.history = History(keys.history, training, plan, data, tracker)
        self._model, self._plan, self._options = reader.model, plan, options
        self._training, self._batches, self.num_steps = training, batches, plan.num_steps
        self._archive = ParamArchive(options.num_snapshots, plan.num_steps, options.patience)
        self.processes, self._ops, self._state = (
            batches.processes,
            backend(key),
            training.initial_state(key),
        )
        self.step, self.params, self._is_proper = 0, training.start.params, True
        self._first_score = self.score(self.params)
        scale = training.start.traced.target.size + abs(self._first_score)
        self._guard = _DivergenceGuard(self.params, scale, training.objective.is_in_nats)
        self._order = batches.rng.bit_generator.state
        """The generator as it was before it drew this epoch's order of rows."""
        self._archive.offer(0, self.params)
        self._equilibrium = _equilibrium(keys.tracker, plan, options, self.processes)
        self._sets_pace = options.optimizer is None and options.learning_rate is None

    @property
    def epochs_done(self) -> int:
        return self.step // self._batches.per_epoch

    @property
    def is_over(self) -> bool:
        return self.step >= self.num_steps or self._archive.is_out_of_patience

    def score(self, params: Params) -> float:
        """The headline metric of `params` on the training rows, the same in every process."""
        return self.processes.agreed(self.history.score(params)[self.history.headline])

    def stages(self) -> Iterator[bool]:
        """Train, and after each chunk of steps yield whether an epoch ended."""
        try:
            yield from self._stages()
        except _Diverged as stop:
            raise self._divergence(stop) from None

    def _stages(self) -> Iterator[bool]:
        training, batches = self._training, self._batches
        while not self.is_over:
            done, epoch_start = self.step % batches.per_epoch, (self.step, self.params)
            if not done and self.epochs_done + 1 <= max(
                1, _RESEEDING_SHARE * self._options.num_epochs
            ):
                self._state = training.reseeded(self._state, self.params, batches.rng)
            self._order = batches.rng.bit_generator.state
            for chunk in batches.epoch(self.epochs_done + 1, done):
                self._take(*chunk)
                if self.step % batches.per_epoch:
                    yield False
            self._order = batches.rng.bit_generator.state
            self._end_epoch(epoch_start)
            yield True

    def follow_callback(self) -> None:
        """Take up any change that the caller's code has just made to the model."""
        self._training.readings.follow_callback(self.step)

    def result(self, params: Params, step: float = math.inf) -> FitResult:
        """What the caller gets for these params, with the snapshots from before `step`."""
        start, guide = self._plan.start, self._plan.guide
        trace = start.traced.trace
        own = {name: x for name, x in params.items() if name in trace.params}
        model = with_learned(trace.host, self._model, labelled(own, start.columns))
        trained = None if guide is None else guide.rebound(model, guide.weights_in(params))
        kept = params, *self._archive.snapshots(step)
        params, *snapshots = (labelled(x, start.columns) for x in kept)
        note_origin(params, Identity.of(model, guide))
        chains = self._chains() if step >= self.step and kept[0] is self.params else None
        return FitResult(params, self.history.as_arrays(), model, trained, tuple(snapshots), chains)

    def _chains(self) -> dict[str, Array] | None:
        """The values of the persistent chains of all the processes, as their sites hold them."""
        if not self._plan.objective.is_persistent:
            return None
        parts, traced = self.processes.gathered(self._state.chains.values), self._plan.start.traced
        return {n: traced.to_site(n, self._ops.xp.concat([x[n] for x in parts])) for n in parts[0]}

    def finish(self) -> FitResult:
        """The result of a run that is over, after a warning for each reason to doubt it."""
        history, (step, params) = self.history, self._archive.final(self.step, self.params)
        self._training.readings.check(self.step, is_last=True)
        self._training.check_missing(params)
        if self.step >= _STEPS_TO_COME_ALIVE and self._training.start.learned:
            history.warn_of_dead_layers()
        if self._plan.objective.fits_a_density:
            self._warn_if_poor(
                params, history.metrics[history.headline][step // self._batches.per_epoch - 1]
            )
        if self._options.optimizer is None and step >= _STEPS_TO_MOVE:
            _warn_if_unmoved(self._plan, params)
        return self.result(params, step)

    def _warn_if_poor(self, params: Params, score: float) -> None:
        history = self.history
        if is_far_worse(score, self._first_score):
            warn(
                f"Training made the model worse: its {history.headline} fell from "
                f"{self._first_score:.4g} to {score:.4g} a row. Lower the learning rate"
                + (" or the penalty." if self._plan.penalty or self._plan.code_penalty else ".")
            )
        elif self._plan.start.learned and self._plan.start.traced.batch.log_z is None:
            self._warn_if_useless(params)

    def _warn_if_useless(self, params: Params) -> None:
        batch, sites = self._training.batch(params), self._plan.start.traced.trace.sites
        if len({id(sites[name].given) for name in batch.visible}) < len(batch.visible):
            return  # tied copies of a layer, as in pre-training a DBM, are no model of the data
        if faults := list(gross_faults(self._ops.key(0), batch)):
            findings = " ".join(fault.finding for fault in faults)
            advice = self._plan.objective.shortcut_advice or faults[0].advice
            warn(f"{findings} {advice} ebm.check_fit(result.model, data) shows more.")

    def _divergence(self, stop: _Diverged) -> DivergenceError:
        advice = "Lower the learning rate, and standardize real-valued data."
        if self._plan.start.traced.target.has_movable_scales:
            advice += " Constrain the sign of a weight on a square or on a layer that has a rate."
        elif stop.finding == _IMPROPER:
            advice += (
                " Where both ends of a coupling are unbounded, no rate may be low enough: bound "
                "one, as with ebm.TruncatedNormal(loc, 1, low=0, high=2) or Binomial."
            )
        return DivergenceError(
            f"Training diverged at step {stop.step}: {stop.finding}. {advice} This error's .result "
            f"holds the last good parameters, from step {stop.good_step}.",
            stop.step,
            self.result(stop.good_params, stop.good_step),
        )

    def saved(self) -> dict[str, Any]:
        """Everything that a checkpoint needs of the run, except `params`."""
        return {
            "step": self.step,
            "order": self._order,
            "state": self._training.saved(self._state),
            "history": self.history.saved(),
            "equilibrium": self._equilibrium and self._equilibrium.saved(),
            "keeper": self._archive.saved(),
            "watchdog": (
                self._guard.scale,
                self._guard.good,
                self._is_proper,
                self._first_score,
            ),
        }

    def restore(self, params: Params, saved: dict[str, Any]) -> None:
        """Go on from `params` and what `saved` returned."""
        self.step, self.params = saved["step"], params
        self._order = self._batches.rng.bit_generator.state = saved["order"]
        self.history.restore(saved["history"])
        self._archive.restore(saved["keeper"])
        guard = self._guard
        guard.scale, guard.good, self._is_proper, self._first_score = saved["watchdog"]
        self._state = self._training.restored(self._state, saved["state"])
        if self._equilibrium is not None:
            core = self._training.core(self._state)
            self._equilibrium.restore(saved["equilibrium"], core, self._state.chains)

    def _take(self, rows: Any, weights: Array, count: int) -> None:
        """Take a chunk of `count` steps, and check their losses."""
        if sum(x.nbytes for x in tree_leaves(self.params)) > _LARGE_BYTES:
            release_freed_memory()
        state, losses = self._steps(rows, weights, count)
        self._check(losses)
        self._state, self.params, self._is_proper = self._training.review(state)
        self.step += count
        self._training.readings.check(self.step, is_last=False)
        self.history.watch(self.step, self._state.chains)
        if self._equilibrium is not None:
            self._equilibrium.notice(self.step, self.history.autocorrelation)
        self._archive.offer(self.step, self.params)

    def _steps(self, rows: Any, weights: Array, count: int) -> tuple[TrainingState, np.ndarray]:
        """Take the steps of a chunk, with any jumps of the chains between them."""
        training, jumps, state = self._training, self._equilibrium, self._state
        done, parts, quick = 0, [], training.native_steps
        while done < count:
            step = self.step + done
            wait = math.inf if jumps is None else jumps.steps_until_due(step, quick is None)
            pace = jumps.schedule.pace if jumps and self._sets_pace else 1.0
            length = int(min(wait, count - done))
            if quick is None:
                state, losses = training.run(state, rows, weights, done, length, pace)
            else:
                steps = range(done, done + length)
                state, losses = quick.run(state, rows, weights, steps, pace, jumps)
            parts.append((losses, length))
            done += length
            if jumps is not None and length == wait:
                chains = jumps.move(self.step + done, training.core(state), state.chains)
                state = state._replace(chains=chains)
        return state, np.concatenate([to_numpy(losses)[:length] for losses, length in parts])

    def _end_epoch(self, epoch_start: tuple[int, Params]) -> None:
        history, scores = self.history, self.processes.agreed(self.history.score(self.params))
        self._check(-np.array([scores[history.headline]]))
        if history.has_collapsed(scores):
            raise _Diverged(self.step, "a layer of hidden units has saturated", *epoch_start)
        history.add(self.processes.agreed(history.tracked(self.params, scores)))
        self._training.optimizer.end_epoch(-scores[history.headline])
        self._archive.judge(self.step, self.params, history.held_out)

    def _check(self, losses: np.ndarray) -> None:
        self._guard.check(self.step, self.params, self._is_proper, losses)


def _tracker(key: Key, plan: TrainingPlan, options: FitOptions) -> Tracker | None:
    """A tracker of log Z, if there are held-out rows and the options ask for one."""
    if options.valid is None or not (options.tracking and plan.start.learned):
        return None
    cost = plan.objective.sweep_cost(plan.start.traced.batch)
    num_steps = max(plan.num_steps / options.num_epochs, _MIN_TRACKED_STEPS)
    return Tracker(key, options.tracking * num_steps / cost)


def _equilibrium(
    key: Key, plan: TrainingPlan, options: FitOptions, processes: ProcessGroup
) -> Equilibrium | None:
    """What makes the chains jump between modes, if the objective asks for that."""
    if not plan.objective.needs_jumps:
        return None
    # Long steps make the epochs' scores noisy, and patience would stop before they had shortened.
    key, may_hurry = backend(key).split(key, 3)[2], plan.guide is None and options.patience is None
    return Equilibrium(key, plan.start.traced.batch, processes, plan.num_steps, may_hurry)


def _warn_if_unmoved(plan: TrainingPlan, params: Params) -> None:
    start, held_at_zero = plan.start, can_reach_zero(plan.penalty, plan.start.traced.trace)

    def is_unmoved(name: str) -> bool:
        """Whether a param is as it started. A lone number, perhaps a mere constant, is excused."""
        old, new = (list(map(to_numpy, tree_leaves(x[name]))) for x in (start.params, params))
        return sum(x.size for x in old) > 1 and all(map(np.array_equal, old, new))

    if unmoved := [name for name in start.learned if name not in held_at_zero and is_unmoved(name)]:
        warn(
            f"Training left the params {quoted(unmoved)} exactly as they were. Check that the "
            "model uses them, as in ebm.couple. Weights to hidden units must start at random."
        )
