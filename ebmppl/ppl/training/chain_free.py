"""The objectives that need no chain, as a caller meets them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values
from ebmppl.density.terms import Layer
from ebmppl.errors import check_count, check_fraction, check_positive, quoted
from ebmppl.objectives import margin_ranking, noise_contrastive, pseudo_likelihood, score_matching
from ebmppl.objectives.penalties import AnyPenalties
from ebmppl.ppl.host.protocol import Host
from ebmppl.ppl.training.objectives import BoundObjective

_NUM_TRIAL_DRAWS = 100
_LANDMARKS = np.array([-1e6, 0, 1e-6, 1e6])


class PseudoLikelihood(BoundObjective):
    """The negative log pseudo-likelihood, −Σᵢ log p(vᵢ | the rest of the row) (Besag 1975).

    The sum is over the discrete visible units. It is consistent, but blind to the relative weight
    of modes that no single flip joins. Under couplings, a flip only shifts the hidden fields by a
    row of the weight, so the model is evaluated once. Any other term is evaluated at each flip.

    Args:
        num_units: how many units of each row, chosen at random, stand for all. By default all are
            used, at a cost of visible × hidden units a row. A one-hot group counts as one unit.
            A layer that is coupled only to what is seen uses them all, for one matrix product.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self, num_units: int | None = None, *, penalty: AnyPenalties | None = None
    ) -> None:
        super().__init__(
            pseudo_likelihood.PseudoLikelihood(_optional("num_units", num_units)), penalty=penalty
        )


class RatioMatching(BoundObjective):
    """Ratio matching, with the loss Σᵢ p(vᵢ flipped | the rest of the row)² (Hyvärinen 2007).

    The sum is over the discrete visible units. It is `PseudoLikelihood` with a squared error for
    the logarithm, so outliers weigh less.

    Args:
        num_units: how many units of each row, chosen at random, stand for all.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self, num_units: int | None = None, *, penalty: AnyPenalties | None = None
    ) -> None:
        super().__init__(
            pseudo_likelihood.RatioMatching(_optional("num_units", num_units)), penalty=penalty
        )


class ScoreMatching(BoundObjective):
    """Score matching, with the loss ½ |∇ log p(v)|² + Δ log p(v) (Hyvärinen 2005).

    It is for real-valued visible units, and is consistent only if the free energy is smooth. The
    kinks of ReLU or |v| hold curvature that no derivative shows, so for those use
    `DenoisingScoreMatching`.

    Args:
        num_probes: the number of random directions that estimate the Laplacian. By default it is
            exact, which costs a pass through the model for each visible unit.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self, num_probes: int | None = None, *, penalty: AnyPenalties | None = None
    ) -> None:
        super().__init__(
            score_matching.ScoreMatching(_optional("num_probes", num_probes)), penalty=penalty
        )


class DenoisingScoreMatching(BoundObjective):
    """Denoising score matching, with the loss ½ |σ ∇ log p(v + σε) + ε|² (Vincent 2011).

    It is for real-valued visible units, and ε is standard Normal noise. It learns the distribution
    of the data convolved with the noise σε.

    Args:
        noise_scale: σ, in the data's own units.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(self, noise_scale: float, *, penalty: AnyPenalties | None = None) -> None:
        scale = check_positive("noise_scale", noise_scale)
        super().__init__(score_matching.DenoisingScoreMatching(scale), penalty=penalty)


class NoiseContrastive(BoundObjective):
    """Tell each row from draws of noise q: −log [w(v) / (w(v) + Σₖ w(ṽₖ))], where w = p̃ / q.

    This is the ranking form (Ma and Collins 2018) of Gutmann and Hyvärinen's (2010) estimator. It
    needs no parameter for log Z, and is consistent with covariates too. Once the noise is easily
    told from the data it learns no more, which is soon if the rows have many units.

    Args:
        noise: a distribution of the host's over one row, for a model with one visible site. By
            default the units are independent, and fitted to the other half of the row's batch.
        num_samples: the draws of noise in each step, which the rows share.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self, noise: Any = None, num_samples: int = 100, *, penalty: AnyPenalties | None = None
    ) -> None:
        chosen = None if noise is None else _HostNoise.of(self.host, noise)
        count = check_count("num_samples", num_samples)
        super().__init__(noise_contrastive.NoiseContrastive(chosen, count), penalty=penalty)


class MarginRanking(BoundObjective):
    """Rank each row above a corrupted copy ṽ, by the loss max(0, margin + F(v) − F(ṽ)).

    In ṽ, some units have their values from other rows of the batch (Collobert and Weston 2008). The
    result scores rows by `free_energy`, as for finding outliers. It is no estimate of the data's
    density, so its likelihood and its draws mean little.

    Args:
        margin: the gap in free energy, in nats, beyond which a pair adds nothing.
        corruption_level: the share of each visible site's units to replace, and at least one. A
            one-hot group counts as one unit.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self,
        margin: float = 1.0,
        corruption_level: float = 0.2,
        *,
        penalty: AnyPenalties | None = None,
    ) -> None:
        level = check_fraction("corruption_level", corruption_level)
        core = margin_ranking.MarginRanking(check_positive("margin", margin), level)
        super().__init__(core, penalty=penalty)


@dataclass(frozen=True, eq=False)
class _HostNoise:
    """One of the host's distributions, adapted as the noise of `NoiseContrastive`."""

    host: Host
    distribution: Any
    trial_draws: np.ndarray
    reaches: np.ndarray
    """Whether the noise's support holds each of `_LANDMARKS`."""
    layer: Any = None

    @classmethod
    def of(cls, host: Host, distribution: Any) -> _HostNoise:
        if not isinstance(distribution, host.dist.Distribution):
            raise TypeError(
                f"noise must be one of {host.name}'s distributions, but it is {distribution!r:.60}."
            )
        draws = host.draw(host.ops.key(0), distribution, _NUM_TRIAL_DRAWS)
        rows = (host.ops.asarray(np.full(draws.shape[1:], x)) for x in _LANDMARKS)
        with host.ops.on_device(host.ops.device_of(draws)):
            reaches = np.array([bool(distribution.support.check(row).all()) for row in rows])
        return cls(host, distribution, host.ops.to_numpy(draws), reaches)

    def over(self, batch: Batch) -> _HostNoise:
        """This noise for the batch's visible layer, refused unless shape and support match."""
        layer: Layer = batch.model[next(iter(batch.visible))]
        if len(batch.visible) > 1 or self.trial_draws.shape[1:] != layer.shape:
            raise ValueError(
                f"The noise has rows of shape {self.trial_draws.shape[1:]}, but it must cover the "
                f"visible sites {quoted(batch.visible)}: just one, here of shape {layer.shape}."
            )
        is_discrete = layer.family.is_discrete
        is_inside = layer.family.contains(layer.flattened(self.trial_draws)).all()
        covers = is_discrete or self.reaches[layer.family.contains(_LANDMARKS)].all()
        if not (is_inside and covers) or is_discrete != self.distribution.support.is_discrete:
            raise ValueError(
                f"The values of site {layer.name!r} are {layer.family.support}, but the noise has "
                "another support. Give it the same one."
            )
        return replace(self, distribution=self.host.ops.placed(self.distribution), layer=layer)

    def sample(self, key: Key, batch_shape: Shape) -> Values:
        draws = self.host.draw(key, self.distribution, math.prod(batch_shape))
        flat = self.host.ops.asarray(draws, self.layer.natural.linear).reshape((*batch_shape, -1))
        return {self.layer.name: self.host.ops.stop_gradient(flat)}

    def log_density(self, values: Values) -> Array:
        x = values[self.layer.name]
        units = self.distribution.log_prob(self.layer.unflattened(x))
        return self.host.ops.stop_gradient(units.reshape((*x.shape[:-1], -1)).sum(-1))


def _optional(name: str, count: int | None) -> int | None:
    return None if count is None else check_count(name, count)
