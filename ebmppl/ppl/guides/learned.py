"""The guides that learn to find codes in one pass."""

from __future__ import annotations

from typing import Any

from ebmppl.errors import check_choice, check_count, check_positive
from ebmppl.posteriors import amortized, autoencoders, predictive
from ebmppl.posteriors.marginalized import Marginalized
from ebmppl.posteriors.networks import MLP, Network, Plain
from ebmppl.posteriors.stages import Unrolled
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.iterative import MAX_STEPS, checked_budget
from ebmppl.ppl.host.protocol import Host, Model

_TEACHING_TOLERANCE = 0.03
"""The tolerance for the codes that an encoder learns from. Its own error is far larger."""


class PSDGuide(BoundGuide):
    """Predictive sparse decomposition (Kavukcuoglu, Ranzato and LeCun 2008).

    In training, the codes minimize −log p(x, h) + (α/2) |h − f(x)|², starting from the encoder's
    guess f(x), and the model and the encoder both descend that sum. Afterwards `encode` is f(x).

    Args:
        model: a model with one layer of codes, under one linear child.
        alpha: α. A larger one makes codes easier to predict, and further from the model's own.
        encoder: "shrink" for f(x) = gain · shrink(W x + bias, threshold), which has exact zeros,
            or "tanh" for gain · tanh(W x + bias). Or a network that returns the codes, as for
            `AmortizedGuide`. Under a `Convolution`, one that can't take flat rows gets images, and
            gives maps: with the channels last in Flax, and first in torch and Equinox.
        tied: whether W is the dictionary, with a learned scale for each atom.
        num_refinements: steps of `MAPGuide`'s solver for `encode` to take from f(x).
        tolerance, max_steps: as for `MAPGuide`, for the codes in training.
        name: the prefix of its params' names.
    """

    def __init__(
        self,
        model: Model,
        *,
        alpha: float = 1.0,
        encoder: Any = "shrink",
        tied: bool = False,
        num_refinements: int = 0,
        tolerance: float = _TEACHING_TOLERANCE,
        max_steps: int = MAX_STEPS,
        name: str = "psd",
    ) -> None:
        budget, alpha = checked_budget(tolerance, max_steps), check_positive("alpha", alpha)
        steps = _refinements(num_refinements)
        if isinstance(encoder, str):
            check_choice("A named encoder", encoder, ["shrink", "tanh"])
            core: Any = predictive.PSD(budget, steps, alpha, encoder, bool(tied))
        elif tied:
            raise ValueError(
                'tied needs the built-in layer. Give "shrink" or "tanh" as the encoder.'
            )
        else:
            core = predictive.NetworkPSD(budget, steps, alpha, network_of(self.host, encoder))
        super().__init__(model, core, name)


class LISTAGuide(BoundGuide):
    """Unrolled shrinkage with learned weights (Gregor and LeCun 2010).

    The first layer is h = shrink(W x), and each later one is h = shrink(W x + S h). Before
    training, that is `num_layers` steps of ISTA from 0. It learns to predict `MAPGuide`'s codes,
    in squared error, and those are the codes that train the model.

    Args:
        model: a model with one layer of sparse codes, under one `LinearNormal`.
        num_layers: the number of shrinkages. The default has one recurrent layer.
        num_refinements, tolerance, max_steps, name: as for `PSDGuide`.
    """

    _works_untrained = True

    def __init__(
        self,
        model: Model,
        num_layers: int = 2,
        *,
        num_refinements: int = 0,
        tolerance: float = _TEACHING_TOLERANCE,
        max_steps: int = MAX_STEPS,
        name: str = "lista",
    ) -> None:
        counts = _refinements(num_refinements), check_count("num_layers", num_layers)
        super().__init__(
            model, predictive.LISTA(checked_budget(tolerance, max_steps), *counts), name
        )


class AmortizedGuide(BoundGuide):
    """A network that gives each hidden site's factor, trained on the ELBO.

    The ELBO and its gradient are exact where they have a closed form. Elsewhere they are sampled
    without bias: continuous parts by reparametrization, and discrete ones by the score function.

    The network takes the visible sites' values. For a discrete site it gives logits; for a real
    one, a loc and a scale; and for `SpikeAndSlab`, all three. It may return them as a tuple, or
    side by side in one array, whose scales are then put through softplus. For several hidden
    sites, it returns a dict by name, or one array of them all in the model's order.

    Args:
        model: a model function.
        encoder: an `ebm.MLP`, which is the default, or your own: a torch module on Pyro, and a
            Flax or Equinox one on NumPyro. A copy is trained, in evaluation mode. Equinox's is
            called on one row at a time. Or "layerwise": each hidden site is then drawn given the
            one below, with logits linear in it, and an undirected top layer is summed out.
        num_samples: draws for each row; by default 1, or 4 if there are discrete parts.
        num_refinements: sweeps of mean field to take from the network's factors.
        name: the prefix of its params' names.
    """

    def __init__(
        self,
        model: Model,
        encoder: Any = None,
        *,
        num_samples: int | None = None,
        num_refinements: int = 0,
        name: str = "encoder",
    ) -> None:
        count = None if num_samples is None else check_count("num_samples", num_samples)
        settings = count, _refinements(num_refinements)
        if isinstance(encoder, str):
            check_choice("A named encoder", encoder, ["layerwise"])
            super().__init__(model, amortized.Layerwise(*settings), name)
        else:
            super().__init__(
                model, amortized.Factorized(*settings, network_of(self.host, encoder)), name
            )


class AutoencoderGuide(BoundGuide):
    """An auto-encoder's encoder f, which gives one value for the codes. The model is its decoder.

    Training raises log p(x, h) at h = f(x̃), less the penalties below, where x̃ is x or a corrupted
    copy. An L1 penalty is the model's own Laplace prior, as in `models.Decoder(..., l1=0.1)`.

    Args:
        model: a model with one layer of real codes, such as `models.Decoder`.
        encoder: the activation of f(x) = activation(W x + bias): "sigmoid", "tanh", "relu" or
            "linear". Or a network that returns the codes, as for `AmortizedGuide`.
        tied: whether W is the decoder's dictionary.
        corruption: "gaussian" adds noise of scale `corruption_level`. "masking" sets that share of
            the entries to 0, and "salt_and_pepper" sets them to 0 or 1 (Vincent et al. 2010).
        corruption_level: see `corruption`.
        marginalized: whether to average the loss over the corruption in closed form, and draw none
            (Chen et al. 2012, 2014). That is exact for the "linear" encoder of Normal rows, and
            otherwise right to second order in the noise, with the codes taken as uncorrelated.
        sparsity_target: for sigmoid codes, the mean that each should have over a batch.
        sparsity_weight: the weight of Σ KL(sparsity_target ‖ that mean).
        contraction: the weight of |J(x)|², for the Jacobian J of f (Rifai, Vincent et al. 2011).
        higher_order: the weight of |J(x) − J(x + ε)|² (Rifai, Mesnil et al. 2011).
        higher_order_scale: the scale of the Normal noise ε.
        name: the prefix of its params' names.
    """

    def __init__(
        self,
        model: Model,
        encoder: Any = "sigmoid",
        *,
        tied: bool = False,
        corruption: str | None = None,
        corruption_level: float = 0.3,
        marginalized: bool = False,
        sparsity_target: float | None = None,
        sparsity_weight: float = 1.0,
        contraction: float = 0.0,
        higher_order: float = 0.0,
        higher_order_scale: float = 0.1,
        name: str = "autoencoder",
    ) -> None:
        penalties = autoencoders.Penalties(
            sparsity_target, sparsity_weight, contraction, higher_order, higher_order_scale
        )
        noise = (
            None if corruption is None else autoencoders.Corruption(corruption, corruption_level)
        )
        network = encoder if isinstance(encoder, str) else network_of(self.host, encoder)
        kind = Marginalized if marginalized else autoencoders.Autoencoder
        super().__init__(model, kind(network, bool(tied), noise, penalties), name)


def network_of(host: Host, encoder: Any) -> Network:
    """Adapt a caller's `encoder` to a `Network`. None gives the default `MLP`."""
    if encoder is None or isinstance(encoder, Network):
        return encoder or MLP()
    if isinstance(encoder, Unrolled):
        return Plain(encoder)
    if (network := host.network(encoder)) is None:
        own = "a torch module" if host.name == "pyro" else "a Flax or Equinox module"
        raise TypeError(f"encoder must be an ebm.MLP or {own}, but it is {encoder!r:.80}.")
    return network


def _refinements(count: int) -> int:
    return check_count("num_refinements", count, minimum=0)
