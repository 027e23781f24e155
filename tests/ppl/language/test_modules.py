"""A person's own networks in a model: their weights, their modes, and their axis of rows."""

import numpy as np
import pytest
from scipy import special, stats

import ebmppl
from tests import networks
from tests.checks import Z, assert_close, last_draws
from tests.networks import each_library, numpy

ROWS = np.random.default_rng(0).normal(size=(40, 2))
QUIET = {"seed": 0, "progress_bar": False}
INITIAL = "ignore:The params .* have their initial values"


def trained(ppl, model):
    objective = ppl.ebm.MarginRanking()
    return ppl.ebm.fit(model, ROWS, objective=objective, num_epochs=3, **QUIET)


@each_library
def test_trained_weights_go_back_into_a_models_network(ppl, library, tmp_path):
    module = networks.mlp(library, 2, 1)
    model = networks.energy_model(ppl, library, module)
    result = trained(ppl, model)
    with pytest.warns(ebmppl.EbmpplWarning, match="may be untrained"):
        before = ppl.ebm.free_energy(model, ROWS)
    expected = np.asarray(ppl.ebm.free_energy(result.model, ROWS))
    assert abs(np.asarray(before) - expected).max() > 0.01

    ppl.ebm.save(tmp_path / "E.safetensors", result.params)
    updated = ppl.ebm.update_module(module, ppl.ebm.load(tmp_path / "E.safetensors"))
    energies = networks.applied(ppl, library, updated, ROWS)[:, 0]
    assert_close(energies - stats.norm.logpdf(ROWS).sum(-1), expected)
    if library in ("torch", "nnx"):
        assert updated is module
        assert_close(ppl.ebm.free_energy(model, ROWS), expected)


def test_a_network_that_was_trained_in_place_since_brings_no_warning(on_pyro):
    import torch

    module = networks.mlp("torch", 2, 1)
    model = networks.energy_model(on_pyro, "torch", module)
    trained(on_pyro, model)
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    module(on_pyro.array(ROWS)).square().sum().backward()
    optimizer.step()
    assert np.isfinite(on_pyro.ebm.free_energy(model, ROWS).numpy()).all()


def test_like_networks_are_told_apart_by_name_and_an_unlike_one_is_refused(ppl):
    library = networks.usual(ppl)
    first, second = (networks.mlp(library, 2, 1) for _ in range(2))

    def model(v=None):
        a, b = (networks.registered(library, n, x, 2) for n, x in (("A", first), ("B", second)))
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(ppl.array([0, 0]), 1.0).to_event(1), obs=v)
            ppl.factor("energy", (a(v) - 2 * b(v))[..., 0])

    result = trained(ppl, model)
    with pytest.raises(ValueError, match="'A', 'B' are all here"):
        ppl.ebm.update_module(first, result.params)
    with pytest.raises(ValueError, match="holds no network like"):
        ppl.ebm.update_module(networks.mlp(library, 2, 1, width=3), result.params)
    with pytest.raises(TypeError, match="pass result.params"):
        ppl.ebm.update_module(first, result)
    for name, module in (("A", first), ("B", second)):
        ppl.ebm.update_module(module, result.params, name)
    assert_close(ppl.ebm.free_energy(model, ROWS), ppl.ebm.free_energy(result.model, ROWS))


@each_library
def test_a_classifiers_network_is_updated_too(ppl, library):
    module, labels = networks.mlp(library, 2, 3), np.eye(3)[np.arange(40) % 3]
    result = ppl.ebm.fit(ppl.ebm.models.Classifier(module), (ROWS, labels), num_epochs=2, **QUIET)
    name = "" if library == "linen" else None
    logits = networks.applied(
        ppl, library, ppl.ebm.update_module(module, result.params, name), ROWS
    )
    assert_close(ppl.ebm.encode(result.model, (ROWS, None))["y"], special.softmax(logits, -1))


def test_a_pyro_module_gets_its_constrained_params(on_pyro):
    from pyro.nn import PyroModule, PyroParam

    ppl = on_pyro

    class Energy(PyroModule):
        def __init__(self):
            super().__init__()
            self.scale = PyroParam(ppl.array([2.0, 3.0]), ppl.dist.constraints.positive)

        def forward(self, v=None):
            with ppl.ebm.data_plate(v):
                ppl.sample("v", ppl.dist.Normal(0.0, self.scale).to_event(1), obs=v)

    model = Energy()
    result = ppl.ebm.fit(model, ROWS, **QUIET)
    assert_close(numpy(ppl.ebm.update_module(model, result.params).scale), result.params["scale"])


@pytest.mark.filterwarnings(INITIAL)
@pytest.mark.parametrize("middle", ["dropout", "batch", "spectral"])
def test_a_layer_in_training_mode_is_refused_and_works_in_evaluation_mode(ppl, middle):
    library = networks.usual(ppl)
    module = networks.mlp(library, 2, 1, middle)
    model, ebm = networks.energy_model(ppl, library, module), ppl.ebm
    module.eval()
    expected = networks.applied(ppl, library, module, ROWS)[:, 0] - stats.norm.logpdf(ROWS).sum(-1)
    module.train()
    uses = [
        lambda: trained(ppl, model),
        lambda: ebm.free_energy(model, ROWS),
        lambda: ebm.run_chains(ebm.Langevin(model), num_samples=1, **QUIET),
        lambda: ppl.svi(model, ebm.MarginRanking(), 0.0).step(ppl.array(ROWS)),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="(random numbers|mutable state).*evaluation mode"):
            use()

    module.eval()
    assert_close(ebm.free_energy(model, ROWS), expected)  # so no statistic has moved
    result = trained(ppl, model)
    draws = ebm.run_chains(ebm.Langevin(result.model), num_warmup=0, num_samples=2, **QUIET)
    last = last_draws(draws)["v"]
    assert_close(draws.sample_stats["lp"][:, -1], -ebm.free_energy(result.model, last))


@pytest.mark.filterwarnings(INITIAL)
def test_torchs_older_spectral_norm_is_refused_for_its_state(on_pyro):
    import torch

    module = torch.nn.Sequential(
        torch.nn.utils.spectral_norm(torch.nn.Linear(2, 4)), torch.nn.Tanh()
    )
    with pytest.raises(ValueError, match="mutable state of 'Linear'"):
        trained(on_pyro, networks.energy_model(on_pyro, "torch", module))


@pytest.mark.slow
def test_linens_dropout_and_collections_are_refused_for_their_true_reasons(on_numpyro):
    linen, ppl = pytest.importorskip("flax.linen"), on_numpyro
    import numpyro
    from numpyro.contrib.module import flax_module

    def model(v, layer, **options):
        module = linen.Sequential([layer, linen.Dense(1)])
        network = flax_module("E", module, input_shape=(1, 2), **options)
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(ppl.array([0, 0]), 1.0).to_event(1), obs=v)
            ppl.factor("energy", network(v, rngs={"dropout": numpyro.prng_key()})[..., 0])

    dropout = linen.Dropout(0.5, deterministic=False)
    with pytest.raises(ValueError, match="'energy' depend on random numbers"):
        trained(ppl, lambda v: model(v, dropout, apply_rng=["dropout"]))
    with pytest.raises(ValueError, match="'E' is declared with mutable collections"):
        trained(ppl, lambda v: model(v, linen.BatchNorm(False), mutable=["batch_stats"]))


def test_noise_on_a_couplings_weight_is_warned_of(on_pyro):
    import torch

    ppl = on_pyro

    def model(v):
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(torch.zeros(2), 1.0).to_event(1), obs=v)
            h = ppl.sample("h", ppl.dist.Bernoulli(torch.full((9,), 0.5)).to_event(1))
            ppl.ebm.couple("vh", v, torch.nn.functional.dropout(torch.ones(2, 9)), h)

    with pytest.warns(ebmppl.EbmpplWarning, match="'vh' depend on random.*kept throughout"):
        ppl.ebm.free_energy(model, ROWS)


WEIGHT = np.random.default_rng(1).normal(size=(4, 1))


def flattening(xp, v, W):
    """Without an axis of rows, this fails."""
    return xp.tanh(v.reshape((len(v), -1)) @ W)[:, 0]


def centering(xp, v, W):
    """Without one, this runs, and takes the mean over the wrong axis."""
    x = v - v.mean(1)[:, None]
    return xp.tanh(x.reshape((*x.shape[:-2], 4)) @ W)[..., 0]


@pytest.mark.ci_host("pyro", both=["flattening"])
@pytest.mark.parametrize("network", [flattening, centering])
def test_an_energy_that_needs_an_axis_of_rows_is_sampled_without_data(ppl, network):
    def model(v=None):
        with ppl.ebm.data_plate(v):
            v = ppl.sample(
                "v", ppl.dist.Normal(ppl.array(np.zeros((2, 2))), 1.0).to_event(2), obs=v
            )
            ppl.factor("energy", 2 * network(ppl.xp, v, ppl.array(WEIGHT)))

    ebm, prior = ppl.ebm, np.random.default_rng(0).normal(size=(400_000, 2, 2))
    weights = special.softmax(2 * network(np, prior, WEIGHT))
    draws = ebm.run_chains(
        ebm.Langevin(model), num_chains=2000, num_samples=1, num_warmup=100, **QUIET
    )
    v = last_draws(draws)["v"]
    assert_close(v.mean(0), np.tensordot(weights, prior, 1), Z * 1.05 / 2000**0.5)
    assert_close(draws.sample_stats["lp"][:, 0], -ebm.free_energy(model, v))

    half = ebm.clamp(model, {"v": [[0.5, np.nan], [np.nan, np.nan]]})
    held = ebmppl.to_arviz(ppl.mcmc(ebm.BlockGibbs(half), num_warmup=1, num_samples=2))
    v = held.posterior["v"].values[0]
    assert (v[:, 0, 0] == 0.5).all()
    assert_close(held.sample_stats["lp"][0], -ebm.free_energy(model, v))


@pytest.mark.slow
def test_a_convolutional_energy_and_a_convolutional_decoder_sample(on_pyro):
    from torch import nn

    ppl, ebm = on_pyro, on_pyro.ebm
    energy = nn.Sequential(nn.Conv2d(1, 2, 3), nn.SiLU(), nn.Flatten(), nn.Linear(8, 1))
    decoder = nn.Sequential(nn.Unflatten(1, (3, 1, 1)), nn.ConvTranspose2d(3, 1, 4))

    def model(v=None):
        with ebm.data_plate(v):
            z = ppl.sample("z", ppl.dist.Normal(ppl.array(np.zeros(3)), 1.0).to_event(1))
            v = ppl.sample("v", ppl.dist.Normal(decoder(z), 1.0).to_event(3), obs=v)
            ppl.factor("energy", energy(v)[:, 0])

    draws = ebm.run_chains(
        ebm.BlockGibbs(model), num_chains=5, num_warmup=3, num_samples=2, **QUIET
    )
    z, v = (ppl.array(last_draws(draws)[name]) for name in "zv")
    assert v.shape == (5, 1, 4, 4)
    terms = stats.norm.logpdf(z).sum(-1), stats.norm.logpdf(v, numpy(decoder(z))).sum((1, 2, 3))
    assert_close(draws.sample_stats["lp"][:, -1], sum(terms) + numpy(energy(v))[:, 0])
    assert np.isfinite(ebm.log_partition(model, num_temperatures=5, num_chains=10, **QUIET).value)


def test_another_networks_weights_in_pyros_store_bring_a_warning(on_pyro):
    first, second = (
        networks.energy_model(on_pyro, "torch", networks.mlp("torch", 2, 1)) for _ in range(2)
    )
    loss, rows = on_pyro.ebm.MarginRanking().differentiable_loss, on_pyro.array(ROWS)
    loss(first, None, rows)
    on_pyro.ebm.free_energy(first, rows)
    for use in (lambda: loss(second, None, rows), lambda: on_pyro.ebm.free_energy(second, rows)):
        with pytest.warns(ebmppl.EbmpplWarning, match="under the name 'E'.*clear_param_store"):
            use()


def test_dropout_in_a_guide_function_is_refused(ppl):
    library, model = networks.usual(ppl), ppl.ebm.models.ProbabilisticPCA(2, 1)
    module = networks.mlp(library, 2, 1, "dropout")

    def guide(v):
        encoder = networks.registered(library, "encoder", module, 2)
        with ppl.ebm.data_plate(v):
            ppl.sample("h", ppl.dist.Normal(encoder(v), 1.0).to_event(1))

    with pytest.raises(ValueError, match="(random numbers|mutable state).*evaluation mode"):
        ppl.ebm.fit(model, ROWS, guide, num_epochs=1, **QUIET)
    module.eval()
    result = ppl.ebm.fit(model, ROWS, guide, num_epochs=1, **QUIET)
    codes = np.asarray(ppl.ebm.encode(result.model, ROWS[[0, 0]], result.guide)["h"])
    assert_close(codes[0], codes[1])


def test_a_network_that_gets_huge_values_brings_a_warning(on_pyro):
    model = networks.energy_model(on_pyro, "torch", networks.mlp("torch", 2, 1, width=32))
    with pytest.raises(ebmppl.EbmpplWarning, match="its network gets values of about"):
        on_pyro.ebm.fit(model, 100 * ROWS, objective=on_pyro.ebm.MarginRanking(), **QUIET)


@pytest.mark.filterwarnings("ignore:The model")
def test_the_metric_is_the_same_when_a_network_gets_its_rows_in_parts(ppl, monkeypatch):
    library = networks.usual(ppl)
    model = networks.energy_model(ppl, library, networks.mlp(library, 2, 1))
    whole = trained(ppl, model).history["pseudo_log_likelihood"]
    monkeypatch.setattr("ebmppl.objectives.metrics._MAX_ENTRIES", 0)
    assert_close(trained(ppl, model).history["pseudo_log_likelihood"], whole)


@pytest.mark.slow
@pytest.mark.filterwarnings(INITIAL)
def test_dropout_in_evaluation_mode_works_under_jit_from_the_first_call(on_numpyro):
    import jax

    (module := networks.mlp("nnx", 2, 1, "dropout")).eval()
    model, energy = networks.energy_model(on_numpyro, "nnx", module), on_numpyro.ebm.free_energy
    found = jax.jit(lambda x: energy(model, x, differentiable=True))(ROWS)
    assert_close(found, energy(model, ROWS))
