"""Train a model, with defaults that need no tuning."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebmppl.arrays import Team, tree_leaves
from ebmppl.density.batch import Batch
from ebmppl.diagnostics.persistence import ChainWatch
from ebmppl.errors import DivergenceError, FitInterrupted, check_count, check_positive, quoted, warn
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
from ebmppl.ppl.columns import labelled
from ebmppl.ppl.defaults import default_guide, default_objective, default_optimizer
from ebmppl.ppl.driving import drive
from ebmppl.ppl.epochs import Batches, Run, Runaway
from ebmppl.ppl.evidence import data_reader
from ebmppl.ppl.guide import Guide, check_guide
from ebmppl.ppl.history import History
from ebmppl.ppl.host import Host, Model, Optimizer, Params, Preprocess, make_key
from ebmppl.ppl.keeping import Keeper
from ebmppl.ppl.losses import Loss, check_loss
from ebmppl.ppl.placement import on_its_device
from ebmppl.ppl.preparation import Start, arranged, held_out, prepare
from ebmppl.ppl.streams import checksum, open_data
from ebmppl.ppl.training import Training

_STEPS_TO_MOVE = 50


@dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` learned.

    Attributes:
        params: the host's arrays, by param name. Frozen ones and the guide's are there too.
        history: an array with an entry for each epoch, under "seconds" and under the figures that
            suit the model, in nats per row on up to 500 training rows; with `valid`, each also has
            a "valid_" twin. They are "log_likelihood" if that is cheap to compute exactly, and
            "pseudo_log_likelihood" for an undirected model. With a guide, they are "elbo", or
            "log_joint" at a point guide's codes. If log Z is unknown, a guide or gaps that are
            summed out give "reconstruction", or else "log_mass", which lacks log Z. With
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


@on_its_device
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
    missing: str = "raise",
    seed: Any = None,
    progress_bar: bool = True,
    *,
    weights: Any = None,
    valid_weights: Any = None,
    learning_rate: float | None = None,
    center: bool = True,
    patience: int | None = None,
    tracking: float = 0.1,
    num_snapshots: int = 0,
    device: Any = None,
    distributed: bool = False,
) -> FitResult:
    """Learn a model's params from data, starting from their declared or bound values.

    Each epoch uses every row once, in a fresh order; an iterable's rows are shuffled only within up
    to 100 batches, so don't sort them. A visible bias that is a param of all zeros is first set
    from the data's means. Until late in the run, the atoms of a `unit_norm` dictionary that were
    idle for an epoch start again from ill-explained rows. No value is taken from Pyro's global
    param store, or left there.

    Args:
        model: a model function.
        data: an array, or a tuple or dict of arrays, for the model's arguments. A memory map, a
            sparse matrix and an iterable of such batches are read a part at a time.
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
        valid: held-out data, scored after each epoch. It is held in memory.
        missing: "marginalize" treats NaN entries of visible sites as unobserved.
        weights, valid_weights: how many rows each one stands for. An epoch then draws as many rows
            as there are, in those proportions.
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
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
        distributed: whether to split each batch, and any persistent chains, among the processes.
            All of them make this call with all of the data, and get the same result.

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
    if valid_weights is not None and valid is None:
        raise ValueError("valid_weights are for held-out rows, but there are none. Pass valid too.")
    _check_callables(preprocess=preprocess, callback=callback)
    if objective is not None:
        check_loss(host, objective)
    if isinstance(guide, Loss):
        raise TypeError(f"fit's third argument is the guide. Pass objective={guide}.")
    if guide is not None:
        check_guide(host, guide)
    descent = _checked_optimizer(host, optimizer, learning_rate)
    team, reader = Team.of(host.ops, distributed), data_reader(host, model, missing)
    key = team.shared_key(make_key(host, seed))
    folder = None if checkpoint is None else Checkpoints(host, checkpoint, team)
    keys = host.ops.split(key if folder is None else folder.first_key(key), 7)
    key, order_key, start_key, valid_key, history_key, guide_key, tracker_key = keys
    source = open_data(data, weights=weights)
    is_binarize = getattr(preprocess, "__wrapped__", None) is binarize
    each_batch = Binarizer(host, (x for _, x in source.blocks())) if is_binarize else preprocess
    source, columns = arranged(reader, source, each_batch)
    rng = host.ops.numpy_generator(order_key)
    batches = Batches(source, min(batch_size, len(source)), rng, team)
    valid = held_out(valid_key, reader, valid, valid_weights, source, preprocess)
    start = prepare(start_key, reader, source, each_batch, rng, valid, columns)
    guide = guide or default_guide(model, start, objective)
    if not center or (objective is not None and objective._centers_itself):
        start = replace(start, biases={})
    scored = {"": start.probe} | ({} if valid is None else {"valid_": valid})
    batch = start.declaration.batch
    loss = objective or Loss(default_objective(start, batches.size, guide is not None))
    rule, inference = loss._objective, loss._check(start.declaration, guide)
    if isinstance(inference, Mode | Predictor):
        warn_if_unbounded(start.declaration)
    encoder = {} if guide is None else guide._params(guide._first_weights(guide_key, batch))
    if not (start.learned or encoder):
        raise ValueError(
            "The model has no param statement that isn't frozen, so there is nothing to learn."
        )
    start = replace(start, params=team.agreed(host.ops.placed(start.params | encoder)))
    gains: dict[str, float] = {}
    num_steps = num_epochs * batches.per_epoch
    if descent is None:
        descent, gains = default_optimizer(rule, start, guide is not None, learning_rate, num_steps)
    own_rule, total = _with_own_chains(rule, team), source.total_weight
    training = Training(reader, guide, own_rule, descent, each_batch, total, start, gains, team)
    tracker = None
    if valid is not None and tracking and start.learned:
        tracker = Tracker(tracker_key, tracking * num_steps / _sweep_cost(rule, batch), num_epochs)
    watchers = _chain_watch(rule), tracker
    history = History(history_key, training.read, scored, batch, inference, len(source), *watchers)
    keeper = Keeper(num_snapshots, num_steps, patience)

    def result(params: Params, step: float = math.inf) -> FitResult:
        own = {name: x for name, x in params.items() if name not in encoder}
        bound = with_params(host, model, labelled(own, start.columns))
        trained = None if guide is None else guide._rebound(bound, guide._weights(params))
        params, *snapshots = (labelled(x, start.columns) for x in (params, *keeper.snapshots(step)))
        return FitResult(params, history.as_arrays(), bound, trained, tuple(snapshots))

    settings = {
        "params": {n: [tuple(x.shape) for x in tree_leaves(p)] for n, p in start.params.items()},
        "learned params": start.learned,
        "precision": 8 * batch.model.offset.dtype.itemsize,
        **described("objective", rule),
        **described("guide", inference),
        "optimizer": learning_rate if optimizer is None else _kind(optimizer),
        "centered biases": start.biases,
        "rows": [len(rows) for rows in (source, *scored.values())],
        "weights": checksum([source.weights, valid and valid.weights]),
        "batch size": batches.size,
        "patience, tracking and snapshots": (patience, tracking, num_snapshots),
    }
    if team.size > 1:
        rows = checksum(start.probe.arrays) if source.is_steady else None
        team.check_same(**settings, data=rows, num_epochs=num_epochs)
    run = Run(key, training, batches, history, keeper, num_epochs)
    if folder is not None:
        settings["seed"] = team.agreed(seed if isinstance(seed, int) else None)
        folder.resume(run, settings, start.columns, source.is_steady)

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
    if optimizer is None and step >= _STEPS_TO_MOVE:
        _warn_if_unmoved(host, start, params)
    return result(params, step)


def _warn_if_unmoved(host: Host, start: Start, params: Params) -> None:
    def is_unmoved(name: str) -> bool:
        """A lone number may be an energy's constant, which nothing could move."""
        old, new = (
            list(map(host.ops.to_numpy, tree_leaves(x[name]))) for x in (start.params, params)
        )
        return sum(x.size for x in old) > 1 and all(map(np.array_equal, old, new))

    if unmoved := list(filter(is_unmoved, start.learned)):
        warn(
            f"Training left the params {quoted(unmoved)} exactly as they were. Check that the "
            "model uses them, as in ebm.couple. Weights to hidden units must start at random."
        )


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


def _kind(optimizer: Any) -> str:
    """All of Pyro's are of one class, around one of torch's."""
    return getattr(optimizer, "pt_optim_constructor", type(optimizer)).__name__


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


def _with_own_chains(rule: Objective, team: Team) -> Objective:
    """Rounded up, since every worker's step must have the same shapes."""
    if not isinstance(rule, PersistentCD):
        return rule
    return replace(rule, num_chains=math.ceil(rule.num_chains / team.size))


def _check_callables(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function or None, but it is {value!r:.60}.")
