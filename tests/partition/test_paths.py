"""A training run as a path: for tracking log Z, for AIS, and for parallel tempering."""

import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import Z, assert_chain_means, assert_close, assert_distributed_as, last_draws
from tests.quadrature import CASES

QUIET = {"seed": 0, "progress_bar": False}


def detour(graph):
    """Through weights of the wrong sign, so that a rung taken for another shows."""
    return [{name: scale * x for name, x in graph.params.items()} for scale in (0.1, -0.7)]


def clusters(count):
    rng = np.random.default_rng(0)
    return rng.integers(2, size=(6, 200))[rng.integers(6, size=count)] ^ (
        rng.random((count, 200)) < 0.25
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rbm", "gaussian", "discrete factor", "continuous factor"])
def test_ais_along_a_path_is_unbiased_even_with_few_rungs(ppl, name):
    graph, options = zoo.ALL[name], {"num_chains": 10_000, "num_temperatures": 12, **QUIET}
    found = ppl.ebm.log_partition(zoo.model(ppl, graph), "ais", path=detour(graph), **options)
    assert abs(found.value - graph.table().log_mass) < Z * found.stderr < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triangle", "edge lists", "continuous factor"])
def test_tempering_along_a_path_keeps_the_distribution_and_reaches_it(ppl, name):
    graph, count = zoo.ALL[name], 5000
    gibbs = ppl.ebm.BlockGibbs(zoo.model(ppl, graph), num_leapfrog_steps=2)
    kernel, table = ppl.ebm.ParallelTempering(gibbs, 4, path=detour(graph)), graph.table()
    for start, steps in ((table.draw(count), 0), (None, 30)):
        options = {"init_values": start, "num_warmup": steps, "num_samples": 1, **QUIET}
        draws = ppl.ebm.run_chains(kernel, num_chains=count, **options)
        assert_distributed_as(last_draws(draws), graph, table)
    assert_close(draws.sample_stats["lp"][:, 0], graph.log_density(last_draws(draws)))


@pytest.mark.slow
def test_swaps_along_a_path_cross_between_modes_under_the_stock_mcmc(ppl):
    params = {"W": [[16.0]], "b": [-7.5], "c": [-8.0]}
    path = [{name: np.multiply(share, x) for name, x in params.items()} for share in (0, 0.5)]
    model = ppl.ebm.with_params(ppl.ebm.models.RBM(1, 1), params)
    kernel = ppl.ebm.ParallelTempering(ppl.ebm.BlockGibbs(model), 3, path=path)
    draws = ebmppl.to_arviz(ppl.mcmc(kernel, num_samples=600)).posterior["v"].values
    on = np.exp(-7.5) + np.exp(0.5)
    assert_chain_means(draws, [on / (on + 1 + np.exp(-8))])
    assert np.abs(np.diff(draws[0, :, 0])).sum() > 50


@pytest.mark.quick
def test_fit_tracks_log_z_within_its_error(ppl):
    ebm, data, exact = ppl.ebm, clusters(3000), []

    def score(epoch, result):
        exact.append(ebm.log_likelihood(result.model, data[2000:]).value)

    options = {
        "valid": data[2000:],
        "callback": score,
        "batch_size": 20,
        **QUIET,
    }
    result = ebm.fit(ebm.models.RBM(200, 16), data[:2000], num_epochs=6, tracking=4, **options)
    history, stderr = result.history, result.history["log_partition_stderr"]
    np.testing.assert_array_less(abs(history["valid_log_likelihood"] - exact), Z * stderr)
    assert stderr.max() < 0.5
    assert "log likelihood" in [x.get_ylabel() for x in ebmppl.plots.learning_curves(result).axes]


@pytest.mark.quick
def test_fit_keeps_snapshots_that_serve_as_a_path(ppl):
    ebm, data = ppl.ebm, zoo.two_patterns()[0]
    result = ebm.fit(ebm.models.RBM(4, 3), data, num_epochs=40, num_snapshots=4, **QUIET)
    sizes = [float(abs(params["W"]).max()) for params in (*result.snapshots, result.params)]
    assert len(sizes) == 5
    assert sizes[0] < 0.1
    assert sizes == sorted(set(sizes))
    options = {"path": result.snapshots, "num_temperatures": 200, **QUIET}
    along = ebm.log_likelihood(result.model, data, "ais", **options)
    assert abs(along.value - result.history["log_likelihood"][-1]) < Z * along.stderr


@pytest.mark.slow
def test_log_z_is_tracked_through_hmc_and_for_an_objective_without_chains(ppl):
    case, data, exact = CASES["PoT"], CASES["PoT"].draw(300), []

    def score(epoch, result):
        exact.append(case.log_z({n: np.asarray(x, float) for n, x in result.params.items()}))

    options = {"objective": ppl.ebm.ScoreMatching(), "valid": data, "callback": score, **QUIET}
    history = ppl.ebm.fit(case.model(ppl), data, num_epochs=3, **options).history
    np.testing.assert_array_less(
        abs(history["log_partition"] - exact), Z * history["log_partition_stderr"]
    )


def test_patience_stops_a_run_that_overfits_and_returns_its_best_epoch(ppl):
    data = np.random.default_rng(0).integers(2, size=(220, 12))
    options = {"valid": data[20:], "num_epochs": 200, "patience": 5, **QUIET}
    result = ppl.ebm.fit(ppl.ebm.models.RBM(12, 6), data[:20], **options)
    curve = result.history["valid_log_likelihood"]
    assert len(curve) == curve.argmax() + 6 < 200
    assert_close(ppl.ebm.log_likelihood(result.model, data[20:]).value, curve.max())


def test_a_path_or_a_patience_that_cannot_serve_is_refused(ppl):
    ebm, model = ppl.ebm, zoo.model(ppl, zoo.RBM)
    gibbs = ebm.BlockGibbs(model)
    with pytest.raises(ValueError, match="path is empty.*num_snapshots"):
        ebm.log_partition(model, path=())
    with pytest.raises(TypeError, match="list of dicts"):
        ebm.ParallelTempering(gibbs, path=zoo.RBM.params)
    with pytest.raises(ValueError, match=r"path\[1\].*'W_vh'"):
        ebm.log_partition(model, path=[zoo.RBM.params, zoo.RBM.params | {"W_vh": np.ones((2, 2))}])
    with pytest.raises(ValueError, match="Leave the path out"):
        ebm.PersistentCD(ebm.ParallelTempering(gibbs, path=detour(zoo.RBM)))
    with pytest.raises(ValueError, match="Pass valid"):
        ebm.fit(model, np.eye(3), patience=2)
