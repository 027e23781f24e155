"""Variants of the RBM that need no change to the library."""

import numpy as np
import pytest

from tests import oracle, zoo
from tests.checks import Z, assert_close, assert_distributed_as, last_draws
from tests.zoo import RBM, bernoulli, rbm_body

RNG = np.random.default_rng(1)
U, X, DATA = RNG.normal(size=(4, 2)), RNG.normal(size=(5, 4)), zoo.rows(RBM, 5)
C = RBM.layers["h"].bias


def given(x, weight=U):
    return RBM.with_params({"b_h": C + x @ weight})


def conditional_likelihood(weight=U):
    return np.array(
        [given(x, weight).log_likelihood(v=[v])[0] for v, x in zip(DATA, X, strict=True)]
    )


@pytest.fixture(params=["bias", "couple"])
def conditional(request, ppl):
    def model(v=None, x=None):
        weight = ppl.param("U", ppl.array(np.zeros((4, 2))))
        with ppl.ebm.data_plate(v, x):
            if request.param == "bias":
                rbm_body(ppl, v, c=ppl.array(C) + x @ weight)
            else:
                ppl.ebm.couple("xh", x, weight, rbm_body(ppl, v)[1])

    return ppl.ebm.with_params(model, {"U": U})


def test_covariates_make_the_likelihood_conditional(ppl, conditional):
    for data in ((DATA, X), {"x": X, "v": DATA}):
        assert_close(ppl.ebm.log_likelihood(conditional, data).per_row, conditional_likelihood())
    assert_close(
        ppl.ebm.log_likelihood(conditional, (DATA[:1], X[:1])).per_row, conditional_likelihood()[:1]
    )


@pytest.mark.quick
def test_covariates_give_each_row_its_own_log_z(ppl):
    def model(v=None, x=None):
        with ppl.ebm.data_plate(v, x):
            rbm_body(ppl, v, c=ppl.array(C) + x @ ppl.array(U))

    expected = np.array([given(x).table().log_mass for x in X])
    assert_close(ppl.ebm.log_partition(model, data={"x": X}).per_row, expected)
    # So many chains that the rows are annealed a few at a time.
    options = {"num_chains": 400_000, "num_temperatures": 3, "progress_bar": False}
    z = ppl.ebm.log_partition(model, "ais", data=(DATA, X), **options)
    assert abs(z.value - expected.mean()) < Z * z.stderr
    assert_close(z.per_row, expected, tolerance=Z * z.stderr * len(X))
    with pytest.raises(TypeError, match="needs its arguments.*pass data"):
        ppl.ebm.log_partition(model)


def test_covariates_steer_samples_and_codes(ppl, conditional):
    options = {"num_chains": 20_000, "num_warmup": 40, "num_samples": 1, "progress_bar": False}
    draws = last_draws(
        ppl.ebm.run_chains(ppl.ebm.BlockGibbs(conditional), model_kwargs={"x": X[:2]}, **options)
    )
    for i in range(2):
        assert_distributed_as({n: d[:, i] for n, d in draws.items()}, RBM, given(X[i]).table())
    codes = ppl.ebm.encode(conditional, (DATA, X))
    assert_close(codes["h"], [given(x).table(v=v).mean("h") for v, x in zip(DATA, X, strict=True)])
    means = ppl.ebm.decode(conditional, {"v": DATA}, data={"x": X})
    assert_close(means["h"], np.asarray(codes["h"]))


@pytest.mark.parametrize("kind", ["exact", "cd"])
def test_covariates_have_the_conditional_likelihoods_gradient(ppl, conditional, kind):
    cd = ppl.ebm.ContrastiveDivergence(ppl.ebm.BlockGibbs(conditional), num_steps=30)
    data = np.tile(DATA, (8000, 1)), np.tile(X, (8000, 1))
    svi = ppl.svi(conditional, cd if kind == "cd" else ppl.ebm.ExactLikelihood(), 1 / 40_000)
    svi.step(*data)
    expected = oracle.gradient(lambda p: conditional_likelihood(p["U"]).mean(), {"U": U})["U"]
    assert_close(svi.params["U"] - U, expected, Z * abs(X).max() / 400 if kind == "cd" else 1e-4)


@pytest.mark.parametrize("num_rows", [1, 5])
def test_persistent_chains_refuse_covariates(ppl, conditional, num_rows):
    objective = ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(conditional))
    with pytest.raises(ValueError, match="covariates.*Use ContrastiveDivergence"):
        ppl.ebm.fit(conditional, (DATA[:num_rows], X[:num_rows]), objective=objective)


@pytest.mark.parametrize("num_hidden", [2, 12], ids=["exact", "cd"])
def test_fit_learns_from_covariates_by_default(ppl, num_hidden):
    def model(v=None, x=None):
        W = ppl.param("W", ppl.array(np.random.default_rng(0).normal(0, 0.1, (12, num_hidden))))
        weight = ppl.param("U", ppl.array(np.zeros((1, 12))))
        with ppl.ebm.data_plate(v, x):
            rbm_body(ppl, v, W=W, b=x @ weight, c=np.zeros(num_hidden))

    x = np.random.default_rng(0).choice([-1, 1], size=(200, 1))  # integers, in a matmul
    v = np.repeat(x > 0, 12, axis=1)
    result = ppl.ebm.fit(model, (v, x), num_epochs=40, progress_bar=False)
    assert ppl.ebm.log_likelihood(result.model, (v, x)).value > np.log(
        0.5
    )  # no model without x can


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_an_integer_covariate_may_index_a_table(ppl, dtype):
    def model(v, group):
        with ppl.ebm.data_plate(v):
            rbm_body(ppl, v, c=ppl.array(U)[group])

    groups = np.array([3, 0, 1, 1, 2], dtype)
    expected = [
        RBM.with_params({"b_h": U[g]}).log_likelihood(v=[v])[0]
        for v, g in zip(DATA, groups, strict=True)
    ]
    assert_close(ppl.ebm.log_likelihood(model, (DATA, groups)).per_row, expected)


def test_a_label_layer_left_out_of_the_data_is_classified(ppl):
    graph = zoo.LABELLED
    model, labels = zoo.model(ppl, graph, visible="vy"), np.eye(3)[[0, 1, 2, 1, 0]]
    assert_close(
        ppl.ebm.log_likelihood(model, (DATA, labels)).per_row,
        graph.log_likelihood(v=DATA, y=labels),
    )
    assert_close(
        ppl.ebm.encode(model, (DATA, None))["y"], [graph.table(v=v).mean("y") for v in DATA]
    )


def test_tied_and_factored_weights_have_the_right_gradient(ppl):
    base = zoo.graph({"v": ("bernoulli", 3), "h": ("bernoulli", 2), "g": ("bernoulli", 3)}, "vh hg")
    start = {"A": U[:3, :1], "B": U[3:]}

    def model(v=None):
        W = ppl.param("A", ppl.array(start["A"])) @ ppl.param("B", ppl.array(start["B"]))
        with ppl.ebm.data_plate(v):
            _, h = rbm_body(ppl, v, W, base.layers["v"].bias, base.layers["h"].bias)
            ppl.ebm.couple("hg", h, W.T, bernoulli(ppl, "g", base.layers["g"].bias))

    def likelihood(p):
        W = p["A"] @ p["B"]
        return base.with_params({"W_vh": W, "W_hg": W.T}).log_likelihood(v=DATA).sum()

    svi = ppl.svi(model, ppl.ebm.ExactLikelihood(), rate=1.0)
    svi.step(DATA)
    for name, slope in oracle.gradient(likelihood, start).items():
        assert_close(svi.params[name] - start[name], slope)


@pytest.mark.quick
def test_decode_gives_the_conditional_means_of_states_and_of_means(ppl):
    model, h = zoo.model(ppl, zoo.LABELLED), np.array([[1, 0], [0.25, 0.5]])
    means = ppl.ebm.decode(model, {"h": h})
    assert set(means) == {"v", "y"}
    for name, x in means.items():
        assert_close(x, [zoo.LABELLED.table(h=row).mean(name) for row in h])


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.ones((1, 2)), "must be a dict"),
        ({"z": np.ones((1, 2))}, "codes names 'z'"),
        ({"h": np.ones((1, 3))}, r"Site 'h' needs codes with rows of shape \(2,\)"),
        ({"h": np.ones(2)}, "with a row axis"),
        ({"h": np.full((1, 2), 3)}, "between 0 and 1"),
        ({"h": np.full((1, 2), np.nan)}, "must be finite"),
    ],
)
def test_decode_refuses_bad_codes(ppl, codes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppl.ebm.decode(zoo.model(ppl, RBM), codes)
