"""What most people come for, from end to end. `.ci/run` also runs it on the oldest versions that
pyproject.toml allows, and on the newest."""

import arviz as az
import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import Z, assert_chain_means, assert_close
from tests.oracle import Graph, Units


@pytest.mark.quick
@pytest.mark.shipped_generator
def test_an_rbm_is_declared_fitted_scored_sampled_diagnosed_and_saved(ppl, tmp_path):
    ebm, options = ppl.ebm, {"seed": 0, "progress_bar": False}
    data, truth, independent = zoo.two_patterns()
    start = np.random.default_rng(0).normal(0, 0.1, (4, 2))

    def rbm(v=None):
        W = ppl.param("W", ppl.array(start))
        b, c = ppl.param("b", ppl.array(np.zeros(4))), ppl.param("c", ppl.array(np.zeros(2)))
        with ebm.data_plate(v):
            ebm.couple("vh", zoo.bernoulli(ppl, "v", b, v), W, zoo.bernoulli(ppl, "h", c))

    result = ebm.fit(rbm, data, num_epochs=200, batch_size=50, **options)
    W, b, c = (np.asarray(result.params[name], float) for name in "Wbc")
    graph = Graph({"v": Units("bernoulli", b), "h": Units("bernoulli", c)}, {("v", "h"): W})

    score = ebm.log_likelihood(result.model, data)
    assert_close(score.per_row, graph.log_likelihood(v=data))
    assert score.value > (truth + independent) / 2
    annealed = ebm.log_partition(result.model, "ais", num_temperatures=100, **options)
    assert annealed.value == pytest.approx(graph.table().log_mass, abs=Z * annealed.stderr)

    kernel = ebm.ParallelTempering(ebm.BlockGibbs(result.model), 4)
    draws = ebm.run_chains(kernel, num_chains=16, num_samples=4000, thinning=4, **options)
    assert_chain_means(draws.posterior["v"], graph.table().mean("v"))
    assert ebmppl.diagnose(draws)

    mcmc = ppl.mcmc(ebm.BlockGibbs(result.model), num_samples=20)
    converted = ebmppl.to_arviz(mcmc)
    if ppl.name == "numpyro":
        np.testing.assert_array_equal(
            az.from_numpyro(mcmc).posterior["v"], converted.posterior["v"]
        )
    for name, container in {"chains.nc": draws, "mcmc.nc": converted}.items():
        container.to_netcdf(str(tmp_path / name))
        opened = az.from_netcdf(str(tmp_path / name))
        np.testing.assert_array_equal(opened.posterior["v"], container.posterior["v"])

    ebm.save(tmp_path / "rbm.safetensors", result.params)
    assert_close(ebm.load(tmp_path / "rbm.safetensors")["W"], W, 0)
    ebmppl.plots.traces(draws).savefig(tmp_path / "traces.png")
