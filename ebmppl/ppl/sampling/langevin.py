"""Langevin dynamics as a caller meets it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from ebmppl.arrays import to_numpy
from ebmppl.errors import check_positive
from ebmppl.kernels import langevin
from ebmppl.ppl.host.protocol import Model
from ebmppl.ppl.sampling.base import BoundKernel
from ebmppl.ppl.tracing.assembly import TracedModel


class Langevin(BoundKernel):
    """Langevin dynamics for real-valued sites: x ← x + ε ∇ log p(x) + √(2ε) · noise.

    By default a Metropolis test corrects each step (Roberts and Tweedie 1996). Conjugate discrete
    layers that are coupled to x are summed out meanwhile, and the other sites are updated as in
    `BlockGibbs`.

    `sample_stats` gains "acceptance_mala". Without the test it gains "untested_rejection", the
    probability that the test would have rejected the step, by which `diagnose` judges the bias.

    Args:
        model: a model function. Its clamped sites stay fixed.
        step_size: ε. By default each chain tunes its own, in warm-up and throughout training.
        adjusted: whether to make the test. Without it the draws are biased, by more as ε grows.
            Neural energies are usually trained so. A tuned ε is then one that the test would
            pass 99 times in 100.
        bounds: (low, high), off which the steps bounce; either may be None. The chains then sample
            the model restricted to that box. If several sites are real-valued, give a dict of such
            pairs by site.
    """

    core: langevin.Langevin

    def __init__(
        self,
        model: Model,
        step_size: float | None = None,
        *,
        adjusted: bool = True,
        bounds: tuple[float | None, float | None] | Mapping[str, Any] | None = None,
    ) -> None:
        size = None if step_size is None else check_positive("step_size", step_size)
        pairs: Any = bounds if isinstance(bounds, Mapping) else {None: bounds}
        own = tuple((name, *_checked_pair(x)) for name, x in pairs.items() if x is not None)
        super().__init__(
            model, langevin.Langevin(step_size=size, is_adjusted=bool(adjusted), bounds=own)
        )

    def check_applies(self, traced: TracedModel) -> None:
        target = traced.target
        if all(x.family.is_whole for x in target.layers):
            raise ValueError(
                "Langevin moves real-valued sites, but this model's are all discrete. Use "
                "ebm.BlockGibbs(model), or ebm.DiscreteLangevin(model)."
            )
        for name, (low, high) in self.core.bounds_on(target).items():
            if (codec := traced.codec(name)) is not None and not codec.is_identity:
                raise ValueError(
                    f"Site {name!r} is {traced.trace.sites[name].info.label}, whose own support "
                    "keeps it within bounds. Leave them out."
                )
            if (layer := target[name]).mask is not None and target.ops.is_concrete(layer.value):
                held = to_numpy(layer.value)[to_numpy(layer.mask)]
                if ((held < low) | (held > high)).any():
                    raise ValueError(f"Site {name!r} is clamped outside its bounds. Widen them.")
            x = traced.batch.visible.get(name)
            if x is not None and target.ops.is_concrete(x) and not traced.batch.known:
                _check_within(name, to_numpy(x).min(), to_numpy(x).max(), low, high)


def _check_within(name: str, least: float, greatest: float, low: float, high: float) -> None:
    """Refuse data far beyond the bounds. Noise that is added to them may reach a little way out."""
    slack = 0.25 * (min(high, greatest) - max(low, least))
    if least < low - slack or greatest > high + slack:
        raise ValueError(
            f"The data for site {name!r} range from {least:.3g} to {greatest:.3g}, but Langevin's "
            f"bounds are ({low:g}, {high:g}). No chain could reach the rows outside, so their "
            "energy would fall for ever. Rescale the data, or widen the bounds."
        )


def _checked_pair(pair: Any) -> tuple[float, float]:
    if isinstance(pair, tuple | list) and len(pair) == 2:
        low, high = (
            y if x is None else x for x, y in zip(pair, (-math.inf, math.inf), strict=True)
        )
        if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and low < high:
            return float(low), float(high)
    raise ValueError(
        f"bounds must be two numbers, (low, high), with low below high, but it is {pair!r:.60}."
    )
