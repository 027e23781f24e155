"""Sparse coding, with continuous codes or with spikes and slabs."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ebmppl.arrays import Array
from ebmppl.errors import check_choice, check_count, check_fraction, check_positive
from ebmppl.models.parts import ONE, by_column, dictionary, measured_site, topography
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.language.data_scale import column_mean, column_scale, data_scale
from ebmppl.ppl.language.primitives import data_plate

_PRIORS = "laplace", "student_t", "nonnegative", "group", "topographic"


@dataclass(frozen=True)
class SparseCoding(Hosted):
    """Sparse coding (Olshausen and Field 1996): h ~ prior, and v ~ Normal(h @ D, noise_scale).

    Under the Laplace prior, the mode of h minimizes ½|v − h @ D|² + λ|h|₁, with
    λ = noise_scale² / prior_scale. No bias is learned, so center the data.

    Sites: "h" (num_atoms,) and "v" (num_visible,).
    Params: "D" (num_atoms, num_visible), whose rows have length 1 and start at random.

    Args:
        prior: "laplace"; "student_t", with `df` degrees of freedom; "nonnegative", which is
            Exponential; "group", in which `group_size` consecutive codes vanish together; or
            "topographic", in which the atoms lie on a square map that wraps round, and every square
            of `group_size` of them is a group. Under `PSDGuide` that is invariant PSD (Kavukcuoglu,
            Ranzato, Fergus and LeCun 2009).
        prior_scale, noise_scale: if you give neither, `fit` measures the units of data that are far
            from standardized, and returns them among the params. "data_scale" multiplies both of
            these; "column_scale" multiplies each column of v, and "column_mean" is added to it.
    """

    num_visible: int
    num_atoms: int
    prior: str = "laplace"
    _: KW_ONLY
    prior_scale: float = ONE
    noise_scale: float = ONE
    df: float = 2.0
    group_size: int = 4

    def __post_init__(self) -> None:
        check_count("num_visible", self.num_visible)
        check_count("num_atoms", self.num_atoms)
        check_choice("prior", self.prior, _PRIORS)
        if self.prior == "topographic":
            topography("num_atoms", self.num_atoms, self.group_size)
        for name in ("prior_scale", "noise_scale", "df"):
            check_positive(name, getattr(self, name))
        if self.prior == "group" and self.num_atoms % check_count("group_size", self.group_size):
            raise ValueError(
                f"num_atoms, {self.num_atoms}, is no multiple of group_size, {self.group_size}."
            )

    def __call__(self, v: Array | None = None) -> None:
        host, size = self.host, self.num_visible
        D, site = (
            dictionary(host, self.num_atoms, size),
            measured_site(self.prior_scale, self.noise_scale),
        )
        unit, columns = data_scale(host, site), column_scale(host, site, size)
        mean = column_mean(host, None if self.prior == "nonnegative" else site, size)
        D, noise = by_column(D, columns), by_column(unit * self.noise_scale, columns)
        prior = self._prior(unit * self.prior_scale * host.ops.xp.ones(self.num_atoms))
        with data_plate(host, v):
            h = host.sample("h", prior)
            host.sample(
                "v", host.our_dist.LinearNormal(h, D, noise, 0.0 if mean is None else mean), obs=v
            )

    def _prior(self, scale: Array) -> Any:
        dist = self.host.dist
        if self.prior == "group":
            return self.host.our_dist.GroupLaplace(scale, self.group_size)
        if self.prior == "topographic":
            groups = topography("num_atoms", self.num_atoms, self.group_size)
            return self.host.our_dist.GroupLaplace(scale, groups=groups)
        if self.prior == "student_t":
            return dist.StudentT(float(self.df), 0.0, scale).to_event(1)
        if self.prior == "nonnegative":
            return dist.Exponential(1 / scale).to_event(1)
        return dist.Laplace(0.0, scale).to_event(1)


@dataclass(frozen=True)
class SpikeSlabSparseCoding(Hosted):
    """S3C (Goodfellow, Courville and Bengio 2012): each code is 0, or drawn from a Normal slab.

    h ~ SpikeAndSlab(spike_logits, slab_loc, slab_scale), and v ~ Normal(h @ D + b, noise_scale).

    Sites: "h" (num_atoms,) and "v" (num_visible,).
    Params: "D" (num_atoms, num_visible), whose rows have length 1 and start at random; the bias "b"
    (num_visible,); "spike_logits", "slab_loc" and "slab_scale" (num_atoms,); and "noise_scale" ().
    If the columns' deviations differ widely, `fit` adds them as "column_scale", which multiplies
    each column of D and of the noise.

    Args:
        spike_rate, slab_scale, noise_scale: the starting values of those params. The defaults are
            for standardized data, and `fit` converts them to the units of any other.
    """

    num_visible: int
    num_atoms: int
    _: KW_ONLY
    spike_rate: float = 0.05
    slab_scale: float = 2.0
    noise_scale: float = 1.0

    def __post_init__(self) -> None:
        check_count("num_visible", self.num_visible)
        check_count("num_atoms", self.num_atoms)
        check_positive("slab_scale", self.slab_scale)
        check_positive("noise_scale", self.noise_scale)
        if check_fraction("spike_rate", self.spike_rate) == 1:
            raise ValueError("spike_rate must be below 1. For Normal codes, use ProbabilisticPCA.")

    def __call__(self, v: Array | None = None) -> None:
        host, xp, positive = self.host, self.host.ops.xp, self.host.dist.constraints.positive
        ones, logit = xp.ones(self.num_atoms), math.log(self.spike_rate / (1 - self.spike_rate))
        D = dictionary(host, self.num_atoms, self.num_visible)
        b = host.param("b", xp.zeros(self.num_visible))
        logits = host.param("spike_logits", logit * ones)
        loc = host.param("slab_loc", 0 * ones)
        scale = host.param("slab_scale", self.slab_scale * ones, positive)
        noise = host.param("noise_scale", self.noise_scale * xp.ones(()), positive)
        columns = column_scale(host, "v", self.num_visible)
        D, noise = by_column(D, columns), by_column(noise, columns)
        with data_plate(host, v):
            h = host.sample("h", host.our_dist.SpikeAndSlab(logits, loc, scale).to_event(1))
            host.sample("v", host.our_dist.LinearNormal(h, D, noise, b), obs=v)
