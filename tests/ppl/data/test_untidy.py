"""Weights, named columns, pinned units, images and very small data."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ebmppl
from tests import oracle, zoo
from tests.checks import Z, assert_close, assert_distributed_as, last_draws

QUIET = {"seed": 0, "progress_bar": False}
ROWS = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 0]])
TABLE = pd.DataFrame(ROWS, columns=["tall", "red", "old"])
MOVED = TABLE[["old", "tall", "red"]]


@pytest.mark.parametrize("rule", ["ExactLikelihood", "PseudoLikelihood"])
def test_a_weight_counts_as_that_many_copies_of_its_row(ppl, rule):
    def fit(rows, **options):
        objective, sgd = getattr(ppl.ebm, rule)(), ppl.sgd(0.3)
        model = ppl.ebm.with_params(ppl.ebm.models.RBM(3, 2), {"W": zoo.RBM.weights["v", "h"]})
        return ppl.ebm.fit(
            model, rows, None, objective, sgd, valid=rows, center=False, **options, **QUIET
        )

    counts = np.array([3, 0, 1, 2, 0, 0])
    found, copied = fit(ROWS, weights=counts, valid_weights=counts), fit(ROWS.repeat(counts, 0))
    for name, x in copied.params.items():
        assert_close(found.params[name], np.asarray(x))
    assert_close(found.history["valid_log_likelihood"], copied.history["valid_log_likelihood"])


@pytest.mark.quick
def test_fractional_weights_set_the_means(ppl):
    rows, weights = np.tile([[1], [0]], (500, 1)), np.tile([0.007, 0.003], 500)
    model = ppl.ebm.with_params(ppl.ebm.models.RBM(1, 1), {"b": [-1.0]})
    result = ppl.ebm.fit(model, rows, weights=weights, num_epochs=30, **QUIET)
    assert np.exp(ppl.ebm.log_likelihood(result.model, rows[:1]).value) == pytest.approx(
        0.7, abs=0.02
    )


@pytest.mark.parametrize("weights", [[1, 2], [1, 1, 1, 1, 1, -1], [0] * 6, [np.nan] * 6])
def test_unfit_weights_are_refused(ppl, weights):
    with pytest.raises(ValueError, match="weights (needs one entry|must be finite)"):
        ppl.ebm.fit(ppl.ebm.models.RBM(3, 2), ROWS, weights=weights)


@pytest.fixture
def named(ppl):
    model = zoo.ready_made(ppl, zoo.RBM)
    return ppl.ebm.fit(model, TABLE, valid=MOVED, preprocess=ppl.ebm.binarize, **QUIET)


def test_columns_in_another_order_are_matched_by_name(ppl, named, tmp_path):
    ebm, expected = ppl.ebm, np.asarray(ppl.ebm.free_energy(named.model, ROWS))
    assert_close(named.history["valid_log_likelihood"], named.history["log_likelihood"])
    ebm.save(tmp_path / "file", named.params)
    loaded = ebm.with_params(ebm.models.RBM(3, 2), ebm.load(tmp_path / "file"))
    for model in (named.model, loaded, ebm.freeze(loaded), pickle.loads(pickle.dumps(loaded))):
        for data in (MOVED, {"v": MOVED}, iter([MOVED[:2], TABLE[2:]])):
            assert_close(ebm.free_energy(model, data), expected)
    more, plain = (ebm.fit(loaded, data, num_epochs=1, **QUIET) for data in (MOVED, ROWS))
    assert_close(more.params["W"], np.asarray(plain.params["W"]))
    assert more.params.columns == plain.params.columns == {"v": tuple(TABLE.columns)}

    options = {"num_chains": 2, "num_warmup": 0, "num_samples": 3, **QUIET}
    moved, plain = (ebm.run_chains(ebm.BlockGibbs(loaded), x, **options) for x in (MOVED, ROWS))
    np.testing.assert_array_equal(moved.posterior["h"], plain.posterior["h"])
    gappy = MOVED.assign(red=np.nan)
    draws = ebm.run_chains(ebm.BlockGibbs(ebm.clamp(loaded, {"v": gappy})), **options)
    assert (draws.posterior["v"].sel(v_column="old") == TABLE["old"].to_numpy()).all()
    assert_close(
        ebm.impute(loaded, gappy)[TABLE.columns],
        np.asarray(ebm.impute(loaded, gappy[TABLE.columns].to_numpy())),
    )


def test_the_names_survive_copies_and_reach_valid_and_streams(on_pyro):
    ebm, rbm = on_pyro.ebm, on_pyro.ebm.models.RBM(3, 2)
    named = ebm.fit(zoo.ready_made(on_pyro, zoo.RBM), TABLE, num_snapshots=2, **QUIET)
    for params in (named.params.copy(), named.params | {}, {} | named.params, named.snapshots[0]):
        model = ebm.with_params(rbm, params)
        assert_close(ebm.free_energy(model, MOVED), np.asarray(ebm.free_energy(model, ROWS)))
    history = ebm.fit(named.model, ROWS, valid=MOVED, num_epochs=1, **QUIET).history
    assert_close(history["valid_log_likelihood"], history["log_likelihood"])
    gappy = MOVED.assign(red=np.nan)
    assert_close(ebm.impute(named.model, iter([gappy])), ebm.impute(named.model, gappy).to_numpy())


def test_tempering_never_proposes_a_one_hot_unit_that_is_pinned_off(ppl):
    def model():
        ppl.sample("g", ppl.ebm.OneHot(ppl.array([[0, 0, -np.inf]] * 20)).to_event(1))

    kernel = ppl.ebm.ParallelTempering(ppl.ebm.BlockGibbs(model), betas=[0, 1])
    draws = ppl.ebm.run_chains(kernel, num_chains=4, num_warmup=0, num_samples=10, **QUIET)
    assert_close(draws.sample_stats["swap_rate"].min(), 1.0, 1e-3)


@pytest.mark.quick
def test_column_names_become_coordinates(ppl, named):
    kernel = ppl.ebm.BlockGibbs(named.model)
    own = ppl.ebm.run_chains(kernel, num_chains=2, num_warmup=0, num_samples=3, **QUIET)
    for draws in (own, ebmppl.to_arviz(ppl.mcmc(kernel, num_warmup=1, num_samples=3))):
        assert list(draws.posterior["v"].coords["v_column"].values) == list(TABLE.columns)


def test_a_covariate_is_matched_by_name_too(ppl):
    def model(v, x):
        U = ppl.param("U", ppl.array(np.arange(9).reshape(3, 3) / 9))
        with ppl.ebm.data_plate(v):
            zoo.rbm_body(ppl, v, b=x @ U)

    trained = ppl.ebm.fit(model, (ROWS, TABLE), num_epochs=1, **QUIET).model
    expected = np.asarray(ppl.ebm.free_energy(trained, (ROWS, ROWS)))
    assert_close(ppl.ebm.free_energy(trained, {"x": MOVED, "v": ROWS}), expected)


def test_other_columns_are_refused(ppl, named):
    renamed = TABLE.rename(columns={"red": "blue"})
    for call in (
        lambda: ppl.ebm.encode(named.model, renamed),
        lambda: ppl.ebm.fit(named.model, renamed),
        lambda: ppl.ebm.fit(ppl.ebm.models.RBM(3, 2), TABLE, valid=renamed),
        lambda: ppl.ebm.run_chains(ppl.ebm.BlockGibbs(named.model), renamed),
    ):
        with pytest.raises(ValueError, match="lacks 'red', and has 'blue' to spare"):
            call()


def pinned():
    """A graph with infinite biases, and the same with huge ones for the oracle."""
    graph = zoo.graph({"v": ("bernoulli", 3), "h": ("spin", 3), "g": ("onehot", 3)}, "vh hg")
    signs = {"b_v": [1, 0, -1], "b_h": [0, -1, 0], "b_g": [0, 0, -1]}
    return [
        graph.with_params(
            {n: np.where(s, np.copysign(size, s), graph.params[n]) for n, s in signs.items()}
        )
        for size in (np.inf, 200.0)
    ]


@pytest.mark.quick
def test_an_infinite_bias_pins_its_unit(ppl):
    (infinite, graph), ebm = pinned(), ppl.ebm
    model, rows = zoo.model(ppl, infinite), np.array([[1, 0, 0], [1, 1, 0]])
    assert ebm.log_partition(model).value == pytest.approx(graph.table().log_mass, abs=1e-4)
    assert_close(ebm.log_likelihood(model, rows).per_row, graph.log_likelihood(v=rows))
    assert_close(ebm.encode(model, rows)["h"], [graph.table(v=row).mean("h") for row in rows])
    assert_close(ebm.impute(model, np.full((1, 3), np.nan))[0], graph.table().mean("v"))
    annealed = ebm.log_partition(model, "ais", num_temperatures=200, **QUIET)
    assert annealed.value == pytest.approx(graph.table().log_mass, abs=Z * annealed.stderr)
    gibbs, options = (
        ebm.BlockGibbs(model),
        {"num_chains": 3000, "num_warmup": 150, "num_samples": 1},
    )
    for kernel in (gibbs, ebm.ParallelTempering(gibbs, 3), ebm.GibbsWithGradients(model)):
        draws = last_draws(ebm.run_chains(kernel, **options, **QUIET))
        assert_distributed_as(draws, graph, graph.table())
    with pytest.raises(ValueError, match=r"pins.*index \(1, 0\)"):
        ebm.log_likelihood(model, np.array([[1, 0, 0], [0, 0, 0]]))


@pytest.mark.slow
def test_training_keeps_a_pin_and_follows_the_gradient_of_the_rest(ppl):
    (infinite, graph), rows = pinned(), np.array([[1, 0, 0], [1, 1, 0], [1, 1, 0]])
    model = zoo.model(ppl, infinite)
    step = ppl.ebm.fit(model, rows, optimizer=ppl.sgd(0.5), num_epochs=1, center=False, **QUIET)
    slopes = oracle.gradient(
        lambda p: graph.with_params(p).log_likelihood(v=rows).mean(), graph.params
    )
    for name, x in infinite.params.items():
        assert_close(step.params[name], x + 0.5 * slopes[name])
    objective = ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(model))
    result = ppl.ebm.fit(model, rows, objective=objective, num_epochs=100, **QUIET)
    best = (np.log(1 / 3) + 2 * np.log(2 / 3)) / 3
    for name in ("log_likelihood", "pseudo_log_likelihood"):
        assert result.history[name][-1] == pytest.approx(best, abs=0.02)
    with ppl.unvalidated():  # NumPyro's own SVI would refuse an infinite logit
        assert np.isfinite(ppl.svi(model, objective, 0.1).step(ppl.array(rows)))


def test_images_are_flattened_for_a_flat_site_and_keep_their_shape(ppl):
    images = np.random.default_rng(0).integers(2, size=(30, 2, 3)).astype(float)
    flat, model = (
        images.reshape(30, 6),
        zoo.ready_made(ppl, zoo.graph({"v": ("bernoulli", 6), "h": ("bernoulli", 2)}, "vh")),
    )
    found, plain = (ppl.ebm.fit(model, x, num_epochs=2, **QUIET) for x in (images, flat))
    assert_close(found.params["W"], np.asarray(plain.params["W"]))
    assert_close(
        ppl.ebm.free_energy(found.model, images), np.asarray(ppl.ebm.free_energy(found.model, flat))
    )
    images[0, 1, 2] = np.nan
    filled = np.asarray(ppl.ebm.impute(found.model, flat))
    assert_close(ppl.ebm.impute(found.model, images), filled.reshape(30, 2, 3))


@pytest.mark.parametrize("kind", ["RBM", "GaussianRBM", "FactorAnalysis"])
@pytest.mark.parametrize("count", [1, 7])
def test_constant_columns_and_fewer_rows_than_a_batch_train(ppl, kind, count):
    rows = np.c_[np.ones(count), np.zeros(count), np.arange(count) % 2]
    result = ppl.ebm.fit(getattr(ppl.ebm.models, kind)(3, 2), rows, num_epochs=20, **QUIET)
    scores = result.history["log_likelihood"]
    assert np.isfinite(scores).all()
    assert scores[-1] > scores[0]
    assert ppl.ebm.log_likelihood(result.model, rows).value == pytest.approx(scores[-1], abs=1e-3)
