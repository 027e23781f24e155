"""The encoder of an auto-encoder: one value for the codes, trained through the decoder."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ebmppl.arrays import Array, Key, backend, detached, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.links import Link
from ebmppl.density.target import Target, Values
from ebmppl.errors import check_choice, check_fraction, check_positive
from ebmppl.posteriors import encoders
from ebmppl.posteriors.base import Codes, Phase, PointInference, Weights, why_no_guide_applies
from ebmppl.posteriors.networks import MLP, Network
from ebmppl.posteriors.sparsity import sparsity_penalty
from ebmppl.posteriors.stages import ACTIVATIONS, Stage


@dataclass(frozen=True)
class Corruption:
    """The noise that a denoising auto-encoder adds to its input."""

    kind: str
    level: float

    def __post_init__(self) -> None:
        check_choice("corruption", self.kind, ["gaussian", "masking", "salt_and_pepper"])
        (check_positive if self.kind == "gaussian" else check_fraction)(
            "corruption_level", self.level
        )

    def __call__(self, key: Key, values: Values) -> Values:
        keys = iter(backend(key).split(key, len(values)))
        return tree_map(lambda x: self._corrupted(next(keys), x), values)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the variance of each corrupted entry."""
        if self.kind == "gaussian":
            return x, self.level**2 + 0 * x
        kept, salt = 1 - self.level, self.level / 2 * (self.kind == "salt_and_pepper")
        mean = kept * x + salt
        return mean, kept * x * x + salt - mean * mean

    def _corrupted(self, key: Key, x: Array) -> Array:
        ops, shape = backend(x), tuple(x.shape)
        if self.kind == "gaussian":
            return x + self.level * ops.normal(key, shape, x)
        chance = ops.uniform(key, shape, x)
        salt = ops.asarray(chance < self.level / 2, x) if self.kind == "salt_and_pepper" else 0.0
        return ops.xp.where(chance < self.level, salt, x)


@dataclass(frozen=True)
class Penalties:
    """The penalties on an auto-encoder's codes: for sparsity, and for contraction."""

    sparsity_target: float | None
    sparsity_weight: float
    contraction: float
    higher_order: float
    higher_order_scale: float

    def __post_init__(self) -> None:
        if self.sparsity_target is not None:
            check_fraction("sparsity_target", self.sparsity_target)
        check_positive("higher_order_scale", self.higher_order_scale)
        for name in ("sparsity_weight", "contraction", "higher_order"):
            if getattr(self, name) != 0:
                check_positive(name, getattr(self, name))

    def on_means(self, codes: Array) -> Array | float:
        if self.sparsity_target is None:
            return 0.0
        return self.sparsity_weight * sparsity_penalty(codes, self.sparsity_target)

    def on_jacobian(self, key: Key, stage: Stage, x: Array) -> Array:
        """The contractive penalties of each row, on the encoder's Jacobian and on its change.

        Row k of the Jacobian is the derivative of unit k's activation, times its weights.
        """
        ops, derivative = backend(x), stage.derivative(stage(x))
        squared_lengths = replace(stage, weight=stage.weight**2).product(
            ops.xp.ones_like(x.reshape((-1, x.shape[-1]))[0])
        )
        squares = self.contraction * derivative**2
        if self.higher_order:
            nearby = x + self.higher_order_scale * ops.normal(key, tuple(x.shape), x)
            squares = (
                squares + self.higher_order * (derivative - stage.derivative(stage(nearby))) ** 2
            )
        return squares @ squared_lengths


@dataclass(frozen=True)
class Autoencoder(PointInference):
    """Inference by an encoder that gives one value for the codes, and learns to reconstruct."""

    encoder: str | Network
    is_tied: bool
    corruption: Corruption | None
    penalties: Penalties

    is_network, has_smooth_codes, uses_noise = True, True, False

    def __post_init__(self) -> None:
        if isinstance(self.encoder, str):
            check_choice("A named encoder", self.encoder, ACTIVATIONS)
        elif self.is_tied or self._is_contractive:
            raise ValueError(
                "tied, contraction and higher_order need the built-in layer. Name its activation "
                "as the encoder; for depth, stack such layers with ebm.pretrain."
            )
        if self.penalties.sparsity_target is not None and self.encoder != "sigmoid":
            raise ValueError('sparsity_target is a probability, so it needs encoder="sigmoid".')

    @property
    def is_tied_network(self) -> bool:
        return self.is_tied

    @property
    def draws_its_weights(self) -> bool:
        return isinstance(self.encoder, str | MLP)

    @property
    def _is_contractive(self) -> bool:
        return bool(self.penalties.contraction or self.penalties.higher_order)

    def why_unsupported(self, posterior: Target) -> str | None:
        if len(posterior.layers) != 1 or not posterior.layers[0].family.is_gaussian:
            return "it needs one hidden layer of real codes."
        if isinstance(self.encoder, str) and len(posterior.links) != 1:
            return "its built-in layer mirrors one linear child. Give a network as the encoder."
        if posterior.layers[0].has_nonnegative_prior and self.encoder not in (
            "sigmoid",
            "relu",
        ):
            return 'the codes are non-negative. Use encoder="relu".'
        return why_no_guide_applies(posterior)

    def init(self, key: Key, batch: Batch) -> Weights:
        if isinstance(self.encoder, Network):
            return encoders.first_weights(self.encoder, key, batch)
        atoms = batch.posterior.links[0].weight
        bias = batch.model.ops.xp.zeros_like(atoms.reshape((len(atoms), -1))[:, 0])
        return {"bias": bias} if self.is_tied else {"bias": bias, "weight": 1.0 * atoms}

    def stage(self, link: Link, weights: Weights) -> Stage:
        assert isinstance(self.encoder, str)
        return Stage.up(link, weights.get("weight", link.weight), weights["bias"], self.encoder)

    def codes(self, batch: Batch, weights: Weights) -> Codes:
        if isinstance(self.encoder, Network):
            return Codes(encoders.codes(self.encoder, weights, batch))
        (layer,) = batch.hidden
        links = batch.model.links_from(layer.name, batch.visible)
        (link,) = (x for x in links if x.child in batch.visible)
        return Codes({layer.name: self.stage(link, weights)(link.value)})

    def noisy_codes(self, key: Key, batch: Batch, weights: Weights) -> Values:
        """The codes of the rows after any corruption."""
        if self.corruption is not None:
            batch = replace(batch, visible=self.corruption(key, batch.visible))
        return self.codes(batch, weights).means

    def phase(self, key: Key, batch: Batch, weights: Weights) -> Phase:
        corruption_key, nearby_key = backend(key).split(key)
        codes = self.noisy_codes(corruption_key, batch, weights)
        return Phase(self.penalized(nearby_key, batch, weights, codes), detached(codes))

    def penalized(self, key: Key, batch: Batch, weights: Weights, codes: Values) -> Array:
        """The log density of each row and its codes, less the penalties."""
        posterior = batch.posterior
        score = posterior.log_density(codes) - self.penalties.on_means(codes[posterior.names[0]])
        if not self._is_contractive:
            return score
        (link,) = posterior.links
        return score - self.penalties.on_jacobian(key, self.stage(link, weights), link.value)
