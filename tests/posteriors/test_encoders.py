"""A person's own network as the encoder of PSD, and the further ways to find and sample codes."""

import numpy as np
import pytest
from scipy import optimize, special

from tests import networks, oracle
from tests.checks import Z, assert_close, last_draws
from tests.networks import each_library

QUIET = {"seed": 0, "progress_bar": False}
RNG = np.random.default_rng(0)


def one_step(ppl, model, rows, guide, start):
    """The gradient that one plain step of `fit` takes, from these params."""
    model, guide = (ppl.ebm.with_params(x, start) for x in (model, guide))
    options = {"num_epochs": 1, "batch_size": len(rows), "center": False, **QUIET}
    end = ppl.ebm.fit(model, rows, guide, optimizer=ppl.sgd(0.01), **options).params
    return {name: (np.asarray(end[name]) - x) / 0.01 for name, x in start.items()}


@each_library
def test_psd_teaches_a_network_the_codes_and_its_weights_go_back(ppl, library):
    """Under orthonormal atoms, the mode is each coefficient shrunk by λ."""
    ebm, atoms, rows = ppl.ebm, np.linalg.qr(RNG.normal(size=(3, 3)))[0], RNG.normal(size=(400, 3))
    model = ebm.freeze(
        ebm.with_params(ebm.models.SparseCoding(3, 3, prior_scale=2.0), {"D": atoms})
    )
    encoder, options = (
        networks.mlp(library, 3, 3, width=24),
        {"num_epochs": 60, "learning_rate": 0.03},
    )
    result = ebm.fit(model, rows, ebm.PSDGuide(model, encoder=encoder), **options, **QUIET)
    codes = np.asarray(ebm.encode(model, rows, result.guide)["h"])
    mode = rows @ atoms.T - (rows @ atoms.T).clip(-0.5, 0.5)
    best_line = ((mode - rows @ np.linalg.lstsq(rows, mode)[0]) ** 2).mean()
    assert ((codes - mode) ** 2).mean() < best_line
    assert_close(
        networks.applied(ppl, library, ebm.update_module(encoder, result.params), rows), codes
    )


@each_library
def test_a_bare_convolution_gets_images_in_its_own_librarys_layout(ppl, library):
    ebm, images = ppl.ebm, RNG.normal(size=(20, 4, 5))
    model, encoder = (
        ebm.models.ConvolutionalSparseCoding((4, 5), 2, 2),
        networks.convolution(library, 2, 2),
    )
    result = ebm.fit(model, images, ebm.PSDGuide(model, encoder=encoder), num_epochs=2, **QUIET)
    codes, is_last = (
        ebm.encode(result.model, images, result.guide)["h"],
        library in ("nnx", "linen"),
    )
    inputs = images[..., None] if is_last else images[:, None]
    maps = networks.applied(ppl, library, ebm.update_module(encoder, result.params), inputs)
    assert_close(codes, np.moveaxis(maps, -1, 1) if is_last else maps)
    with pytest.raises(ValueError, match="must return 24 codes for each"):
        ebm.fit(model, images, ebm.PSDGuide(model, encoder=networks.convolution(library, 3, 2)))


def test_a_network_cannot_be_tied(ppl):
    with pytest.raises(ValueError, match="tied needs the built-in layer"):
        ppl.ebm.PSDGuide(ppl.ebm.models.SparseCoding(3, 3), encoder=ppl.ebm.MLP(), tied=True)


def corruptions(kind, level, x):
    """Every corruption of a row, and its probability. For Normal noise, a quadrature rule."""
    if kind == "gaussian":
        nodes, weights = np.polynomial.hermite_e.hermegauss(5)
        each = [(value + level * nodes, weights / weights.sum()) for value in x]
    else:
        probs = [1 - level, level, 0] if kind == "masking" else [1 - level, level / 2, level / 2]
        each = [(np.array([value, 0, 1]), np.array(probs)) for value in x]
    values, probs = (
        np.stack(np.meshgrid(*part), -1).reshape(-1, len(x)) for part in zip(*each, strict=True)
    )
    return values, probs.prod(-1)


@pytest.mark.ci_host("pyro", both=["linear-masking-0.4"])
@pytest.mark.parametrize(
    ("activation", "kind", "level"),
    [
        ("linear", "masking", 0.4),
        ("linear", "gaussian", 0.7),
        ("linear", "salt_and_pepper", 0.4),
        ("sigmoid", "gaussian", 0.3),
    ],
)
def test_the_marginalized_gradient_is_that_of_the_expected_loss(ppl, activation, kind, level):
    """The sigmoid's oracle is the formula of Chen et al. (2014), from numerical derivatives."""
    is_linear, rng = activation == "linear", np.random.default_rng(1)
    rows = rng.normal(size=(4, 3)) if is_linear else rng.integers(2, size=(4, 3))
    rows = (rows - rows.mean(0)) / rows.std(0) if is_linear else rows
    shapes = {"D": (2, 3), "b": (3,), "autoencoder.weight": (2, 3), "autoencoder.bias": (2,)}
    start = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    model = ppl.ebm.models.Decoder(3, 2, visible="normal" if is_linear else "bernoulli")
    options = {"corruption": kind, "corruption_level": level, "marginalized": True}

    def loss(p, x):
        W, c = p["autoencoder.weight"], p["autoencoder.bias"]
        if is_linear:
            noisy, probs = corruptions(kind, level, x)
            return 0.5 * probs @ (((noisy @ W.T + c) @ p["D"] + p["b"] - x) ** 2).sum(-1)

        def cross_entropy(h):
            return -special.log_expit((2 * x - 1) * (h @ p["D"] + p["b"])).sum(-1)

        h, d = special.expit(W @ x + c), 0.01 * np.eye(2)
        curvature = (cross_entropy(h + d) + cross_entropy(h - d) - 2 * cross_entropy(h)) / 1e-4
        return cross_entropy(h) + 0.5 * level**2 * curvature @ (
            ((h * (1 - h))[:, None] * W) ** 2
        ).sum(1)

    found = one_step(
        ppl, model, rows, ppl.ebm.AutoencoderGuide(model, activation, **options), start
    )
    for name, slope in oracle.gradient(
        lambda p: -np.mean([loss(p, x) for x in rows]), start
    ).items():
        assert_close(found[name], slope, 1e-3)


def test_marginalizing_needs_a_corruption(ppl):
    with pytest.raises(ValueError, match="marginalized needs a corruption"):
        ppl.ebm.AutoencoderGuide(ppl.ebm.models.Decoder(3, 2), marginalized=True)


@pytest.mark.parametrize("visible", ["normal", "bernoulli"])
def test_a_step_of_jacobian_noise_has_the_covariance_of_the_tangents(ppl, visible):
    rng, ebm, count = np.random.default_rng(2), ppl.ebm, 20_000
    D, W, x = rng.normal(size=(2, 3)), 2 * rng.normal(size=(2, 3)), np.array([1.0, 0, 0])
    params = {"D": D, "b": np.zeros(3), "autoencoder.weight": W, "autoencoder.bias": np.zeros(2)}
    guide = ebm.with_params(ebm.AutoencoderGuide(ebm.models.Decoder(3, 2, visible=visible)), params)
    options = {"num_chains": count, "num_warmup": 0, "num_samples": 2, "init_values": {"v": x}}
    draws = ebm.run_chains(ebm.DenoisingChain(guide, jacobian_noise=0.5), **options, **QUIET)

    def whitened(x, h):
        """The noise that led from each row to its codes."""
        codes = special.expit(x @ W.T)
        J = (codes * (1 - codes))[..., None] * W
        return np.linalg.solve(0.5 * J @ J.mT, (h - codes)[..., None])[..., 0]

    h = draws.posterior["h"].values.astype(float)
    means = h[:, 0] @ D if visible == "normal" else special.expit(h[:, 0] @ D)
    for noise in (whitened(x, h[:, 0]), whitened(means, h[:, 1])):
        assert_close(noise.T @ noise / count, np.eye(2), Z * (2 / count) ** 0.5)
    if visible == "normal":
        assert_close(last_draws(draws)["v"], h[:, 1] @ D)


def anchored(ppl, anchors):
    def model(v=None):
        D = ppl.param("D", ppl.array(anchors))
        with ppl.ebm.data_plate(v):
            h = ppl.sample(
                "h", ppl.dist.Laplace(0.0, ppl.array(np.full(len(anchors), 4))).to_event(1)
            )
            ppl.sample("v", ppl.ebm.LinearNormal(h, D, 0.5), obs=v)

    return model


def test_local_codes_and_their_gradient_are_those_of_the_papers_objective(ppl):
    anchors, rows = RNG.normal(size=(5, 2)), RNG.normal(size=(6, 2))

    def cost(D, x, h):
        penalty = 0.25 + 0.3 * ((x - D) ** 2).sum(-1) / 0.25
        return 0.5 * ((x - h @ D) ** 2).sum() / 0.25 + abs(h) @ penalty

    def solved(x):
        options = {"bounds": [(0, None)] * 10, "tol": 1e-14}
        parts = optimize.minimize(
            lambda z: cost(anchors, x, z[:5] - z[5:]) + 50 * z[:5] @ z[5:], np.zeros(10), **options
        ).x
        return parts[:5] - parts[5:]

    model, codes = anchored(ppl, anchors), np.array([solved(x) for x in rows])
    guide, start = ppl.ebm.MAPGuide(model, locality=0.3, tolerance=1e-5), {"D": anchors}
    assert_close(ppl.ebm.encode(ppl.ebm.with_params(model, start), rows, guide)["h"], codes, 1e-3)
    slope = oracle.gradient(
        lambda p: -np.mean([cost(p["D"], *x) for x in zip(rows, codes, strict=True)]), start
    )
    assert_close(one_step(ppl, model, rows, guide, start)["D"], slope["D"], 2e-3)


@pytest.mark.ci_host("pyro")
def test_local_coding_puts_its_anchors_on_the_datas_manifold(ppl):
    angles = RNG.uniform(0, 2 * np.pi, 600)
    rows, model = (
        3 * np.stack([np.cos(angles), np.sin(angles)], 1),
        anchored(ppl, RNG.normal(size=(12, 2))),
    )
    guide = ppl.ebm.MAPGuide(model, locality=0.2)
    result = ppl.ebm.fit(model, rows / 2.1, guide, num_epochs=30, **QUIET)
    codes, anchors = (
        np.asarray(ppl.ebm.encode(result.model, rows / 2.1, guide)["h"]),
        np.asarray(result.params["D"]),
    )
    distances = np.linalg.norm(rows[:, None] / 2.1 - anchors, axis=-1)
    assert (abs(codes) * distances).sum() / abs(codes).sum() < 0.5 * 3 / 2.1


@pytest.mark.quick
def test_a_later_call_of_encode_sees_whatever_has_changed(ppl):
    """The reading of a ready-made model is kept from one call to the next."""
    ebm, rng = ppl.ebm, np.random.default_rng(0)
    D, rows = ppl.array(np.eye(3)), rng.normal(size=(2, 5, 3))
    model = ebm.with_params(ebm.models.SparseCoding(3, 3), {"D": D})
    guide = ebm.MAPGuide(model)

    def check(x):
        assert_close(ebm.encode(model, x, guide)["h"], ebm.encode(model, x)["h"], 1e-3)

    for x in (*rows, rows[0, :2], rows[0].astype(int)):
        check(x)
    with pytest.raises(ValueError, match="NaN"):
        ebm.encode(model, np.where(rows[0] > 1, np.nan, rows[0]), guide)
    with pytest.raises(ValueError, match="shape"):
        ebm.encode(model, rows[0, :, :2], guide)
    if ppl.name == "pyro":
        check(rows[0])
        model.params["D"].data[:] = D.flip(0)
        check(rows[0])
        __import__("pyro").param("data_scale", ppl.array(0.1))
        check(rows[0])
