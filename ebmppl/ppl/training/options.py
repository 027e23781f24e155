"""The options of `fit`, checked before any work is done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ebmppl.errors import check_count, check_positive
from ebmppl.objectives.penalties import AnyPenalties, checked_penalties
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.host.protocol import Host, Preprocess
from ebmppl.ppl.training.objectives import BoundObjective, check_objective
from ebmppl.ppl.training.result import FitResult


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `fit`. Each field is the argument with that name."""

    guide: Any
    objective: BoundObjective | None
    penalty: AnyPenalties | None
    optimizer: Any
    learning_rate: float | None
    num_epochs: int
    batch_size: int
    order: Any
    preprocess: Preprocess | None
    weights: Any
    valid: Any
    valid_weights: Any
    center: bool
    patience: int | None
    tracking: float
    num_snapshots: int
    callback: Callable[[int, FitResult], object] | None

    def checked(self, host: Host) -> FitOptions:
        """Check the options, and return them with plain integers for the counts."""
        options = replace(
            self,
            penalty=checked_penalties(self.penalty),
            num_epochs=check_count("num_epochs", self.num_epochs),
            batch_size=check_count("batch_size", self.batch_size),
            num_snapshots=check_count("num_snapshots", self.num_snapshots, minimum=0),
            tracking=self.tracking
            if self.tracking == 0
            else check_positive("tracking", self.tracking),
        )
        self._check_held_out()
        for name in ("preprocess", "callback"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function or None, but it is {value!r:.60}.")
        self._check_method(host)
        return replace(options, guide=as_guide(host, self.guide))

    @property
    def any_penalty(self) -> AnyPenalties:
        """The penalty, whether `fit` or the objective was given it."""
        return self.penalty or (self.objective.penalty if self.objective else {})

    def _check_held_out(self) -> None:
        if self.patience is not None:
            check_count("patience", self.patience)
        if self.valid is not None:
            return
        if self.patience is not None:
            raise ValueError("patience watches held-out rows, but there are none. Pass valid too.")
        if self.valid_weights is not None:
            raise ValueError(
                "valid_weights are for held-out rows, but there are none. Pass valid too."
            )

    def _check_method(self, host: Host) -> None:
        if self.objective is not None:
            check_objective(host, self.objective)
            if self.penalty and self.objective.penalty:
                raise ValueError(
                    f"fit was given a penalty, but {self.objective} has one too. Give only one."
                )
        if isinstance(self.guide, BoundObjective):
            raise TypeError(f"fit's third argument is the guide. Pass objective={self.guide}.")
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.optimizer is not None:
                raise ValueError(
                    "learning_rate sets the default optimizer's step size, but an optimizer was "
                    "given too. Set the step size in that optimizer."
                )
        if self.optimizer is not None:
            host.optimizer(self.optimizer)
