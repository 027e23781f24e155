"""A denoising auto-encoder whose corruption is averaged out in closed form.

The expected loss is taken to second order about the mean of the corrupted row (Chen, Weinberger,
Sha and Bengio 2014). For a linear encoder under a Normal decoder that is exact (Chen, Xu,
Weinberger and Sha 2012).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ebmppl.arrays import Array, Key, backend, detached
from ebmppl.density.batch import Batch
from ebmppl.density.links import Link
from ebmppl.posteriors.autoencoders import Autoencoder
from ebmppl.posteriors.base import Phase, Weights
from ebmppl.posteriors.stages import Stage


@dataclass(frozen=True)
class Marginalized(Autoencoder):
    """The auto-encoder that trains on infinitely many corrupted copies of each row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corruption is None or not isinstance(self.encoder, str):
            raise ValueError(
                'marginalized needs a corruption, such as "masking", and the built-in layer. Name '
                "its activation as the encoder; for depth, stack such layers with ebm.pretrain."
            )

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        assert self.corruption is not None
        posterior = batch.posterior
        (layer,), (link,) = posterior.layers, posterior.links
        stage, (mean, variance) = self.stage(link, weights), self.corruption.moments(link.value)
        codes = stage(mean)
        # This is the variance of each code, to first order.
        spread = stage.derivative(codes) ** 2 * replace(stage, weight=stage.weight**2).product(
            variance
        )
        loss = (layer.natural.precision * spread).sum(-1) + self._misfit(
            link, stage, codes, variance, spread
        )
        score = self.penalized(key, batch, weights, {layer.name: codes})
        return Phase(score - 0.5 * loss, {layer.name: detached(codes)})

    def _misfit(
        self, link: Link, stage: Stage, codes: Array, variance: Array, spread: Array
    ) -> Array:
        """Twice what the corruption adds to the decoder's expected loss.

        Unless the encoder is a linear matrix, the codes count as uncorrelated.
        """
        precision = link.precision
        if not link.is_normal:
            probability = backend(codes).sigmoid(link.predictor(codes))
            precision = link.scaled(probability * (1 - probability))
        if self.encoder != "linear" or link.pattern is not None:
            return (spread * link.curvature(precision)).sum(-1)
        through = stage.weight.mT @ link.weight
        return (variance * (precision @ (through * through).mT)).sum(-1)
