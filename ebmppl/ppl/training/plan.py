"""What a training run is to do: the caller's choices, completed by the defaults."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ebmppl.arrays import Key, tree_leaves
from ebmppl.objectives.base import Objective
from ebmppl.objectives.code_penalties import CodePenalties
from ebmppl.objectives.penalties import Penalties, on_codes, on_params
from ebmppl.posteriors.base import Inference
from ebmppl.posteriors.free_bits import FreeBits
from ebmppl.ppl.data.streams import checksum
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.protocol import Model, Optimizer
from ebmppl.ppl.host.settings import settings_of
from ebmppl.ppl.training.atoms import warn_if_unbounded
from ebmppl.ppl.training.batches import TrainingData
from ebmppl.ppl.training.defaults import (
    default_free_bits,
    default_guide,
    default_objective,
    default_optimizer,
)
from ebmppl.ppl.training.first_values import with_first_values
from ebmppl.ppl.training.objectives import BoundObjective, check_penalized
from ebmppl.ppl.training.options import FitOptions
from ebmppl.ppl.training.preparation import Start
from ebmppl.ppl.training.shrinkage import can_reach_zero
from ebmppl.ppl.training.units.change import Units
from ebmppl.ppl.training.units.guide import in_data_units, in_declared_units
from ebmppl.ppl.training.units.mismatch import warn_of_own_steps, warn_of_uneven_loss
from ebmppl.ppl.training.units.model import is_far_off


@dataclass(frozen=True)
class TrainingPlan:
    """The guide, the objective and the optimizer of a run, with its start and its length."""

    start: Start
    """Where training starts, with the guide's weights among its params."""
    guide: BoundGuide | None
    inference: Inference
    objective: Objective
    optimizer: Optimizer
    gains: dict[str, float]
    """For some params, the share of the optimizer's steps that they take."""
    num_steps: int
    units: Units
    """The change of variables in which the optimizer works."""
    follows_units: bool
    penalty: Penalties
    code_penalty: CodePenalties
    free_bits: FreeBits | None
    """If set, the steps run this in place of the guide's core."""


def make_plan(
    key: Key, model: Model, start: Start, data: TrainingData, options: FitOptions, jumps: bool
) -> TrainingPlan:
    """Choose the guide, the objective and the optimizer, and refuse any that don't go together.

    `jumps` is False for a run that began under 0.1.0's defaults. Its default objective's chains
    don't jump between modes, and its start and steps don't follow the data's units, and mean
    field has no free bits.
    """
    host, batches, chosen = start.traced.trace.host, data.batches, options.objective
    is_smooth = bool(on_codes(options.any_penalty))
    guide = options.guide or default_guide(model, start, chosen.core if chosen else None, is_smooth)
    bound = chosen or BoundObjective(
        default_objective(start, batches.size, guide is not None, jumps)
    )
    objective, inference = bound.core, bound.check_applies(start.traced, guide)
    check_penalized(options.any_penalty, objective, start.traced, inference)
    penalty = on_params(options.any_penalty)
    if inference.finds_modes:
        warn_if_unbounded(start.traced)
    free_bits = default_free_bits(inference, start) if jumps and options.guide is None else None

    # A caller's optimizer was tuned from the declared start, so that stays if it can serve.
    follows = jumps and (options.optimizer is None or is_far_off(start))
    begin = in_data_units if follows else in_declared_units
    start, guide, encoder, units = begin(key, start, guide)
    if follows:
        warn_of_uneven_loss(objective, start)
    if follows and guide is None and options.optimizer is None:
        start = with_first_values(model, start)
    start = start.checked()
    if not (start.learned or encoder):
        raise ValueError(
            "The model has no param statement that isn't frozen, so there is nothing to learn."
        )
    params = batches.processes.agreed(host.ops.placed(start.params | encoder))
    is_centered = options.center and not objective.centers_itself
    sparse = can_reach_zero(penalty, start.traced.trace)  # centering would move a bias off 0
    biases = {k: name for k, name in start.biases.items() if is_centered and name not in sparse}
    start = replace(start, params=params, biases=biases)

    num_steps = options.num_epochs * batches.per_epoch
    if options.optimizer is None:
        rate, has_guide = options.learning_rate, guide is not None
        optimizer, gains = default_optimizer(objective, start, has_guide, rate, num_steps, jumps)
        bounded = {} if guide is None else guide.constraints  # a gain would move them out of range
        gains = {name: gain for name, gain in gains.items() if bounded.get(name) is None}
    else:
        warn_of_own_steps(units)
        optimizer, gains, units = (
            host.optimizer(options.optimizer),
            {},
            Units(variances=units.variances),
        )
    means = tuple(x for x in units.means if options.center and x.bias[0] not in sparse)
    units = replace(units, means=means)
    return TrainingPlan(
        start,
        guide,
        inference,
        objective,
        optimizer,
        gains,
        num_steps,
        units,
        jumps,
        penalty,
        on_codes(options.any_penalty),
        free_bits,
    )


def run_settings(plan: TrainingPlan, data: TrainingData, options: FitOptions) -> dict[str, Any]:
    """The settings that identify a run, and so can't change midway.

    Checkpoints hold these by their names.
    """
    start, valid = plan.start, data.valid
    # All of Pyro's optimizers are of one class, around one of torch's.
    kind = getattr(options.optimizer, "pt_optim_constructor", type(options.optimizer)).__name__
    return {
        "params": {n: [tuple(x.shape) for x in tree_leaves(p)] for n, p in start.params.items()},
        "learned params": start.learned,
        "precision": 8 * start.traced.target.offset.dtype.itemsize,
        **settings_of("objective", plan.objective),
        **settings_of("guide", plan.free_bits or plan.inference),
        "penalty": repr(dict(sorted(plan.penalty.items()))) if plan.penalty else None,
        "penalty on codes": sorted(plan.code_penalty) or None,
        "order of rows": data.batches.order_setting,
        "missing units": "omitted" if start.reader.omits_missing else None,
        "optimizer": options.learning_rate if options.optimizer is None else kind,
        "follows units": plan.follows_units,
        "centered biases": start.biases,
        "rows": [len(x) for x in (data.source, start.probe, valid) if x is not None],
        "weights": checksum([data.source.weights, valid and valid.weights]),
        "batch size": data.batches.size,
        "patience, tracking and snapshots": (
            options.patience,
            options.tracking,
            options.num_snapshots,
        ),
    }
