"""Inference by a guide that is written as a function of the host's `sample` statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ebmppl.arrays import Array, Key, Shape, backend, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target, Values
from ebmppl.errors import quoted
from ebmppl.posteriors import bound
from ebmppl.posteriors.amortized import Recognition
from ebmppl.posteriors.base import Codes, Phase, PointInference, Sampler, Weights
from ebmppl.posteriors.factors import Factors, factor_of, means_of
from ebmppl.ppl.guides.host_factors import HostFactor
from ebmppl.ppl.host.codecs import Codec
from ebmppl.ppl.host.protocol import Host, Message, Model
from ebmppl.ppl.tracing import site_terms
from ebmppl.ppl.tracing.trace import ModelTrace

_NUM_COPIES = 64
"""The draws over which a site's mean is averaged, if it depends on the guide's earlier sites."""

ValueOf = Callable[[str, Any], Array]


@dataclass(frozen=True, eq=False)
class Outline:
    """What one run of a guide function showed."""

    codecs: Mapping[str, Codec | None]
    """For each site, how the model's layer holds its values."""
    is_factorized: bool
    """Whether no site depends on another."""
    has_own_factors: bool
    """Whether, besides, each site is of its layer's family, so that ebmppl knows its moments."""
    is_reparametrized: bool


@dataclass(frozen=True, eq=False)
class Program(Recognition):
    """A recognition network whose factors are the distributions of a guide function."""

    host: Host
    function: Model
    outline: Outline

    is_network = False  # so its weights aren't converted to the units of the data

    def why_unsupported(self, posterior: Target) -> str | None:
        clamped = [x.name for x in posterior.layers if x.mask is not None]
        return f"{quoted(clamped)} is partly clamped." if clamped else None

    def is_analytic(self, posterior: Target) -> bool:
        is_bilinear = all(coupling.is_bilinear for coupling in posterior.couplings)
        return self.outline.has_own_factors and is_bilinear and bound.is_elbo(posterior)

    def has_jumps(self, posterior: Target) -> bool:
        outline = self.outline
        return (
            super().has_jumps(posterior)
            if outline.has_own_factors
            else not outline.is_reparametrized
        )

    def sees(self, batch: Batch) -> set[str]:
        return batch.inputs.observed

    def walk(self, batch: Batch, weights: Weights, value_of: ValueOf) -> Factors:
        return self._factors(batch.model.ops.key(0), batch, weights, batch.rows, value_of)

    def factors(self, batch: Batch, weights: Weights) -> Factors:
        if not self.outline.has_own_factors:
            raise ValueError(
                "Mean field can start only from a guide whose sites are independent of each other, "
                "and of the model's own families. Compare the guide's ebm.log_likelihood under "
                'method="variational" and under method="importance" instead.'
            )
        return super().factors(batch, weights)

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        copies = () if self.outline.is_factorized else (_NUM_COPIES,)
        draw = self.sampler(batch, weights)
        return Codes(means_of(draw(batch.model.ops.key(0), (*copies, *batch.rows))[1]))

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        if not self.is_analytic(batch.posterior):
            return super().phase(key, batch, weights)
        factors = self._factors(key, batch, weights, batch.rows, None)
        return self.phase_at(bound.lower_bound(batch.posterior, factors), factors, batch.rows)

    def sampler(self, batch: Batch, weights: Weights) -> Sampler:
        """Draw from one run of the guide, on copies of the rows if its sites aren't independent."""

        def draw(key: Key, shape: Shape) -> tuple[Values, Factors]:
            key, *site_keys = backend(key).split(key, 1 + len(self.outline.codecs))
            keys, values = dict(zip(self.outline.codecs, site_keys, strict=True)), Values()

            def drawn(name: str, factor: Any) -> Array:
                values[name] = factor.sample(keys[name], (*shape, batch.model[name].size))
                return values[name]

            if not self.outline.is_factorized:
                return values, self._factors(key, batch, weights, shape, drawn)
            factors = self._factors(key, batch, weights, batch.rows, None)
            return {name: drawn(name, factor) for name, factor in factors.items()}, factors

        return draw

    def _factors(
        self, key: Key, batch: Batch, weights: Weights, rows: Shape, value_of: ValueOf | None
    ) -> Factors:
        """Each site's factor, with the axes `rows`, given the values of the sites before it."""
        host, factors = self.host, dict[str, Any]()

        def note(message: Message) -> None:
            if message["type"] == "sample" and host.is_site(message):
                layer = batch.model[name := message["name"]]
                own = HostFactor(host, message["fn"], layer, self.outline.codecs[name], rows)
                factors[name] = own
                if value_of is not None and not self.outline.is_factorized:
                    message["value"] = own.to_site(value_of(name, own).reshape((-1, *layer.shape)))

        def noted(*args: Any, **kwargs: Any) -> None:
            with host.intercept(note, lambda message: None):
                self.function(*args, **kwargs)

        trace = run_guide(host, noted, key, batch, weights, math.prod(rows))
        if not self.outline.has_own_factors:
            return factors
        for name, site in trace.sites.items():
            natural = site_terms.natural(site, rows, batch.model.offset)[0]
            whole = (*rows, batch.model[name].size)
            natural = tree_map(lambda x, s=whole: host.ops.xp.broadcast_to(x, s), natural)
            factors[name] = factor_of(batch.model[name].family, natural)
        return factors


@dataclass(frozen=True, eq=False)
class Points(PointInference):
    """A `Program` that has a `Delta`, so that what it raises bounds no likelihood."""

    program: Program

    uses_noise, has_smooth_codes = False, True

    def why_unsupported(self, posterior: Target) -> str | None:
        return self.program.why_unsupported(posterior)

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        return self.program.phase(key, batch, weights)

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        return self.program.codes(batch, weights)


def run_guide(
    host: Host,
    function: Model,
    seed: Key | int,
    batch: Batch,
    weights: Weights,
    num_rows: int,
    use_store: bool = True,
) -> ModelTrace:
    """Run a guide on the batch's arguments, with their rows cut or repeated to `num_rows`.

    It is given the model's params as well as its own, since it may share some.
    """
    (count,), ops = batch.rows, host.ops

    def resized(x: Any) -> Any:
        if num_rows == count or not ops.is_array(x) or x.shape[:1] != (count,):
            return x
        return ops.xp.concat([x] * math.ceil(num_rows / count))[:num_rows]

    args, kwargs = tree_map(resized, batch.inputs.call(batch))
    params = batch.inputs.params | weights
    with host.hidden(), host.isolated(seed), host.unvalidated():
        return ModelTrace(host, function, args, kwargs, params, {}, use_store).run()
