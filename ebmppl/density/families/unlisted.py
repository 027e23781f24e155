"""Visible units of a distribution that no other family covers, such as a LogNormal's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ebmppl.arrays import Array, backend
from ebmppl.density.families.base import Family
from ebmppl.density.families.finite import Linear


@dataclass(frozen=True)
class Unlisted(Family):
    """A stand-in for a family, which only holds data. The host's own `log_prob` scores them.

    That is enough for likelihoods, codes and training. Whatever would draw such units or sum over
    them is refused here.
    """

    site: str
    label: str

    support = "finite"
    has_bounded_field = False

    @property
    def name(self) -> str:
        return self.label

    def contains(self, x: Array) -> Array:
        return abs(x) < np.inf

    def blank(self, zeros: Array) -> Linear:
        return Linear(zeros)

    def tilt(self, natural: Linear, x: Array) -> Array:
        return natural.linear * x

    def as_input(self, x: Array) -> Array:
        return backend(x).xp.asinh(x)  # counts of any size; they often go on into an exponential

    def check_can_vary(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"Site {self.site!r} is {self.label}, so its data can be scored, but its values can't "
            "be drawn or summed over, as this call needs. With whole rows and no factor on the "
            "site, ebm.log_likelihood and ebm.encode work, and so does ebm.fit with its default "
            "objective. For an energy on a box, make the site a wide Normal, and give ebm.Langevin "
            "the box as its bounds."
        )

    natural = matching_bias = log_normalizer = proper = check_can_vary
    mean = variance = mode = sample = check_can_vary
