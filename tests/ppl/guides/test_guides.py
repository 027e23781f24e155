"""Guides under the stock SVI and under `fit`: frozen params, subsampling and dead atoms."""

import numpy as np
import pytest
from scipy import special, stats

import ebmppl
from tests import coders, oracle
from tests.checks import Z, assert_close, may_be_useless
from tests.coders import Coder

ATOMS, ROWS = coders.planted(6, 8, 400)
QUIET = {"progress_bar": False, "seed": 0}


@pytest.mark.parametrize(
    "kind", ["MAPGuide", "MeanFieldGuide", "PSDGuide", "LISTAGuide", "AmortizedGuide"]
)
def test_each_guide_trains_a_dictionary_under_the_stock_svi_and_elbo(ppl, kind):
    model = ppl.ebm.models.SparseCoding(8, 6, noise_scale=0.5)
    guide = getattr(ppl.ebm, kind)(model)
    svi = ppl.svi(model, ppl.stock_elbo(), 0.02 / len(ROWS), guide)
    losses = [svi.step(ppl.array(ROWS)) for _ in range(40)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert_close(np.linalg.norm(svi.params["D"], axis=1), np.ones(6))
    trained = ppl.ebm.with_params(model, svi.params)
    assert ppl.ebm.encode(trained, ROWS, ppl.ebm.with_params(guide, svi.params))["h"].shape == (
        400,
        6,
    )


@pytest.mark.quick
def test_mean_field_under_the_stock_elbo_has_the_likelihoods_value_and_gradient(ppl):
    def log_likelihood(p):
        covariance = p["D"].T * p["scale"] ** 2 @ p["D"] + np.diag(p["noise"] ** 2)
        return stats.multivariate_normal(p["loc"] @ p["D"] + p["b"], covariance).logpdf(rows).sum()

    model, rows = coders.model(ppl, Coder("normal")), coders.REAL_ROWS
    svi = ppl.svi(model, ppl.stock_elbo(), 0.1, ppl.ebm.MeanFieldGuide(model))
    assert_close(svi.step(ppl.array(rows)), -log_likelihood(coders.PARAMS))
    for name, slope in oracle.gradient(log_likelihood, coders.PARAMS).items():
        assert_close(svi.params[name] - coders.PARAMS[name], 0.1 * slope)
    assert_close(svi.evaluate(ppl.array(rows)), -log_likelihood(svi.params))


def test_a_guide_shares_the_models_subsample(ppl):
    """Each row has the same loss under its own code, and a far larger one under another's."""
    rows = ppl.array(5 * np.concatenate([np.eye(3), -np.eye(3)]))

    def model():
        atoms = ppl.param("D", ppl.array(np.eye(3)))
        with ppl.plate("rows", 6, subsample_size=2) as chosen:
            h = ppl.sample("h", ppl.dist.Laplace(0.0, ppl.array(np.ones(3))).to_event(1))
            ppl.sample("v", ppl.ebm.LinearNormal(h, atoms, 1.0), obs=rows[chosen])

    svi = ppl.svi(model, ppl.stock_elbo(), 0.0, ppl.ebm.MAPGuide(model))
    each = 0.5 + 4 + 3 * np.log(2) + 1.5 * np.log(2 * np.pi)
    assert_close([svi.step() for _ in range(5)], np.full(5, 6 * each), tolerance=1e-3)


@pytest.mark.parametrize("is_stock", [True, False])
def test_the_stock_svi_leaves_frozen_params_alone(ppl, is_stock):
    model = ppl.ebm.freeze(coders.model(ppl, Coder("laplace")), ["D", "noise", "scale"])
    loss = ppl.stock_elbo() if is_stock else ppl.ebm.ExactLikelihood()
    svi = ppl.svi(model, loss, 0.1, ppl.ebm.LISTAGuide(model))
    svi.step(ppl.array(coders.REAL_ROWS))
    assert {"b", "lista.weight"} <= set(svi.params)
    assert not {"D", "noise", "scale"} & set(svi.params)
    assert abs(svi.params["b"] - coders.BIAS).min() > 0


def test_a_guide_built_on_other_values_than_the_frozen_ones_is_refused(ppl):
    untrained = ppl.ebm.models.SparseCoding(8, 6)
    frozen = ppl.ebm.freeze(ppl.ebm.with_params(untrained, {"D": ATOMS}))
    svi = ppl.svi(frozen, ppl.stock_elbo(), 0.1, ppl.ebm.LISTAGuide(untrained))
    with pytest.raises(ValueError, match="other values of 'D'.*on the frozen model"):
        svi.step(ppl.array(ROWS))


@pytest.mark.quick
@may_be_useless
def test_fit_trains_only_what_is_not_frozen(ppl):
    params = {"W": np.full((3, 2), 0.5), "b": np.zeros(3), "c": np.zeros(2)}
    model = ppl.ebm.with_params(ppl.ebm.models.RBM(3, 2), params)
    result = ppl.ebm.fit(ppl.ebm.freeze(model, ["W", "b"]), coders.BINARY_ROWS, **QUIET)
    for name in "Wb":
        np.testing.assert_array_equal(result.params[name], params[name])
    assert np.asarray(result.params["c"]).all()
    with pytest.raises(ValueError, match="nothing to learn"):
        ppl.ebm.fit(ppl.ebm.freeze(model), coders.BINARY_ROWS)
    with pytest.raises(ValueError, match="freeze got the names 'w'"):
        ppl.ebm.fit(ppl.ebm.freeze(model, "w"), coders.BINARY_ROWS)


def test_a_frozen_random_value_is_the_same_at_every_step(ppl):
    model = ppl.ebm.freeze(ppl.ebm.models.SparseCoding(8, 6))
    svi = ppl.svi(model, ppl.stock_elbo(), 0.0, ppl.ebm.LISTAGuide(model))
    assert svi.step(ppl.array(ROWS)) == svi.step(ppl.array(ROWS))


@pytest.mark.parametrize("fault", ["zero", "unused", "copy"])
def test_a_dead_atom_is_reseeded_and_finds_work(ppl, fault):
    atoms, rows = np.eye(4)[:3], np.random.default_rng(0).laplace(size=(300, 4)) * [2, 2, 2, 0]
    atoms[0] = {"zero": np.zeros(4), "unused": np.eye(4)[3], "copy": atoms[1]}[fault]
    model = coders.sparse_coding(ppl, atoms)
    result = ppl.ebm.fit(model, rows, optimizer=ppl.sgd(1e-6), num_epochs=3, **QUIET)
    assert_close(np.linalg.norm(result.params["D"], axis=1), np.ones(3))
    assert coders.best_cosines(np.eye(4)[:3], result.params["D"]).min() > 0.9


def test_modes_under_a_dictionary_of_free_length_bring_a_warning(ppl):
    model = coders.model(ppl, Coder("laplace"))
    with pytest.warns(ebmppl.EbmpplWarning, match="'D' has no constraint.*unit_norm"):
        ppl.ebm.fit(model, coders.REAL_ROWS, ppl.ebm.MAPGuide(model), num_epochs=1, **QUIET)


def test_a_guide_that_draws_nothing_is_refused_and_so_are_missing_values(ppl):
    model = coders.sparse_coding(ppl, ATOMS)
    with pytest.raises(TypeError, match="guide must be one of"):
        ppl.ebm.fit(model, ROWS, guide=lambda v: None)
    with pytest.raises(ValueError, match="Site 'v' got 1 NaN"):
        ppl.ebm.encode(model, np.where(np.arange(3200).reshape(400, 8) == 99, np.nan, ROWS))


@pytest.mark.parametrize("prior", ["normal", "laplace"])
def test_an_unobserved_child_leaves_the_codes_alone_and_gets_its_mean(ppl, prior):
    coder, labels = Coder(prior), np.array([[3.0], [-2.0]])

    def model(v):
        p = {name: ppl.array(x) for name, x in coders.PARAMS.items()}
        with ppl.ebm.data_plate(v):
            h = ppl.sample("h", coders.prior(ppl, prior, p))
            ppl.sample("v", ppl.ebm.LinearNormal(h, p["D"], p["noise"], p["b"]), obs=v)
            ppl.sample("y", ppl.ebm.LinearBernoulli(h, labels))

    found = ppl.ebm.encode(model, coder.rows)
    codes = np.asarray(ppl.ebm.encode(coders.model(ppl, coder), coder.rows)["h"])
    assert_close(found["h"], codes)
    if prior == "laplace":
        assert_close(found["y"], special.expit(codes @ labels))
    else:
        means = [
            probs @ special.expit(h @ labels) for h, probs, _ in map(coder.posterior, coder.rows)
        ]
        assert_close(found["y"], means, Z * 0.5 / np.sqrt(200))


def test_data_that_the_model_cannot_suit_are_reported(ppl):
    def masked(v, seen):
        with ppl.ebm.data_plate(v):
            h = ppl.sample("h", ppl.dist.Normal(ppl.array(np.zeros(6)), 1.0).to_event(1))
            ppl.sample("v", ppl.ebm.LinearNormal(h, ATOMS, 1.0).mask(seen > 0), obs=v)

    with pytest.raises(ValueError, match="improper: the Normal site 'v' is masked out"):
        ppl.ebm.log_likelihood(masked, (ROWS[:2], np.array([1, 0])))
    fixed = ppl.ebm.models.SparseCoding(8, 2, noise_scale=1.0)
    with pytest.warns(ebmppl.EbmpplWarning, match="standard deviation of .*Standardize"):
        ppl.ebm.fit(fixed, 1000 * ROWS, num_epochs=1, **QUIET)
