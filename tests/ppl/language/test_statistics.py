"""`square`, `spike` and Gamma layers, in models written by hand."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from tests import zoo
from tests.checks import ALPHA, Z, assert_close, last_draws


def normal(ppl, size=1, obs=None):
    return ppl.sample("v", ppl.dist.Normal(ppl.array(np.zeros(size)), 1.0).to_event(1), obs=obs)


def gamma(ppl, concentration=2.5, obs=None):
    return ppl.sample("g", ppl.dist.Gamma(ppl.array([concentration]), 1.5).to_event(1), obs=obs)


def slabs(ppl, size=1):
    return ppl.sample("h", ppl.ebm.SpikeAndSlab(ppl.array(np.zeros(size)), 0.0, 1.0).to_event(1))


def spike_and_slab(ppl, W, Phi):
    def model():
        v, h = normal(ppl), slabs(ppl, len(W))
        ppl.ebm.couple("vh", v, ppl.array([W]), h)
        ppl.ebm.couple("p", ppl.ebm.square(v), ppl.array([Phi]) / -2, ppl.ebm.spike(h))

    return model


def draws_of(ppl, model, steps=30):
    options = {"num_chains": 5000, "num_warmup": steps, "num_samples": 1, "progress_bar": False}
    return last_draws(ppl.ebm.run_chains(ppl.ebm.BlockGibbs(model), **options))


def assert_mean(x, expected):
    assert abs(x.mean() - expected) < Z * x.std() / len(x) ** 0.5


@pytest.mark.quick
def test_the_views_mean_the_same_under_the_hosts_own_trace(ppl):
    def log_joint(h):
        return ppl.log_joint(spike_and_slab(ppl, [0.5], [3.0]), {"v": [2.0], "h": [h]})

    own = -0.5 * 0.7**2 - 0.5 * np.log(2 * np.pi)
    assert_close(log_joint(0.7) - log_joint(0.0), own + 2 * 0.5 * 0.7 - 0.5 * 3 * 4)


@pytest.mark.parametrize(
    ("W", "Phi"),
    [
        ([2.0], [0.0]),
        ([2.0], [2.9]),
        ([0.0], [-1.5]),
        ([2.0, 0.0], [0.0, 9.0]),
        ([0.8, 0.8], [0, 0]),
    ],
)
def test_a_precision_that_some_spikes_turn_negative_is_refused(ppl, W, Phi):
    with pytest.raises(ValueError, match="can't be normalized.*'v'"):
        ppl.ebm.log_partition(spike_and_slab(ppl, W, Phi))


def test_a_spike_may_make_up_for_only_a_part_of_its_slabs_pull(ppl):
    expected = np.log(0.5 + 0.5 * (1 + 3.25 - 4) ** -0.5)
    assert_close(ppl.ebm.log_partition(spike_and_slab(ppl, [2.0], [3.25])).value, expected)


@pytest.mark.quick
def test_gamma_precisions_of_a_normal_layer_give_exact_gibbs(ppl):
    def model():
        ppl.ebm.couple("vg", ppl.ebm.square(normal(ppl)), ppl.array([[-2.0]]), gamma(ppl))

    def mass(f):
        return integrate.quad(
            lambda v: f(v) * np.exp(-v * v / 2) * (1.5 + 2 * v * v) ** -2.5, -9, 9
        )[0]

    assert str(ppl.ebm.explain(model)).count("exact Gibbs") == 2
    draws, whole = draws_of(ppl, model), mass(lambda v: 1)
    assert_mean(draws["v"] ** 2, mass(lambda v: v * v) / whole)
    assert_mean(draws["g"], mass(lambda v: 2.5 / (1.5 + 2 * v * v)) / whole)
    found = ppl.ebm.log_partition(model, num_temperatures=100, progress_bar=False)
    assert found.method == "ais"
    assert abs(found.value - np.log(whole * 1.5**2.5 / (2 * np.pi) ** 0.5)) < Z * found.stderr


def test_a_gamma_layers_conditional_is_exact_at_any_concentration(ppl):
    concentrations = np.array([0.2, 1.0, 3.7, 500.0])

    def model():
        g = ppl.sample("g", ppl.dist.Gamma(ppl.array(concentrations), 1.5).to_event(1))
        ppl.ebm.couple("field", ppl.array([1.0]), ppl.array(np.ones((1, 4))), g)

    shares = stats.gamma.cdf(draws_of(ppl, model, steps=0)["g"], concentrations, scale=2)
    assert stats.kstest(shares, "uniform").pvalue.min() > ALPHA


def test_a_gamma_layer_may_be_visible_and_is_summed_exactly_beside_a_binary_one(ppl):
    def model(g=None):
        with ppl.ebm.data_plate(g):
            h = zoo.bernoulli(ppl, "h", [0.0])
            ppl.ebm.couple("gh", gamma(ppl, obs=g), ppl.array([[0.9]]), h)

    g = np.array([[0.4], [3.0]])
    own = 2.5 * np.log(1.5) - special.gammaln(2.5) + 1.5 * np.log(g) - 1.5 * g
    expected = own + np.log1p(np.exp(0.9 * g)) - np.log1p((1.5 / 0.6) ** 2.5)
    assert_close(ppl.ebm.log_likelihood(model, g).per_row, expected[:, 0])
    with pytest.raises(ValueError, match="Gamma, so its values are any number above 0"):
        ppl.ebm.log_likelihood(model, -g)


@pytest.mark.slow
def test_a_coupled_gamma_layer_that_a_factor_reads_too_is_sampled_by_hmc(ppl):
    def model():
        g = gamma(ppl)
        ppl.ebm.couple("gh", g, ppl.array([[-1.0]]), zoo.bernoulli(ppl, "h", [0.0]))
        ppl.factor("more", -0.5 * g.sum(-1))

    odds = (2 / 3) ** 2.5
    assert_mean(draws_of(ppl, model, 100)["g"], (2.5 / 2 + odds * 2.5 / 3) / (1 + odds))


@pytest.mark.parametrize("source", ["binary", "normal", "square"])
def test_a_rate_that_can_turn_negative_is_refused(ppl, source):
    def model():
        x = zoo.bernoulli(ppl, "v", [0.0]) if source == "binary" else normal(ppl)
        weight = ppl.array([[{"binary": 1.6, "normal": -0.01, "square": 0.01}[source]]])
        ppl.ebm.couple("vg", ppl.ebm.square(x) if source == "square" else x, weight, gamma(ppl))

    with pytest.raises(ValueError, match="can't be normalized.*'g'"):
        ppl.ebm.log_partition(model)


@pytest.mark.slow
def test_a_view_that_suits_no_conditional_is_an_ordinary_function(ppl):
    def model():
        h = slabs(ppl, 2)
        ppl.ebm.couple("hh", ppl.ebm.spike(h), ppl.array([[0, 1.0], [0, 0]]), ppl.ebm.spike(h))

    assert "joins it to itself" in str(ppl.ebm.explain(model))
    assert_mean((draws_of(ppl, model)["h"] != 0).all(-1), np.e / (3 + np.e))


def test_what_cannot_keep_a_precision_positive_refuses(ppl):
    ebm, data = ppl.ebm, np.ones((4, 2))
    model = ebm.models.SpikeSlabRBM(2, 2)
    with pytest.raises(ValueError, match="could turn a precision.*PersistentCD"):
        ebm.fit(model, data, objective=ebm.FastPersistentCD(ebm.BlockGibbs(model)))
    gammas = ebm.models.MeanProductOfT(2, 0, 2)
    with pytest.raises(ValueError, match="'g' is Gamma"):
        ebm.fit(gammas, data, ebm.MeanFieldGuide(gammas))


@pytest.mark.parametrize(("site", "weight"), [("v", 1.0), ("x", 0.25)])
def test_a_link_doesnt_hide_a_negative_precision(ppl, site, weight):
    def model():
        values = {"v": normal(ppl)}
        values["x"] = ppl.sample("x", ppl.ebm.LinearNormal(values["v"], ppl.array([[3.0]]), 1.0))
        gate = zoo.bernoulli(ppl, "s", [0.0])
        ppl.ebm.couple("p", ppl.ebm.square(values[site]), ppl.array([[weight]]), gate)

    with pytest.raises(ValueError, match="can't be normalized"):
        ppl.ebm.log_partition(model)
