import itertools

import numpy as np
import pytest
from scipy import special, stats

from tests import oracle
from tests.checks import ALPHA, Z, assert_close, last_draws

RNG = np.random.default_rng(0)
SHAPES = {"D": (2, 3), "b": 3, "autoencoder.weight": (2, 3), "autoencoder.bias": 2}
PARAMS = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}
BITS = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
ACTIVATIONS = {
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda x: x.clip(0),
    "linear": lambda x: x,
}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
NOISES = np.array(list(itertools.product(NODES, repeat=3)))
NOISE_PROBS = np.prod(list(itertools.product(WEIGHTS / WEIGHTS.sum(), repeat=3)), axis=1)


def encoded(p, x, kind="sigmoid"):
    return ACTIVATIONS[kind](x @ p.get("autoencoder.weight", p["D"]).T + p["autoencoder.bias"])


def jacobian(p, x, kind="sigmoid"):
    return (
        np.stack([encoded(p, x + d, kind) - encoded(p, x - d, kind) for d in 1e-4 * np.eye(3)], -1)
        / 2e-4
    )


def cross_entropy(p, x, codes):
    return -special.log_expit((2 * x - 1) * (codes @ p["D"] + p["b"])).sum(-1)


def corruptions(kind, level):
    """The chance of each corrupted row of bits, given each clean one."""
    flips = np.array([0, level] if kind == "masking" else [level / 2, level / 2])[BITS.astype(int)]
    return np.where(BITS[:, None] == BITS, 1 - flips[:, None], flips[:, None]).prod(-1)


def check_gradient(ppl, model, params, rows, loss, tolerance=1e-4, **options):
    guide = ppl.ebm.with_params(ppl.ebm.AutoencoderGuide(model, **options), params)
    svi = ppl.svi(ppl.ebm.with_params(model, params), ppl.stock_elbo(), 1 / len(rows), guide)
    svi.step(ppl.array(rows))
    for name, slope in oracle.gradient(loss, params, 1e-4).items():
        assert_close(params[name] - svi.params[name], slope, tolerance)


@pytest.mark.parametrize(
    ("kind", "tied"), [("sigmoid", True), ("tanh", False), ("relu", True), ("linear", False)]
)
def test_the_contractive_loss_has_the_whole_jacobian(ppl, kind, tied):
    params = {name: x for name, x in PARAMS.items() if not (tied and name.endswith("weight"))}

    def loss(p):
        penalty = 0.3 * (jacobian(p, BITS, kind) ** 2).sum((1, 2))
        return (cross_entropy(p, BITS, encoded(p, BITS, kind)) + penalty).mean()

    check_gradient(
        ppl,
        ppl.ebm.models.Decoder(3, 2),
        params,
        BITS,
        loss,
        encoder=kind,
        tied=tied,
        contraction=0.3,
    )


@pytest.mark.quick
def test_the_sparse_losses_are_l1_and_kl(ppl):
    params = PARAMS | {"D": PARAMS["D"] / np.linalg.norm(PARAMS["D"], axis=1, keepdims=True)}
    own, rows = {name: x for name, x in params.items() if name != "D"}, RNG.normal(size=(5, 3))

    def loss(p):
        codes = encoded(params | p, rows)
        kl = special.rel_entr(0.1, codes.mean(0)) + special.rel_entr(0.9, 1 - codes.mean(0))
        error = 0.5 * ((rows - codes @ params["D"] - p["b"]) ** 2).sum(-1)
        return (error + 0.4 * abs(codes).sum(-1)).mean() + 2 * kl.sum()

    model = ppl.ebm.with_params(
        ppl.ebm.models.Decoder(3, 2, visible="normal", l1=0.4), {"D": params["D"]}
    )
    check_gradient(
        ppl, ppl.ebm.freeze(model, "D"), own, rows, loss, sparsity_target=0.1, sparsity_weight=2.0
    )


@pytest.mark.parametrize("kind", ["masking", "salt_and_pepper", "gaussian", "higher order"])
def test_the_random_losses_have_their_expected_gradients(ppl, kind):
    x, count = BITS[5], 400_000

    def loss(p):
        if kind == "higher order":
            change = ((jacobian(p, x) - jacobian(p, x + 0.4 * NOISES)) ** 2).sum((1, 2))
            return cross_entropy(p, x, encoded(p, x)) + 20 * NOISE_PROBS @ change
        probs, seen = (
            (NOISE_PROBS, x + 0.4 * NOISES)
            if kind == "gaussian"
            else (corruptions(kind, 0.4)[5], BITS)
        )
        return probs @ cross_entropy(p, x, encoded(p, seen))

    options = {"corruption": kind, "corruption_level": 0.4}
    options = (
        {"higher_order": 20.0, "higher_order_scale": 0.4} if kind == "higher order" else options
    )
    model, rows = ppl.ebm.models.Decoder(3, 2), np.tile(x, (count, 1))
    check_gradient(ppl, model, PARAMS, rows, loss, Z / np.sqrt(count), **options)


@pytest.mark.quick
def test_the_denoising_chain_has_its_transitions_stationary_distribution(ppl):
    ebm = ppl.ebm
    guide = ebm.AutoencoderGuide(
        ebm.models.Decoder(3, 2), corruption="masking", corruption_level=0.4
    )
    decoded = np.exp(-cross_entropy(PARAMS, BITS, encoded(PARAMS, BITS)[:, None]))
    transition = corruptions("masking", 0.4) @ decoded
    kernel = ebm.DenoisingChain(ebm.with_params(guide, PARAMS))
    for steps in (1, 20):
        options = {"num_warmup": steps - 1, "num_samples": 1, "init_values": {"v": BITS[5]}}
        v = last_draws(ebm.run_chains(kernel, num_chains=20_000, progress_bar=False, **options))[
            "v"
        ]
        expected = 20_000 * np.linalg.matrix_power(transition, steps)[5]
        assert stats.chisquare(np.bincount(v @ [4, 2, 1], minlength=8), expected).pvalue > ALPHA


@pytest.mark.slow
def test_a_linear_autoencoder_finds_the_principal_subspace_and_a_network_can_encode(ppl):
    rows = RNG.normal(size=(300, 4)) * [3, 2, 0.5, 0.3]
    model, least = (
        ppl.ebm.models.Decoder(4, 2, visible="normal"),
        np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:2].sum(),
    )
    for encoder in ("linear", ppl.ebm.MLP([])):
        guide = ppl.ebm.AutoencoderGuide(model, encoder)
        result = ppl.ebm.fit(model, rows, guide, num_epochs=100, seed=0, progress_bar=False)
        means = ppl.ebm.decode(result.model, ppl.ebm.encode(result.model, rows, result.guide))["v"]
        assert ((rows - np.asarray(means)) ** 2).sum(-1).mean() == pytest.approx(least, rel=0.01)


def test_options_that_do_not_go_together_are_named(ppl):
    ebm, model = ppl.ebm, ppl.ebm.models.Decoder(3, 2)
    with pytest.raises(ValueError, match="need the built-in layer"):
        ebm.AutoencoderGuide(model, ebm.MLP(), contraction=0.1)
    with pytest.raises(ValueError, match='needs encoder="sigmoid"'):
        ebm.AutoencoderGuide(model, "relu", sparsity_target=0.1)
    with pytest.raises(ValueError, match="corruption_level must be above 0 and at most 1"):
        ebm.AutoencoderGuide(model, corruption="masking", corruption_level=2)
    with pytest.raises(ValueError, match="trained with a corruption"):
        ebm.DenoisingChain(ebm.AutoencoderGuide(model))
