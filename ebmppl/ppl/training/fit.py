"""Train a model, with defaults that need no tuning."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ebmppl.arrays import Key, ProcessGroup
from ebmppl.errors import check_choice
from ebmppl.objectives.penalties import AnyPenalties
from ebmppl.ppl.data.streams import checksum
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model, Preprocess, make_key
from ebmppl.ppl.language.checkpoint_folder import locked_folder
from ebmppl.ppl.language.saving import bound_params
from ebmppl.ppl.tracing.dataset_reader import data_reader
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.batches import open_training_data
from ebmppl.ppl.training.checkpoints import Checkpoints
from ebmppl.ppl.training.loop import run_to_end
from ebmppl.ppl.training.objectives import BoundObjective, needs_inputs
from ebmppl.ppl.training.options import FitOptions
from ebmppl.ppl.training.plan import make_plan, run_settings
from ebmppl.ppl.training.preparation import prepare
from ebmppl.ppl.training.result import FitResult
from ebmppl.ppl.training.run import Keys, Run
from ebmppl.storage import digest


@on_its_device
def fit(
    host: Host,
    model: Model,
    data: Any,
    guide: BoundGuide | Model | None = None,
    objective: BoundObjective | None = None,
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
    penalty: AnyPenalties | None = None,
    order: Any = None,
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
    param store, or left there, and a network gets its trained weights only from `update_module`. It
    warns if an undirected model ends up collapsed, or worse than independent units.

    Args:
        model: a model function.
        data: an array, or a tuple or dict of arrays, for the model's arguments. A memory map, a
            sparse matrix and an iterable of such batches are read a part at a time.
        guide: how to find the hidden sites. By default they are summed out where that is cheap.
            Otherwise it is `MAPGuide` for a dictionary under a fixed sparse prior, and else
            `MeanFieldGuide` or, for belief nets and neural decoders, `AmortizedGuide`. It may be a
            guide function of the host's, which takes the model's arguments.
        objective: by default `ExactLikelihood` where that is cheap, and otherwise
            `PersistentCD(ModeJumps(model))`, or `ContrastiveDivergence` given covariates.
        penalty: a dict by name. For a param, a `Penalty` counts once against the sum of the rows'
            losses, each times its weight. For a hidden site, `function(codes, *args)` gets a
            batch's codes and the model's arguments, and gives what to add to each row's loss.
        optimizer: anything the host's `SVI` takes; the loss is a mean over rows. By default, Adam
            with a step size that falls to 0 along a cosine.
        learning_rate: the default optimizer's first step size. By default it is chosen from the
            numbers of units and steps, and scaled to what the chains can follow.
        num_epochs: passes over the data.
        batch_size: rows in each step.
        order: the numbers of the rows in the order in which to use them, or `order(epoch)`, which
            gives those for each epoch, counting from 1. If they are fewer than the rows, they are
            repeated to fill the epoch.
        preprocess: `preprocess(key, batch)` runs on every batch, and once on `valid`; `binarize`
            is one. On NumPyro it is compiled with the step, so it must be written in JAX.
        valid: held-out data, scored after each epoch. It is held in memory.
        missing: "marginalize" treats NaN entries of visible sites as unobserved. "omit", with
            `PseudoLikelihood` or `RatioMatching`, treats those units as absent from their rows.
        weights, valid_weights: how many rows each one stands for. An epoch then draws as many rows
            as there are, in those proportions.
        checkpoint: a folder in which to keep the run's progress. If it holds some, the run goes on
            from there, exactly as if it had never stopped. Another run's is refused.
        center: whether to center the updates of layers whose bias is itself a param.
        patience: stop once the most telling metric on `valid` has not risen for this many epochs,
            and return the params of the best epoch.
        tracking: with `valid`, the most steps to spend on log Z after an epoch, for each
            of its updates. An epoch counts as at least 2,000. At 0, log Z is not tracked.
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
    options = FitOptions(
        guide=guide,
        objective=objective,
        penalty=penalty,
        optimizer=optimizer,
        learning_rate=learning_rate,
        num_epochs=num_epochs,
        batch_size=batch_size,
        order=order,
        preprocess=preprocess,
        weights=weights,
        valid=valid,
        valid_weights=valid_weights,
        center=center,
        patience=patience,
        tracking=tracking,
        num_snapshots=num_snapshots,
        callback=callback,
    ).checked(host)
    processes, reader = (
        ProcessGroup.of(host.ops, distributed),
        _reader(host, model, missing, options),
    )
    reader.keeps_inputs = needs_inputs(options.any_penalty, options.guide)
    key = processes.shared_key(make_key(host, seed))
    with locked_folder(checkpoint, processes) as folder:
        kept = None if folder is None else Checkpoints(host, folder, processes, seed)
        run = _ready(key, reader, data, options, processes, kept)
        return run_to_end(run, kept, callback, progress_bar)


def _reader(host: Host, model: Model, missing: str, options: FitOptions) -> ModelReader:
    """A reader for the option `missing`, of which training has one more choice than scoring."""
    check_choice("missing", missing, ["raise", "marginalize", "omit"])
    if missing != "omit":
        return data_reader(host, model, missing)
    if options.objective is None or not options.objective.core.can_omit_missing:
        raise ValueError(
            'missing="omit" gives each row a log Z of its own, so it needs '
            'objective=ebm.PseudoLikelihood(). For other objectives, use missing="marginalize".'
        )
    reader = data_reader(host, model, "marginalize")
    reader.omits_missing = True
    return reader


def _ready(
    key: Key,
    reader: ModelReader,
    rows: Any,
    options: FitOptions,
    processes: ProcessGroup,
    kept: Checkpoints | None,
) -> Run:
    """A run that has been checked and planned, at its start or where its checkpoint left off."""
    keys = Keys.of(key if kept is None else kept.first_key(key))
    jumps = reader.reads_plain_code = kept is None or not kept.predates_jumps
    data = open_training_data(keys.order, keys.valid, reader, rows, options, processes)
    start = prepare(keys.start, reader, data)
    plan = make_plan(keys.guide, reader.model, start, data, options, jumps)
    settings = run_settings(plan, data, options)
    if processes.size > 1:
        probe = checksum(start.probe.arrays) if data.source.is_steady else None
        given = digest(bound_params(reader.model))
        processes.check_same(**settings, data=probe, num_epochs=options.num_epochs)
        processes.check_same(**{"bound params": given})

    reader.host.note_copied(start.declared.messages[name] for name in start.learned)
    run = Run(keys, reader, plan, data, options)
    if kept is not None:
        kept.resume(run, reader, start, data, settings, plan.guide)
    return run
