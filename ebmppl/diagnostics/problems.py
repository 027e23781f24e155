"""The record of one thing that is wrong with a run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One reason not to trust a run.

    Attributes:
        kind: a short, stable name, such as "frozen", "modes", "r_hat" or "bottleneck".
        finding: what was seen.
        advice: the next thing to try.
    """

    kind: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"
