"""Pyro's own drivers in every mode, its param store, and its modules."""

import arviz as az
import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import assert_chain_means, assert_close
from tests.zoo import GAUSSIAN, RBM

torch = pytest.importorskip("torch")
pyro = pytest.importorskip("pyro")
DATA = zoo.rows(RBM, 20)


@pytest.fixture
def ppl(on_pyro):
    return on_pyro


@pytest.fixture
def kernel(ppl):
    return ppl.ebm.BlockGibbs(zoo.model(ppl, GAUSSIAN))


@pytest.mark.parametrize("num_chains", [1, 3])
def test_mcmc_samples_the_model(ppl, kernel, num_chains, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)
    assert isinstance(kernel, pyro.infer.mcmc.mcmc_kernel.MCMCKernel)
    mcmc = ppl.mcmc(kernel, num_chains=num_chains, num_samples=2000)
    draws = {name: x.numpy() for name, x in mcmc.get_samples(group_by_chain=True).items()}
    for name, x in draws.items():
        assert_chain_means(x, GAUSSIAN.table().mean(name))
    converted = ebmppl.to_arviz(mcmc)
    assert converted.posterior["h"].dtype == np.int32
    assert_close(converted.sample_stats["lp"], GAUSSIAN.log_density(draws))
    assert mcmc.diagnostics()["h"]["r_hat"].max() < 1.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_worker_processes_differ_between_chains_and_runs_yet_follow_the_seed(
    ppl, kernel, context, monkeypatch
):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 4)
    assert (torch.ones(500, 500) @ torch.ones(500, 500)).any()  # starts the parent's thread pool

    def run():
        mcmc = ppl.mcmc(kernel, num_chains=2, num_samples=400, mp_context=context)
        assert type(mcmc.sampler).__name__ == "_MultiSampler"
        return ebmppl.to_arviz(mcmc).posterior["v"].values

    pyro.set_rng_seed(1)
    first, second = run(), run()
    assert_chain_means(np.concatenate([first, second]), GAUSSIAN.table().mean("v"))
    assert (first[0] != first[1]).all()
    assert (first != second).all()
    if context == "fork":  # spawning is slow, and takes the same path from here
        pyro.set_rng_seed(1)
        np.testing.assert_array_equal(run(), first)


@pytest.mark.slow
def test_streaming_mcmc_gives_the_models_means(kernel):
    mcmc = pyro.infer.mcmc.StreamingMCMC(kernel, 200, 50, num_chains=20, disable_progbar=True)
    mcmc.run()
    statistics = mcmc.get_statistics()
    means = np.array([statistics[chain, "v"]["mean"].numpy() for chain in range(20)])
    assert_chain_means(means[None], GAUSSIAN.table().mean("v"))


@pytest.mark.slow
def test_unsorted_save_params_keep_their_own_draws(ppl):
    graph = zoo.LABELLED
    mcmc = ppl.mcmc(
        ppl.ebm.BlockGibbs(zoo.model(ppl, graph)), num_samples=2000, save_params=["y", "h"]
    )
    assert set(mcmc.get_samples()) == {"h", "y"}
    for name, x in mcmc.get_samples(group_by_chain=True).items():
        assert_chain_means(x, graph.table().mean(name))


def test_sequential_chains_have_their_own_starts_and_given_ones_are_not_overwritten(
    ppl, monkeypatch
):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)
    graph = zoo.graph({"v": ("spin", 30), "h": ("spin", 30)}, "vh").with_params(
        {"W_vh": 20 * np.eye(30)}
    )
    kernel, options = ppl.ebm.BlockGibbs(zoo.model(ppl, graph)), {"num_chains": 2, "num_samples": 1}
    start = torch.tensor([[1.0], [-1.0]]).repeat(1, 30)
    given = ppl.mcmc(kernel, initial_params={"v": start}, **options).get_samples()["v"]
    assert given.tolist() == start.tolist() == [[1] * 30, [-1] * 30]
    free = ppl.mcmc(kernel, **options).get_samples()["v"]
    assert len({tuple(row.tolist()) for row in (*free, *start)}) == 4


def test_observed_and_partly_clamped_sites_hold(ppl):
    v, model = np.array([[1, 0, 1]]), ppl.ebm.clamp(zoo.model(ppl, zoo.DEEP), {"g": [np.nan, 1]})
    for name, x in (
        ppl.mcmc(ppl.ebm.BlockGibbs(model), v, num_samples=2000)
        .get_samples(group_by_chain=True)
        .items()
    ):
        assert_chain_means(x, zoo.DEEP.table(v=v, g=[np.nan, 1]).mean(name))


@pytest.mark.skipif(not hasattr(az, "from_pyro"), reason="ArviZ 1.x has no from_pyro")
def test_from_pyro_works_and_exports_no_false_likelihood(ppl):
    mcmc = ppl.mcmc(ppl.ebm.BlockGibbs(zoo.model(ppl, RBM)), ppl.array(DATA), num_samples=10)
    converted = az.from_pyro(mcmc)
    assert converted.posterior["h"].shape == (1, 10, 20, 2)
    assert "log_likelihood" not in converted.groups()


def test_the_param_store_binds_and_its_draws_need_no_gradient(ppl):
    for name, x in RBM.params.items():
        pyro.param(name, ppl.array(x))
    model = zoo.Model("pyro", RBM.with_params({"W_vh": np.zeros((3, 2))}))
    assert_close(ppl.ebm.log_partition(model).value, RBM.table().log_mass)
    assert not ppl.ebm.free_energy(model, DATA).requires_grad
    assert not ppl.mcmc(ppl.ebm.BlockGibbs(model), num_samples=2).get_samples()["v"].requires_grad


@pytest.mark.slow
def test_fit_neither_reads_nor_changes_the_store_nor_the_global_generator(ppl):
    pyro.param("W", torch.full((3, 2), 9.0))
    generator = torch.get_rng_state()
    result = ppl.ebm.fit(
        ppl.ebm.models.RBM(3, 2), DATA, optimizer=ppl.sgd(0.01), seed=0, progress_bar=False
    )
    assert result.params["W"].abs().max() < 1
    assert list(pyro.get_param_store()) == ["W"]
    assert (pyro.param("W") == 9).all()
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_chains_are_not_in_the_store(ppl):
    model = ppl.ebm.models.RBM(3, 2)
    ppl.svi(model, ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(model)), 0.1).step(DATA)
    assert set(pyro.get_param_store()) == {"W", "b", "c"}


def test_fit_honours_per_param_options_and_steps_a_scheduler_each_epoch(ppl):
    options = {"center": False, "progress_bar": False}
    only_weights = pyro.optim.SGD(lambda name: {"lr": 0.1 * (name == "W_vh")})
    params = ppl.ebm.fit(zoo.model(ppl, RBM), DATA, optimizer=only_weights, **options).params
    assert_close(params["b_v"], RBM.params["b_v"])
    assert abs(params["W_vh"].numpy() - RBM.params["W_vh"]).min() > 1e-4
    stops = pyro.optim.StepLR(
        {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.1}, "step_size": 2, "gamma": 0}
    )
    curve = ppl.ebm.fit(
        zoo.model(ppl, RBM), DATA, optimizer=stops, num_epochs=3, **options
    ).history["log_likelihood"]
    assert curve[0] < curve[1] == pytest.approx(curve[2], abs=1e-6)


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.W = torch.nn.Parameter(torch.full((3, 2), 0.1))
        self.net = torch.nn.Linear(1, 3)


class AsPyroModule(pyro.nn.PyroModule):
    def __init__(self, body):
        super().__init__()
        self.W = pyro.nn.PyroParam(torch.full((3, 2), 0.1))
        self.net = pyro.nn.PyroModule[torch.nn.Linear](1, 3)
        self.body = body

    def forward(self, v=None):
        self.body(self, v)


@pytest.mark.parametrize("style", ["pyro.module", "PyroModule"])
def test_a_networks_weights_are_trained_and_bound_without_changing_the_network(ppl, style):
    def body(module, v):
        W, b = module.W, module.net(torch.ones(1))
        with ppl.ebm.data_plate(v):
            zoo.rbm_body(ppl, v, W=W, b=b)

    module = Weights() if style == "pyro.module" else AsPyroModule(body)
    model = (lambda v=None: body(pyro.module("m", module), v)) if style == "pyro.module" else module
    before = [x.clone() for x in module.parameters()]
    result = ppl.ebm.fit(model, DATA, num_epochs=30, progress_bar=False)
    params = {name.split("$")[-1]: x.numpy() for name, x in result.params.items()}
    learned = RBM.with_params(
        {"W_vh": params["W"], "b_v": params["net.weight"][:, 0] + params["net.bias"]}
    )
    assert abs(params["W"] - 0.1).min() > 0.01
    assert_close(ppl.ebm.log_likelihood(result.model, DATA).per_row, learned.log_likelihood(v=DATA))
    assert all(map(torch.equal, module.parameters(), before))
    assert not pyro.get_param_store()

    svi = ppl.svi(model, ppl.ebm.ExactLikelihood(), 0.01)
    losses = [svi.step(DATA) for _ in range(3)]
    assert losses == sorted(losses, reverse=True)
    assert not any(map(torch.equal, module.parameters(), before))  # the stock SVI trains in place


@pytest.mark.parametrize("by", ["logits", "probs"])
def test_pyros_own_one_hot_is_a_layer(ppl, by):
    graph = zoo.graph({"v": ("bernoulli", 3), "h": ("onehot", 2)}, "vh")
    logits = ppl.array(graph.layers["h"].bias)

    def model(v):
        with ppl.ebm.data_plate(v):
            v = zoo.bernoulli(ppl, "v", graph.layers["v"].bias, obs=v)
            h = pyro.sample(
                "h",
                ppl.dist.OneHotCategorical(**{by: logits if by == "logits" else logits.softmax(0)}),
            )
            ppl.ebm.couple("vh", v, graph.weights["v", "h"], h)

    assert_close(ppl.ebm.log_likelihood(model, DATA).per_row, graph.log_likelihood(v=DATA))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_jit_trace_that_would_freeze_the_chains_is_refused(ppl):
    model = zoo.model(ppl, RBM)
    objective = ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(model))
    guide = objective.guide()
    with pytest.raises(ValueError, match=r"torch\.jit"):
        torch.jit.trace(lambda v: objective(model, guide, v), ppl.array(DATA))
