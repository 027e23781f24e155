import arviz as az
import numpy as np
import pytest
from scipy.signal import lfilter

import ebmppl
from tests import zoo


def coins(*shape, rate=0.1):
    return np.random.default_rng(0).random(shape) < rate


def kinds(draws):
    return {problem.kind for problem in ebmppl.diagnose(draws).problems}


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_independent_draws_are_ok_even_with_units_that_are_always_off(dtype):
    draws = coins(8, 500, 40).astype(dtype)
    draws[..., :3] = 0
    report = ebmppl.diagnose({"v": draws})
    assert report.ok
    assert np.isnan(report.ess["v"]).tolist() == [True] * 3 + [False] * 37
    assert "no problems found" in str(report)


def test_chance_among_many_units_raises_no_alarm():
    assert kinds({"v": coins(8, 150, 1000, rate=0.5)}) == set()


def test_identical_draws_are_called_frozen():
    report = ebmppl.diagnose({"v": np.tile([1, 0, 1], (4, 200, 1))})
    assert not report.ok
    assert "4 of 4 chains are frozen" in str(report)


def test_one_frozen_chain_among_many_is_found():
    draws = coins(50, 200, 3)
    draws[7] = 0
    assert "frozen" in kinds({"v": draws})


def test_a_unit_that_is_constant_in_each_chain_but_differs_between_them_is_found():
    draws = coins(4, 500, 3)
    draws[..., 1] = np.array([0, 0, 0, 1])[:, None]
    report = ebmppl.diagnose({"v": draws})
    assert report.r_hat["v"][1] == np.inf
    assert "1 of the units of 'v'" in str(report)


def test_the_figures_are_arvizs_and_slow_chains_are_found():
    noise = np.random.default_rng(0).normal(size=(4, 1000, 2))
    draws = np.stack([noise[..., 0], lfilter([1], [1, -0.98], noise[..., 1])], axis=-1)
    report, container = ebmppl.diagnose({"x": draws}), ebmppl.to_arviz({"x": draws})
    np.testing.assert_allclose(report.ess["x"], az.ess(container)["x"])
    np.testing.assert_allclose(report.r_hat["x"], az.rhat(container)["x"])
    assert {problem.kind for problem in report.problems} == {"r_hat", "ess"}
    assert all(problem.advice for problem in report.problems)


def test_runs_that_cannot_be_judged_are_not_ok():
    assert kinds({"v": coins(1000, 4, 2)}) == {"too_few_draws"}
    assert kinds({"v": coins(1, 2001, 2)}) == {"one_chain"}
    assert kinds({"x": np.full((4, 100), np.nan)}) == {"not_finite"}


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (np.zeros((4, 100)), "Expected the result of run_chains"),
        ({"v": np.zeros(100)}, r"shaped \(chain, draw"),
        ({"v": np.zeros((4, 100)), "h": np.zeros((100, 4))}, "same chains and draws"),
        ({}, r"shaped \(chain, draw"),
    ],
)
def test_other_input_is_refused(draws, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ebmppl.diagnose(draws)


def test_a_model_that_mixes_is_ok_from_both_drivers(ppl):
    kernel = ppl.ebm.BlockGibbs(zoo.model(ppl, zoo.LABELLED))
    draws = ppl.ebm.run_chains(kernel, num_chains=8, seed=0, progress_bar=False)
    report = ebmppl.diagnose(draws)
    assert report.ok
    assert list(report.ess) == ["v", "h", "y", "log density"]
    assert len(az.summary(draws)) == 8
    assert ebmppl.diagnose(ppl.mcmc(kernel, num_chains=4, num_samples=1000)).ok


def test_chains_stuck_in_different_modes_are_found(ppl):
    graph = zoo.graph({"v": ("spin", 12), "h": ("spin", 2)}, "vh").with_params(
        {"W_vh": np.full((12, 2), 0.8)}
    )
    kernel = ppl.ebm.BlockGibbs(zoo.model(ppl, graph))
    assert "r_hat" in kinds(ppl.ebm.run_chains(kernel, num_chains=20, seed=0, progress_bar=False))
