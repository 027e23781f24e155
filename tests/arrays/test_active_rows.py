"""On torch, large layers that are mostly off are multiplied by adding rows of the weight."""

import importlib

import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_close
from tests.oracle import Graph, Units

_rng = np.random.default_rng(0)
WIDE = Graph(
    {"v": Units("bernoulli", _rng.normal(-3, 1, 330)), "h": Units("bernoulli", np.full(210, -2.0))},
    {("v", "h"): _rng.normal(0, 0.1, (330, 210))},
)
KERNELS = {
    "Gibbs": lambda ebm, model: ebm.BlockGibbs(model),
    "tempered": lambda ebm, model: ebm.ParallelTempering(ebm.BlockGibbs(model), betas=[0.8, 1]),
    "gradients": lambda ebm, model: ebm.DiscreteLangevin(model),
}


@pytest.fixture
def module(on_pyro, monkeypatch):
    module = importlib.import_module("ebmppl.arrays.torch_active_rows")
    if module.active_rows(on_pyro.array(WIDE.weights["v", "h"])) is None:
        pytest.skip("torch has no fast kernel for this processor")
    monkeypatch.setattr(module, "_MIN_WORK", 0)
    return module


def with_and_without(module, monkeypatch, work):
    calls, bag = [], module.torch.embedding_bag
    monkeypatch.setattr(
        module.torch, "embedding_bag", lambda *a, **k: calls.append(1) or bag(*a, **k)
    )
    quick, count = work(), len(calls)
    monkeypatch.setattr(module, "_MAX_DENSITY", -1)
    dense = work()
    assert 0 < count == len(calls)
    return quick, dense


@pytest.mark.parametrize("kind", KERNELS)
def test_the_draws_are_the_dense_ones_and_the_log_density_never_drifts(
    on_pyro, module, monkeypatch, kind
):
    kernel = KERNELS[kind](on_pyro.ebm, zoo.model(on_pyro, WIDE))
    options = {"num_chains": 20, "num_warmup": 0, "num_samples": 60, "progress_bar": False}
    options["init_values"] = {"v": np.zeros(330), "h": np.zeros(210)}
    quick, dense = with_and_without(
        module, monkeypatch, lambda: on_pyro.ebm.run_chains(kernel, seed=0, **options)
    )
    # Sums round differently, so one draw in some millions falls the other way.
    assert (quick.posterior["v"] == dense.posterior["v"]).values.all((1, 2)).mean() >= 0.9
    values = {name: quick.posterior[name].values for name in "vh"}
    assert_close(quick.sample_stats["lp"], WIDE.log_density(values), 1e-3)


def test_training_follows_the_weights_as_they_move(on_pyro, module, monkeypatch):
    ebm, data = on_pyro.ebm, np.random.default_rng(1).random((40, 330)) < 0.1
    model = zoo.model(on_pyro, WIDE)
    options = {"optimizer": on_pyro.sgd(0.05), "num_epochs": 1, "batch_size": 10, "seed": 0}
    options |= {"objective": ebm.PersistentCD(ebm.BlockGibbs(model), 10), "progress_bar": False}
    quick, dense = with_and_without(
        module, monkeypatch, lambda: ebm.fit(model, data, **options).params["W_vh"]
    )
    assert_close(quick, np.asarray(dense))
