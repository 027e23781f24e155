"""Objectives as a caller meets them. Each host adds the interface of its `SVI`'s loss."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from ebmppl.arrays import Array, Key, detached, tree_leaves
from ebmppl.errors import check_count, quoted
from ebmppl.objectives import exact_likelihood, missing_values, wake_sleep
from ebmppl.objectives.base import Objective
from ebmppl.objectives.code_penalties import check_code_penalties, code_penalty
from ebmppl.objectives.metrics import metric, metric_names
from ebmppl.objectives.penalties import (
    AnyPenalties,
    checked_penalties,
    group_sides,
    on_codes,
    on_params,
    total_penalty,
)
from ebmppl.posteriors.base import Inference, WeightedInference
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.guides import advice
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import Host, Message, Model
from ebmppl.ppl.host.reprs import ShownAsCalled
from ebmppl.ppl.sampling.base import BoundKernel
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_target, check_whole_data
from ebmppl.ppl.tracing.dataset_reader import check_has_visible
from ebmppl.ppl.tracing.model_reader import ModelReader

_USAGE = "Write SVI(model, objective.guide(), optimizer, objective)."
_MONITOR_BUDGET = 2**16
"""The unit evaluations spent on the metric that each step of the stock `SVI` reports."""


class BoundObjective(ShownAsCalled, Hosted):
    """An objective as a caller meets it, for `fit` and for the host's `SVI`.

    A subclass checks its arguments and builds its core. `fit` and each host's adapter use only the
    names here that have no underscore.

    Attributes:
        core: the pure `Objective`, which also carries the defaults that suit it.
        bound_kernel: the kernel that it was given, if any.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    penalty: AnyPenalties = MappingProxyType({})

    def __init__(
        self,
        core: Objective,
        kernel: BoundKernel | None = None,
        penalty: AnyPenalties | None = None,
    ) -> None:
        self.core, self.bound_kernel, self.penalty = core, kernel, checked_penalties(penalty)

    def check_applies(self, traced: TracedModel, guide: BoundGuide | None) -> Inference:
        """Refuse a model or guide that this objective can't train.

        Returns the inference for the positive phase.
        """
        check_has_visible(traced)
        inference = self.core.unguided if guide is None else guide.core
        batch = traced.batch
        batch = batch.whole if missing_values.are_drawn(batch, self.core, inference) else batch
        reason = None if guide else inference.why_unsupported(batch.posterior)
        if reason and not advice.guides_that_apply(traced):  # nor would another objective help
            raise ValueError(f"{reason} {advice.what_to_use(traced)}")
        if guide is not None and guide.takes_inputs:  # only this shows what kind of guide it is
            guide.check_applies(traced)
            inference = guide.core
        self.core.check(batch, inference)
        if guide is not None:
            guide.check_applies(traced)
        elif reason:
            raise ValueError(
                f"{reason} Give a guide, {' or '.join(advice.guides_that_apply(traced))}: under "
                "SVI, as objective.guide(guide)."
            )
        return inference

    def reader_for(self, model: Model, guide: BoundGuide | None) -> ModelReader:
        """A reader whose batches hold all that this objective and the guide need."""
        reader = ModelReader(self.host, model, has_data=True)
        reader.keeps_inputs = needs_inputs(self.penalty, guide)
        return reader

    def check_for_svi(self, traced: TracedModel, guide: BoundGuide | None) -> Inference:
        """Run `check_applies`, and the checks on the data and the target that `fit` makes."""
        check_whole_data(traced.trace, "SVI")
        inference = self.check_applies(traced, guide)
        check_penalized(self.penalty, self.core, traced, inference)
        check_target(traced.target)
        return inference

    def svi_loss(
        self, key: Key, traced: TracedModel, guide: WeightedInference, state: Any, reports: bool
    ) -> tuple[Array, Any]:
        """The loss for one step of `SVI`, summed over rows as an ELBO is, and the new state.

        Its gradient is the objective's, and if it `reports`, its value is that of `svi_report`.
        """
        key, metric_key = self.host.ops.split(key)
        with self.host.ops.precisely():
            per_row, state, _ = self.core.step(key, traced.batch, guide, state)
            per_row = per_row + code_penalty(on_codes(self.penalty), traced.batch, guide)
        loss = traced.row_weight * per_row.sum() + self._shared_loss(traced)
        if self.core.has_meaningful_loss or not reports:
            return loss, state
        return loss - detached(loss) + self.svi_report(metric_key, traced, guide), state

    def svi_report(self, key: Key, traced: TracedModel, guide: WeightedInference) -> Array:
        """The value that `SVI` reports as its loss. It needs no chains, and moves none."""
        batch, guide = detached((traced.batch, guide))
        if self.core.has_meaningful_loss:
            per_row = self.core.step(key, batch, guide, None).loss
            per_row = per_row + code_penalty(on_codes(self.penalty), batch, guide)
        else:
            (name,) = metric_names(batch, guide.inference, has_log_z=False)
            per_row = -metric(name, key, batch, guide, _MONITOR_BUDGET)
        return traced.row_weight * per_row.sum() + detached(self._shared_loss(traced))

    def _shared_loss(self, traced: TracedModel) -> Array:
        """The part of the loss that belongs to no row."""
        return total_penalty(on_params(self.penalty), traced.trace.values_of_params) - traced.prior

    def _inside_foreign_guide(self, guide: Model, call: Call) -> BoundGuide | None:
        """The ebmppl guide, if any, to use for one that didn't come from `self.guide()`.

        Such a guide is refused if chains would be lost. A function that draws nothing is none.
        """
        if self.core.is_persistent:
            self._refuse_lost_chains()
        if isinstance(guide, BoundGuide):
            return as_guide(self.host, guide)
        drawn = []

        def note(message: Message) -> None:
            if message["type"] == "sample" and self.host.is_site(message):
                drawn.append(message["name"])

        with (
            self.host.hidden(),
            self.host.isolated(0),
            self.host.intercept(note, lambda message: None),
        ):
            guide(*call[0], **call[1])
        return as_guide(self.host, guide) if drawn else None

    def _refuse_lost_chains(self) -> None:
        raise ValueError(
            f"{type(self).__name__} found no state for its chains, which live in its guide. "
            + _USAGE
        )


class ExactLikelihood(BoundObjective):
    """The negative log-likelihood F(v) + log Z, with log Z summed exactly at every step.

    It applies to any directed model, whose log Z is constant, and where one side of an undirected
    one has up to 25 binary units; each further unit doubles the cost. With a guide, that guide's
    own loss stands for F(v): the negative ELBO, or −log p(x, h) at its codes.

    Args:
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(self, *, penalty: AnyPenalties | None = None) -> None:
        super().__init__(exact_likelihood.ExactLikelihood(), penalty=penalty)


class WakeSleep(BoundObjective):
    """Wake-sleep for belief nets (Hinton, Dayan, Frey and Neal 1995), with an `AmortizedGuide`.

    Awake, the model raises log p(x, h) at the guide's draws for the data. Asleep, the guide raises
    log q(h | x) at the model's own draws. Under `SVI`, a directed model's loss is its negative
    ELBO.

    With an undirected top, as in a `DBN`, this is the up-down algorithm (Hinton, Osindero and Teh
    2006): the top learns by contrastive divergence from the waking draw, and dreams from there.

    Args:
        num_samples: waking draws for each row. More than one are weighted by importance, which
            lessens the bias of an imperfect guide (Bornschein and Bengio 2015).
        num_steps: the Gibbs sweeps of an undirected top.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self, num_samples: int = 1, num_steps: int = 10, *, penalty: AnyPenalties | None = None
    ) -> None:
        counts = check_count("num_samples", num_samples), check_count("num_steps", num_steps)
        super().__init__(wake_sleep.WakeSleep(*counts), penalty=penalty)


def needs_inputs(penalty: AnyPenalties, guide: BoundGuide | None) -> bool:
    """Whether a function of the caller's is to see the model's arguments."""
    return bool(on_codes(penalty)) or (guide is not None and guide.takes_inputs)


def check_penalized(
    given: AnyPenalties, objective: Objective, traced: TracedModel, inference: Inference
) -> None:
    """Refuse a penalty that doesn't fit the model's params and sites, or the method."""
    penalty, trace = on_params(given), traced.trace
    if codes := on_codes(given):
        check_code_penalties(codes, traced.batch, inference)
    learned = [name for name, x in trace.params.items() if not x.is_frozen]
    if unknown := [name for name in penalty if name not in learned]:
        raise ValueError(
            f"penalty names {quoted(unknown)}, but the params that the model learns are "
            f"{quoted(learned)}. For the codes of a hidden site, give a function."
        )
    for name, own in penalty.items():
        for x in tree_leaves(trace.params[name].value) if own.group else ():
            if group_sides(own, shape := tuple(x.shape)) is None:
                raise ValueError(
                    f"Groups of shape {own.group_shape} don't tile the param {name!r}, of shape "
                    f"{shape}. For each axis, give a length that divides it, or -1 for all of it."
                )
    if given and objective.centers_itself:
        raise ValueError(
            "enhanced_gradient mixes the gradients of weights and biases, so with a penalty it "
            "would settle in the wrong place. Leave it out: ebm.fit centers what it can."
        )


def check_objective(host: Host, objective: Any) -> None:
    """Refuse anything but one of this host's objectives."""
    if isinstance(objective, type) and issubclass(objective, BoundObjective):
        raise TypeError(f"objective is a class. Build one: ebm.{objective.__name__}(...).")
    if not isinstance(objective, BoundObjective) or objective.host.name != host.name:
        raise TypeError(
            f"objective must be one of ebmppl.{host.name}'s, such as ebm.PersistentCD(kernel), but "
            f"it is {objective!r:.80} from {type(objective).__module__}. The host's own ELBOs "
            "leave out log Z."
        )
