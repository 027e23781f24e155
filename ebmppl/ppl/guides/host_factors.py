"""One of the host's distributions, as a hand-written guide's factor for a hidden layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density.terms import Layer
from ebmppl.ppl.host.codecs import Codec, Index
from ebmppl.ppl.host.protocol import Host

_NUM_DRAWS = 200
"""The draws that stand in for a mean that the host doesn't know."""


@dataclass(frozen=True, eq=False)
class HostFactor:
    """A distribution over a site's values, whose one axis of rows stands for the axes `rows`.

    Its values are flat and in the layer's form, as a `Factor`'s are.
    """

    host: Host
    distribution: Any
    layer: Layer
    codec: Codec | None
    rows: Shape

    @property
    def mean(self) -> Array:
        """The layer's value for the mean of the site's, which is averaged over any copies too."""
        base = unwrapped(self.host, self.distribution)
        if isinstance(self.codec, Index):
            mean = self.host.ops.xp.broadcast_to(base.probs, self._shape(self.layer.shape))
        else:
            try:
                mean = self.distribution.mean
            except NotImplementedError:
                mean = self._draws(self.host.ops.key(0), _NUM_DRAWS).mean(0)
        mean = self._floats(mean).reshape((-1, self.rows[-1], *mean.shape[1:])).mean(0)
        is_as_it_is = self.codec is None or isinstance(self.codec, Index)
        return self.layer.flattened(mean if is_as_it_is else self._from_site(mean))

    def sample(self, key: Key, shape: Shape) -> Array:
        """Draws, which keep their gradient if they can. One outside the support is NaN."""
        count, family = math.prod(shape[:-1]) // math.prod(self.rows), self.layer.family
        x = self._from_site(self._draws(key, count)).reshape(shape)
        return self.host.ops.xp.where(family.contains(x), x, math.nan) if family.has_edges else x

    def log_probs(self, x: Array) -> tuple[Array | float, Array | float]:
        """The log-probability of `x`: in second place if draws keep their gradient, else first."""
        units, lead = x.reshape((-1, *self._shape(self.layer.shape))), x.shape[:-1]
        terms = [] if self.codec is None else [self.codec.log_jacobian(units)]
        if not isinstance(unwrapped(self.host, self.distribution), self.host.dist.Delta):
            with self.host.unvalidated():
                terms.append(self.distribution.log_prob(self.to_site(units)))
        sums = (term.reshape((*lead, -1)).sum(-1) for term in terms if term is not None)
        log_prob = sum(sums, self.host.ops.xp.zeros_like(x[..., 0]))
        return (0.0, log_prob) if self.distribution.has_rsample else (log_prob, 0.0)

    def to_site(self, units: Array) -> Array:
        return units if self.codec is None else self.codec.to_site(units)

    def _from_site(self, value: Array) -> Array:
        return value if self.codec is None else self.codec.from_site(value)

    def _draws(self, key: Key, count: int) -> Array:
        draws = self._floats(self.host.draw(key, self.distribution, count, keeps_gradient=True))
        return draws if self.distribution.has_rsample else self.host.ops.stop_gradient(draws)

    def _floats(self, x: Array) -> Array:
        return self.host.ops.asarray(x, self.layer.natural.linear)

    def _shape(self, of_a_row: Shape) -> Shape:
        return math.prod(self.rows), *of_a_row


def unwrapped(host: Host, distribution: Any) -> Any:
    """The distribution inside any that only expand it, or move axes into its event."""
    while type(distribution) in (host.dist.Independent, host.dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution
