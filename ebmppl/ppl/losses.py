"""Objectives as a caller meets them. Each host adds the interface of its `SVI`'s loss."""

from __future__ import annotations

from typing import Any, ClassVar

from ebmppl.arrays import Array, Key, detached
from ebmppl.errors import check_count, quoted
from ebmppl.objectives import exact_likelihood, gaps, wake_sleep
from ebmppl.objectives.base import Objective
from ebmppl.objectives.figures import figure, figure_names
from ebmppl.posteriors.base import Guided, Inference
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data, check_target
from ebmppl.ppl.data import Call
from ebmppl.ppl.evidence import check_has_visible
from ebmppl.ppl.guide import Guide, check_guide
from ebmppl.ppl.host import Host, Hosted, Message, Model
from ebmppl.ppl.reprs import ShownAsCalled
from ebmppl.ppl.samplers import Sampler

_USAGE = "Write SVI(model, objective.guide(), optimizer, objective)."
_MONITOR_BUDGET = 2**16
"""Unit evaluations spent on the figure that each step of the stock `SVI` reports."""


class Loss(ShownAsCalled, Hosted):
    """A learning rule for `fit` and for the host's `SVI`."""

    _is_persistent: ClassVar[bool] = False
    _reports_itself: ClassVar[bool] = False
    """Whether the value of its loss means something, as a contrastive one's doesn't."""

    def __init__(self, objective: Objective, sampler: Sampler | None = None) -> None:
        self._objective, self._sampler = objective, sampler

    @property
    def _centers_itself(self) -> bool:
        return False

    def _check(self, declaration: Declaration, guide: Guide | None) -> Inference:
        """Refuse what can't be trained so. Returns the positive phase."""
        check_has_visible(declaration)
        inference = self._objective.unguided if guide is None else guide._inference
        batch = declaration.batch
        batch = batch.whole if gaps.are_drawn(batch, self._objective, inference) else batch
        self._objective.check(batch, inference)
        if guide is not None:
            guide._check(declaration)
        elif (reason := inference.obstacle(batch.posterior)) is not None:
            raise ValueError(reason)
        return inference

    def _check_for_svi(self, declaration: Declaration, guide: Guide | None) -> Inference:
        check_data(declaration.recording)
        inference = self._check(declaration, guide)
        check_target(declaration.target)
        return inference

    def _svi_loss(
        self, key: Key, declaration: Declaration, guide: Guided, state: Any
    ) -> tuple[Array, Any]:
        """A loss summed over rows as an ELBO is, with the value of `_svi_figure`; the new state."""
        key, figure_key = self._host.ops.split(key)
        with self._host.ops.precisely():
            per_row, state, _ = self._objective.step(key, declaration.batch, guide, state)
        loss = declaration.row_weight * per_row.sum() - declaration.prior
        if self._reports_itself:
            return loss, state
        return loss - detached(loss) + self._svi_figure(figure_key, declaration, guide), state

    def _svi_figure(self, key: Key, declaration: Declaration, guide: Guided) -> Array:
        """What `SVI` reports. It needs no chains, and moves none."""
        batch, guide = detached((declaration.batch, guide))
        if self._reports_itself:
            per_row = self._objective.step(key, batch, guide, None).loss
        else:
            (name,) = figure_names(batch, guide.inference, has_log_z=False)
            per_row = -figure(name, key, batch, guide, _MONITOR_BUDGET)
        return declaration.row_weight * per_row.sum() - detached(declaration.prior)

    def _checked_guide(self, guide: Any) -> Guide | None:
        if guide is not None:
            check_guide(self._host, guide)
        return guide

    def _inside_foreign_guide(self, guide: Model, call: Call) -> Guide | None:
        """For a guide that didn't come from `self.guide()`. It is refused if that would matter."""
        if self._is_persistent:
            self._refuse_lost_chains()
        if isinstance(guide, Guide):
            return self._checked_guide(guide)
        drawn = []

        def note(message: Message) -> None:
            if message["type"] == "sample" and self._host.is_site(message):
                drawn.append(message["name"])

        with (
            self._host.hidden(),
            self._host.isolated(0),
            self._host.intercept(note, lambda message: None),
        ):
            guide(*call[0], **call[1])
        if drawn:
            raise ValueError(
                f"{type(self).__name__} sums the hidden layers out, so it would ignore this "
                f"guide's draws of {quoted(drawn)}. {_USAGE}"
            )
        return None

    def _refuse_lost_chains(self) -> None:
        raise ValueError(
            f"{type(self).__name__} found no state for its chains, which live in its guide. "
            + _USAGE
        )


class ExactLikelihood(Loss):
    """The negative log-likelihood F(v) + log Z, with log Z summed exactly at every step.

    It applies to any directed model, whose log Z is constant, and where one side of an undirected
    one has up to 25 binary units; each further unit doubles the cost. With a guide, that guide's
    own loss stands for F(v): the negative ELBO, or −log p(x, h) at its codes.
    """

    _reports_itself = True

    def __init__(self) -> None:
        super().__init__(exact_likelihood.ExactLikelihood())


class WakeSleep(Loss):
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
    """

    def __init__(self, num_samples: int = 1, num_steps: int = 10) -> None:
        counts = check_count("num_samples", num_samples), check_count("num_steps", num_steps)
        super().__init__(wake_sleep.WakeSleep(*counts))


def check_loss(host: Host, objective: Any) -> None:
    if isinstance(objective, type) and issubclass(objective, Loss):
        raise TypeError(f"objective is a class. Build one: ebm.{objective.__name__}(...).")
    if not isinstance(objective, Loss) or objective._host.name != host.name:
        raise TypeError(
            f"objective must be one of ebmppl.{host.name}'s, such as ebm.PersistentCD(kernel), but "
            f"it is {objective!r:.80} from {type(objective).__module__}. The host's own ELBOs "
            "leave out log Z."
        )
