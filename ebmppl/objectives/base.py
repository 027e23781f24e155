"""What every objective is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ebmppl.arrays import Array, Key, detached
from ebmppl.density import exact
from ebmppl.density.target import Batch, Values

_MAX_HIDDEN_BITS = 14
"""Coupled hidden layers are summed for every row at every step, so their limit is tighter."""


class Objective(ABC):
    """A rule that estimates the gradient of the negative log-likelihood."""

    def check(self, batch: Batch) -> None:
        """Raise, with the reason and an alternative, if the rule doesn't apply to this model."""
        plan = exact.plan(batch.posterior)
        if plan.num_states > 2**_MAX_HIDDEN_BITS:
            raise ValueError(
                "The hidden units are coupled to each other, so each row of each step would sum "
                f"over {plan}; the limit in training is 2^{_MAX_HIDDEN_BITS} states. Make these "
                "layers smaller, or couple hidden layers to visible ones only."
            )

    def init(self, key: Key, batch: Batch) -> Any:
        """The state to carry from step to step, or None."""
        return None

    def loss(self, key: Key, batch: Batch, state: Any) -> tuple[Array, Any]:
        """For each row, a figure with its negative log-likelihood's gradient; the new state."""
        negative, state = self.negative_phase(key, batch, state)
        return negative - exact.log_mass(batch.posterior), state

    @abstractmethod
    def negative_phase(self, key: Key, batch: Batch, state: Any) -> tuple[Array, Any]:
        """A figure whose gradient estimates that of log Z; the new state."""


def fantasy_log_mass(batch: Batch, values: Values) -> Array:
    """The negative free energy of chains' visible layers.

    The hidden layers are summed out afresh, so no statistic pairs a new v with a stale h.
    """
    visible = detached({name: values[name] for name in batch.visible})
    return exact.log_mass(batch.model.given(visible))
