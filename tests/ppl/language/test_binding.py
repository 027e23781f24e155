import pickle

import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import assert_close
from tests.zoo import RBM

LOG_Z = RBM.table().log_mass
ZEROS = RBM.with_params({name: 0 * x for name, x in RBM.params.items()})


@pytest.mark.quick
def test_the_outer_binding_wins_and_the_rest_is_kept(ppl):
    inner = zoo.model(ppl, RBM.with_params({"W_vh": np.ones((3, 2))}))
    model = ppl.ebm.with_params(inner, {"W_vh": RBM.params["W_vh"].tolist()})
    assert_close(ppl.ebm.log_partition(pickle.loads(pickle.dumps(model))).value, LOG_Z)


def test_the_hosts_substitute_binds_too(ppl):
    params = {name: ppl.array(x) for name, x in RBM.params.items()}
    model = zoo.Model(ppl.name, ZEROS)
    assert_close(ppl.ebm.log_partition(ppl.handlers.substitute(model, data=params)).value, LOG_Z)
    with ppl.handlers.substitute(data=params):
        assert_close(ppl.ebm.log_partition(model).value, LOG_Z)


def test_an_untrained_model_brings_a_warning_and_has_the_same_weights_each_time(ppl):
    model = ppl.ebm.models.RBM(3, 2)
    with pytest.warns(
        ebmppl.EbmpplWarning, match="'W', 'b', 'c' have their initial values"
    ) as caught:
        first, second = (ppl.ebm.log_partition(model).value for _ in range(2))
    assert first == second != 0
    assert caught[0].filename == __file__
    with pytest.warns(ebmppl.EbmpplWarning, match="untrained"):
        ppl.mcmc(ppl.ebm.BlockGibbs(model), num_samples=2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.ones((3, 2))}, "values for 'w', but the model's params are 'W', 'b', 'c'"),
        ({"b": np.ones(4)}, r"'b' is declared with shape \(3,\).*\(4,\)"),
        ({"W": np.ones((2, 3))}, r"must have the shape \(3, 2\)"),
        ([1, 2], "must be a dict"),
    ],
)
def test_values_that_do_not_fit_the_model_are_refused(ppl, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppl.ebm.log_partition(ppl.ebm.with_params(ppl.ebm.models.RBM(3, 2), params))


def test_the_stock_svi_starts_from_bound_values_and_leaves_them_alone(ppl):
    ppl.svi(zoo.Model(ppl.name, ZEROS), ppl.ebm.ExactLikelihood(), 0.1).step(np.ones((1, 3)))
    model = ppl.ebm.with_params(zoo.Model(ppl.name, ZEROS), RBM.params)
    svi, data = ppl.svi(model, ppl.ebm.ExactLikelihood(), 0.1), zoo.rows(RBM, 4)
    first, second = svi.step(data), svi.step(data)
    assert_close(first, -RBM.log_likelihood(v=data).sum())
    assert second < first
    assert_close(ppl.ebm.log_partition(model).value, LOG_Z)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("rbm", {"x": [1]}, "values for 'x', but the model's sites are 'v', 'h'"),
        ("rbm", {"v": [1, np.nan]}, r"Site 'v' needs rows of shape \(3,\)"),
        ("rbm", {"v": [2, np.nan, 0]}, "Site 'v' is Bernoulli"),
        ("rbm", {"v": np.full((2, 3), np.nan), "h": np.ones((5, 2))}, "'h'"),
        ("labelled", {"y": [0, np.nan, np.nan]}, "only a part of a group"),
    ],
)
def test_a_clamp_that_does_not_fit_is_refused(ppl, name, values, message):
    with pytest.raises(ValueError, match=message):
        ppl.ebm.log_partition(ppl.ebm.clamp(zoo.model(ppl, zoo.GRAPHS[name]), values))


@pytest.mark.quick
def test_a_clamp_with_rows_has_the_hosts_density_too(ppl):
    v, h = zoo.rows(RBM, 4), zoo.rows(RBM, 4, "h")
    model = ppl.ebm.clamp(zoo.model(ppl, RBM), {"v": v})
    assert_close(ppl.log_joint(model, {"h": h}), RBM.log_density({"v": v, "h": h}).sum())
