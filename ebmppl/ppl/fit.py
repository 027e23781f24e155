"""Train a model, with defaults that need no tuning."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebmppl.arrays import Key, tree_leaves
from ebmppl.density.target import Batch
from ebmppl.diagnostics.persistence import ChainWatch
from ebmppl.errors import DivergenceError, FitInterrupted, check_count, check_positive, quoted
from ebmppl.kernels.base import PlainKernel
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import ChainFree, Objective
from ebmppl.objectives.persistent_cd import PersistentCD
from ebmppl.partition.tracking import Tracker
from ebmppl.posteriors.modes import Mode
from ebmppl.posteriors.predictive import Predictor
from ebmppl.ppl.atoms import warn_if_unbounded
from ebmppl.ppl.binarize import Binarizer, binarize
from ebmppl.ppl.binding import with_params
from ebmppl.ppl.checkpoints import Checkpoints, described
from ebmppl.ppl.data import Dataset
from ebmppl.ppl.defaults import default_guide, default_objective, default_optimizer
from ebmppl.ppl.driving import drive
from ebmppl.ppl.epochs import Batches, Run, Runaway
from ebmppl.ppl.evidence import read_rows
from ebmppl.ppl.guide import Guide, check_guide
from ebmppl.ppl.history import History
from ebmppl.ppl.host import Host, Model, Optimizer, Params, Preprocess, make_key
from ebmppl.ppl.keeping import Keeper
from ebmppl.ppl.losses import Loss, check_loss
from ebmppl.ppl.preparation import Start, prepare, preprocessed
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.training import Training


@dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` learned.

    Attributes:
        params: the host's arrays, by param name. Frozen ones and the guide's are there too.
        history: an array with an entry for each epoch, under "seconds" and under the figures that
            suit the model, in nats per row on up to 500 training rows; with `valid`, each also has
            a "valid_" twin. They are "log_likelihood" if that is cheap to compute exactly, and
            "pseudo_log_likelihood" for an undirected model. With a guide, they are "elbo", or
            "log_joint" at a point guide's codes, or "reconstruction" if log Z is unknown. With
            persistent chains, "chain_autocorrelation" is near 0 while they mix, and near 1 once
            they are stuck; it is NaN for the first 200 updates. Where hidden layers are coupled,
            "dead_units_" and a site's name counts its units whose means hardly vary over the rows.
            With `valid`, a log Z that isn't cheap is tracked: "log_partition" and its
            "log_partition_stderr" then give "log_likelihood", or a guide's figure, here too.
        model: the model, with `params` bound.
        guide: likewise; None if the hidden layers were summed out.
        snapshots: up to `num_snapshots` dicts like `params`, from the start of the run on. They are
            a `path` for `log_likelihood`, `log_partition` and `ParallelTempering`.
    """

    params: Params
    history: dict[str, np.ndarray]
    model: Model
    guide: Guide | None = None
    snapshots: tuple[Params, ...] = ()

    def __repr__(self) -> str:
        last = "".join(f", {name}={values[-1]:.4g}" for name, values in self.history.items())
        return f"FitResult(params=[{quoted(self.params)}]{last})"


def fit(
    host: Host,
    model: Model,
    data: Any,
    guide: Guide | None = None,
    objective: Loss | None = None,
    optimizer: Any = None,
    num_epochs: int = 10,
    batch_size: int = 100,
    preprocess: Preprocess | None = None,
    valid: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[int, FitResult], object] | None = None,
    *,
    learning_rate: float | None = None,
    center: bool = True,
    patience: int | None = None,
    tracking: float = 0.1,
    num_snapshots: int = 0,
    seed: Any = None,
    progress_bar: bool = True,
) -> FitResult:
    """Learn a model's params from data, starting from their declared or bound values.

    Each epoch uses every row once, in a fresh order. A visible bias that is a param of all zeros
    is first set from the data's means. Until late in the run, the atoms of a `unit_norm` dictionary
    that were idle for an epoch start again from ill-explained rows. Pyro's global param store is
    neither read nor changed.

    Args:
        model: a model function.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        guide: how to find the hidden sites. By default they are summed out where that is cheap.
            Otherwise it is `MAPGuide` for a dictionary under a fixed sparse prior, and else
            `MeanFieldGuide` or, for belief nets and neural decoders, `AmortizedGuide`.
        objective: by default `ExactLikelihood` where that is cheap, and otherwise `PersistentCD`,
            or `ContrastiveDivergence` for a model with covariates.
        optimizer: anything the host's `SVI` takes; the loss is a mean over rows. By default, Adam
            with a step size that falls to 0 along a cosine.
        learning_rate: the default optimizer's first step size. By default it is chosen from the
            numbers of units and steps.
        num_epochs: passes over the data.
        batch_size: rows in each step.
        preprocess: `preprocess(key, batch)` runs on every batch, and once on `valid`; `binarize`
            is one. On NumPyro it is compiled with the step, so it must be written in JAX.
        valid: held-out data, scored after each epoch.
        checkpoint: a folder in which to keep the run's progress. If it holds some, the run goes on
            from there, exactly as if it had never stopped.
        center: whether to center the updates of layers whose bias is itself a param.
        patience: stop once the most telling figure on `valid` has not risen for this many epochs,
            and return the params of the best epoch.
        tracking: with `valid`, the sweeps of 100 runs that go to tracking log Z, for each update.
            At 0 it is not tracked.
        num_snapshots: how many copies of the params to keep, most of them from early in the run.
        callback: called as `callback(epoch, result)` after each epoch, counting from 1.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        progress_bar: whether to show one.

    Raises:
        DivergenceError: if training blows up. Its `result` holds the last good parameters.
        FitInterrupted: on Ctrl-C, once any checkpoint is written. Its `result` holds the work done.
    """
    num_epochs = check_count("num_epochs", num_epochs)
    batch_size = check_count("batch_size", batch_size)
    num_snapshots = check_count("num_snapshots", num_snapshots, minimum=0)
    tracking = tracking if tracking == 0 else check_positive("tracking", tracking)
    if patience is not None and check_count("patience", patience) and valid is None:
        raise ValueError("patience watches held-out rows, but there are none. Pass valid too.")
    _check_callables(preprocess=preprocess, callback=callback)
    if objective is not None:
        check_loss(host, objective)
    if guide is not None:
        check_guide(host, guide)
    descent = _checked_optimizer(host, optimizer, learning_rate)
    key = make_key(host, seed)
    folder = None if checkpoint is None else Checkpoints(host, checkpoint)
    keys = host.ops.split(key if folder is None else folder.first_key(key), 7)
    key, order_key, start_key, valid_key, history_key, guide_key, tracker_key = keys
    reader, dataset = Reader(host, model, has_data=True), Dataset.of(data)
    batches = Batches(dataset, min(batch_size, len(dataset)), host.ops.numpy_generator(order_key))
    is_binarize = getattr(preprocess, "__wrapped__", None) is binarize
    each_batch = Binarizer(host, dataset.arrays) if is_binarize else preprocess

    start = prepare(start_key, reader, dataset, each_batch, batches.rng)
    guide = guide or default_guide(model, start, objective)
    if not center or (objective is not None and objective._centers_itself):
        start = replace(start, biases={})
    scored = {"": start.probe}
    if valid is not None:
        scored["valid_"] = _held_out(valid_key, valid, preprocess, reader, start)
    batch = start.declaration.batch
    loss = objective or Loss(default_objective(start, batches.size, guide is not None))
    rule, inference = loss._objective, loss._check(start.declaration, guide)
    if isinstance(inference, Mode | Predictor):
        warn_if_unbounded(start.declaration)
    weights = {} if guide is None else guide._params(guide._first_weights(guide_key, batch))
    if not (start.learned or weights):
        raise ValueError(
            "The model has no param statement that isn't frozen, so there is nothing to learn."
        )
    start = replace(start, params=start.params | weights)
    gains: dict[str, float] = {}
    num_steps = num_epochs * batches.per_epoch
    if descent is None:
        descent, gains = default_optimizer(rule, start, guide is not None, learning_rate, num_steps)
    training = Training(reader, guide, rule, descent, each_batch, len(dataset), start, gains)
    tracker = None
    if valid is not None and tracking and start.learned:
        tracker = Tracker(tracker_key, tracking * num_steps / _sweep_cost(rule, batch), num_epochs)
    watchers = _chain_watch(rule), tracker
    history = History(history_key, training.read, scored, batch, inference, len(dataset), *watchers)
    keeper = Keeper(num_snapshots, num_steps, patience)

    def result(params: Params, step: float = math.inf) -> FitResult:
        bound = with_params(host, model, {n: x for n, x in params.items() if n not in weights})
        trained = None if guide is None else guide._rebound(bound, guide._weights(params))
        return FitResult(dict(params), history.as_arrays(), bound, trained, keeper.snapshots(step))

    run = Run(key, training, batches, history, keeper, num_epochs)
    if folder is not None:
        settings = {
            "params": {
                n: [tuple(x.shape) for x in tree_leaves(p)] for n, p in start.params.items()
            },
            "learned params": start.learned,
            "precision": 8 * batch.model.offset.dtype.itemsize,
            **described("objective", rule),
            **described("guide", inference),
            "optimizer": learning_rate if optimizer is None else type(optimizer).__name__,
            "centered biases": start.biases,
            "rows": [len(rows) for rows in (dataset, *scored.values())],
            "batch size": batches.size,
            "seed": seed if isinstance(seed, int) else None,
            "patience, tracking and snapshots": (patience, tracking, num_snapshots),
        }
        folder.resume(run, settings)

    def after_epoch() -> None:
        if callback is not None:
            callback(run.epochs_done, result(run.params))

    try:
        is_interrupted = drive(run, folder, after_epoch, progress_bar)
    except Runaway as stop:
        raise _divergence(stop, batch, result(stop.good_params, stop.good_step)) from None
    if is_interrupted:
        message = f"Stopped after step {run.step}. This error's .result holds the work done."
        raise FitInterrupted(message, result(run.params))
    step, params = run.finish()
    return result(params, step)


def _divergence(stop: Runaway, batch: Batch, last_good: FitResult) -> DivergenceError:
    advice = "Lower the learning rate, and standardize real-valued data."
    if batch.model.has_movable_scales:
        advice += " Constrain the sign of a weight on a square or a Gamma layer."
    return DivergenceError(
        f"Training diverged at step {stop.step}: {stop.finding}. {advice} This error's .result "
        f"holds the last good parameters, from step {stop.good_step}.",
        stop.step,
        last_good,
    )


def _checked_optimizer(host: Host, optimizer: Any, learning_rate: Any) -> Optimizer | None:
    if learning_rate is not None:
        check_positive("learning_rate", learning_rate)
        if optimizer is not None:
            raise ValueError(
                "learning_rate sets the default optimizer's step size, but an optimizer was given "
                "too. Set the step size in that optimizer."
            )
    return None if optimizer is None else host.optimizer(optimizer)


def _chain_watch(rule: Objective) -> ChainWatch | None:
    if not isinstance(rule, PersistentCD):
        return None
    if not isinstance(rule.kernel, PlainKernel):
        return ChainWatch("Raise num_temperatures or num_steps, or train for less long.")
    return ChainWatch(
        "Use objective=ebm.PersistentCD(ebm.ParallelTempering(ebm.BlockGibbs(model)))."
    )


def _sweep_cost(rule: Objective, batch: Batch) -> int:
    """Roughly, in updates. HMC is dear beside those of an objective that runs none itself."""
    is_dear = batch.core.needs_hmc and isinstance(rule, ChainFree)
    return BlockGibbs().num_leapfrog_steps if is_dear else 1


def _held_out(
    key: Key, valid: Any, preprocess: Preprocess | None, reader: Reader, start: Start
) -> Dataset:
    dataset = preprocessed(key, Dataset.of(valid, "valid").arrays, preprocess)
    expected = list(start.declaration.batch.visible)
    for first_row, block in dataset.blocks():
        observed = list(read_rows(reader, block, start.params, first_row).batch.visible)
        if observed != expected:
            raise ValueError(
                f"data observes the sites {quoted(expected)}, but valid observes "
                f"{quoted(observed)}. Give valid the same form as data."
            )
    return dataset


def _check_callables(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function or None, but it is {value!r:.60}.")
