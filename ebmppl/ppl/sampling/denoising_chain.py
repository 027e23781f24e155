"""Sample from a denoising auto-encoder, or from a contractive one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ebmppl.arrays import Array, Key, Shape, backend
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target, Values
from ebmppl.errors import check_positive
from ebmppl.kernels.base import Info, Kernel, Tune, batch_shape_of
from ebmppl.posteriors.autoencoders import Autoencoder
from ebmppl.posteriors.base import WeightedInference
from ebmppl.ppl.guides.base import BoundGuide, check_guide
from ebmppl.ppl.sampling.base import BoundKernel
from ebmppl.ppl.tracing.assembly import TracedModel


class _DenoisingState(NamedTuple):
    values: Values
    guide: WeightedInference


@dataclass(frozen=True)
class _Denoise(Kernel[_DenoisingState, WeightedInference]):
    """The core of `DenoisingChain`, whose state carries the trained auto-encoder."""

    is_invariant = can_be_a_block = False

    def init(self, target: Target, values: Values, data: WeightedInference) -> _DenoisingState:
        return _DenoisingState(values, data)

    def step(
        self, key: Key, target: Target, state: _DenoisingState, tune: Tune
    ) -> tuple[_DenoisingState, Info]:
        (noise_key, draw_key), guide = backend(key).split(key), state.guide
        assert isinstance(guide.inference, Autoencoder)
        codes = guide.inference.noisy_codes(noise_key, _batch(target, state.values), guide.weights)
        values = target.drawn_down(draw_key, codes, batch_shape_of(state.values))
        visible = target.names[-1]
        change = abs(values[visible] - state.values[visible]).mean(-1)
        info = {"lp": target.log_density(values), "denoising_change": change}
        return _DenoisingState(values, guide), info


class _WalkState(NamedTuple):
    values: Values
    means: Array
    """The decoder's last reconstruction, which is what the walk goes on from."""
    guide: WeightedInference


@dataclass(frozen=True)
class _JacobianWalk(Kernel[_WalkState, WeightedInference]):
    """The core of a `DenoisingChain` whose noise follows the encoder's Jacobian."""

    scale: float
    is_invariant = can_be_a_block = False

    def init(self, target: Target, values: Values, data: WeightedInference) -> _WalkState:
        return _WalkState(values, values[target.names[-1]], data)

    def step(
        self, key: Key, target: Target, state: _WalkState, tune: Tune
    ) -> tuple[_WalkState, Info]:
        ops, (hidden, visible), guide = backend(key), target.names, state.guide
        noise_key, draw_key = ops.split(key)

        def encoded(x: Array) -> Array:
            return guide.inference.codes(_batch(target, {visible: x}), guide.weights).means[hidden]

        def half_square(noise: Array) -> Array:
            """½ |J' noise|², whose gradient is J J' noise."""
            pulled = ops.differentiable_grad(lambda x: encoded(x) * noise, state.means)
            return 0.5 * pulled * pulled

        codes = encoded(state.means)
        codes = codes + ops.grad(
            half_square, self.scale * ops.normal(noise_key, codes.shape, codes)
        )
        layer = target.conditional(visible, {hidden: codes})
        means = layer.family.mean(layer.natural)
        is_drawn = layer.family.is_whole
        x = layer.sample(draw_key, batch_shape_of(state.values)) if is_drawn else means
        values, change = {hidden: codes, visible: x}, abs(means - state.means).mean(-1)
        info = {"lp": target.log_density(values), "denoising_change": change}
        return _WalkState(values, means, guide), info


class DenoisingChain(BoundKernel):
    """A denoising auto-encoder's Markov chain: corrupt v, encode it, and draw v from the decoder.

    If the decoder has learned the distribution of a row given its corruption, the chain converges
    to that of the data (Bengio, Yao, Alain and Vincent 2013). It does NOT sample the decoder
    model's own distribution, whose prior is only a penalty. It starts from codes of 0.

    `sample_stats` gains "denoising_change", the mean distance that a visible unit moved.

    Args:
        guide: a trained `AutoencoderGuide` with a `corruption`, such as `result.guide`.
        jacobian_noise: σ, to sample a contractive auto-encoder, which needs no corruption (Rifai,
            Bengio, Dauphin and Vincent 2012). A step adds J J' ε to the codes, for the encoder's
            Jacobian J and ε ~ Normal(0, σ), and goes on from the decoder's mean. Real-valued
            draws are those means, and binary ones are drawn from them.
    """

    def __init__(self, guide: BoundGuide, *, jacobian_noise: float | None = None) -> None:
        check_guide(self.host, guide)
        scale = None if jacobian_noise is None else check_positive("jacobian_noise", jacobian_noise)
        if not isinstance(guide.core, Autoencoder) or not (guide.core.corruption or scale):
            raise ValueError(
                "DenoisingChain needs an AutoencoderGuide that was trained with a corruption, such "
                'as ebm.AutoencoderGuide(model, corruption="salt_and_pepper"); or, for a '
                "contractive one, a jacobian_noise."
            )
        super().__init__(guide.model_fn, _JacobianWalk(scale) if scale else _Denoise())
        self._guide = guide

    def side_input(self, traced: TracedModel) -> Any:
        target = traced.target
        if len(target.layers) != 2 or traced.rows or any(x.mask is not None for x in target.layers):
            raise ValueError(
                "DenoisingChain runs on a whole model of one layer of codes and one visible layer. "
                "Run it with no arguments for the model; start it from data with init_values."
            )
        zeros = {x.name: target.ops.xp.zeros_like(x.natural.linear)[None] for x in target.layers}
        return self._guide.trained_inference(_batch(target, zeros))

    def start_chains(
        self, key: Key, traced: TracedModel, data: Any, chains: Shape, given: Values
    ) -> Any:
        codes = traced.target.layers[0]
        zeros = {codes.name: self.host.ops.xp.zeros_like(codes.natural.linear)}
        return super().start_chains(key, traced, data, chains, zeros | given)


def _batch(target: Target, values: Values) -> Batch:
    """A batch in which every layer but the first is visible.

    The codes are declared first, since the visible layer is drawn given them.
    """
    return Batch(target, {name: values[name] for name in target.names[1:]}, has_covariates=False)
