"""Linear factor models with a dictionary of free length."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ebmppl.arrays import Array
from ebmppl.errors import check_count
from ebmppl.models.parts import by_column, topography, weight
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.language.data_scale import column_scale, data_scale
from ebmppl.ppl.language.primitives import data_plate
from ebmppl.ppl.training.first_values import StartsFromData

_MIN_VARIANCE = 0.01
"""The least share of a column's variance with which a factor or the noise starts."""


@dataclass(frozen=True)
class _FactorModel(Hosted, ABC):
    """The base of the linear factor models: h ~ prior, and v ~ Normal(h @ D + b, noise_scale)."""

    num_visible: int
    num_factors: int

    def __post_init__(self) -> None:
        check_count("num_visible", self.num_visible)
        check_count("num_factors", self.num_factors)

    def __call__(self, v: Array | None = None) -> None:
        host, xp = self.host, self.host.ops.xp
        D = self._factors()
        b = host.param("b", xp.zeros(self.num_visible))
        noise = self._noise_scale()
        with data_plate(host, v):
            h = host.sample("h", self._prior(xp.ones(self.num_factors)))
            host.sample("v", host.our_dist.LinearNormal(h, D, noise, b), obs=v)

    def _factors(self) -> Array:
        return weight(self.host, "D", self.num_factors, self.num_visible, scale=0.1)

    def _prior(self, ones: Array) -> Any:
        return self.host.dist.Normal(0.0, ones).to_event(1)

    @abstractmethod
    def _noise_scale(self) -> Array: ...

    def _scale_param(
        self, shape: tuple[int, ...], floor: Array | float, first: float = 1.0
    ) -> Array:
        above = self.host.dist.constraints.greater_than(floor)
        return self.host.param("noise_scale", first * self.host.ops.xp.ones(shape), above)


class ProbabilisticPCA(_FactorModel, StartsFromData):
    """Probabilistic PCA (Tipping and Bishop 1999): h ~ Normal(0, 1), v ~ Normal(h @ D + b, σ).

    Its likelihood and its posterior are exact. `fit` starts it from principal components.

    Sites: "h" (num_factors,) and "v" (num_visible,).
    Params: "D" (num_factors, num_visible), "b" (num_visible,), and σ, "noise_scale" ().
    """

    def _noise_scale(self) -> Array:
        return self._scale_param((), 0.0)

    def first_values(self, rows: np.ndarray, scale: np.ndarray) -> dict[str, np.ndarray]:
        unit = np.sqrt(np.mean(rows**2)) or 1.0
        D = _principal_factors(rows / unit, self.num_factors)
        noise = max(1 - np.mean((D**2).sum(0)), _MIN_VARIANCE)
        return {"D": unit * D, "noise_scale": np.array(unit * noise**0.5)}


class FactorAnalysis(_FactorModel, StartsFromData):
    """Factor analysis: `ProbabilisticPCA` with a noise scale for each visible unit.

    Sites: "h" (num_factors,) and "v" (num_visible,).
    Params: "D" (num_factors, num_visible), and "b" and "noise_scale" (num_visible,).
    """

    def _noise_scale(self) -> Array:
        return self._scale_param((self.num_visible,), 0.0)

    def first_values(self, rows: np.ndarray, scale: np.ndarray) -> dict[str, np.ndarray]:
        D = _principal_factors(rows / scale, self.num_factors)
        noise = np.maximum(1 - (D**2).sum(0), _MIN_VARIANCE)
        return {"D": scale * D, "noise_scale": scale * noise**0.5}


@dataclass(frozen=True)
class ICA(_FactorModel):
    """Independent component analysis with noise: h ~ Laplace(0, 1), v ~ Normal(h @ D + b, σ).

    It separates sources with heavy tails. Under `MeanFieldGuide`, which `fit` picks, the bound
    tends to the likelihood of noiseless ICA as σ falls. σ stays above 0.01, where float32 can still
    resolve the gradient. If the data are far from standardized, `fit` multiplies that floor by
    their deviation, which it returns as "data_scale". If the columns' deviations differ widely, it
    returns them as "column_scale" instead, and that multiplies σ.

    Sites: "h" (num_factors,) and "v" (num_visible,).
    Params: the mixing matrix "D" (num_factors, num_visible), "b" (num_visible,), and σ,
    "noise_scale" ().

    Args:
        group_size: above 1, it is topographic ICA (Hyvärinen, Hoyer and Inki 2001). The sources lie
            on a square map that wraps round, and each square of this many shares its variance.
    """

    _: KW_ONLY
    group_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_count("group_size", self.group_size) > 1:
            topography("num_factors", self.num_factors, self.group_size)

    def _factors(self) -> Array:
        """A map starts with strong factors and weak noise, or it would leave white data to that."""
        if self.group_size == 1:
            return super()._factors()
        return weight(
            self.host, "D", self.num_factors, self.num_visible, scale=0.7, is_orthogonal=True
        )

    def _prior(self, ones: Array) -> Any:
        if self.group_size == 1:
            return self.host.dist.Laplace(0.0, ones).to_event(1)
        groups = topography("num_factors", self.num_factors, self.group_size)
        return self.host.our_dist.GroupLaplace(ones, groups=groups)

    def _noise_scale(self) -> Array:
        first = 1.0 if self.group_size == 1 else 0.3
        shared = self._scale_param((), 0.01 * data_scale(self.host, "v"), first)
        return by_column(shared, column_scale(self.host, "v", self.num_visible))


def _principal_factors(rows: np.ndarray, count: int) -> np.ndarray:
    """The D of the likeliest `ProbabilisticPCA` for centered rows of about unit size."""
    _, singular, directions = np.linalg.svd(rows / len(rows) ** 0.5, full_matrices=False)
    kept = min(count, rows.shape[1] - 1)
    noise = (singular[kept:] ** 2).sum() / (rows.shape[1] - kept)
    D = np.sqrt(np.maximum(singular**2 - noise, _MIN_VARIANCE))[:, None] * directions
    D *= np.sign(directions @ np.sqrt(2 + np.arange(rows.shape[1])))[:, None]  # not rounding's pick
    spare = np.random.default_rng(0).normal(0, 0.01, (count, rows.shape[1]))
    return np.concatenate([D, spare])[:count]
