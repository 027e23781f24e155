"""On torch, the fields of large layers are updated from the units that flip."""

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
    module = importlib.import_module("ebmppl.arrays.torch_flips")
    if module.flip_products(on_pyro.array(WIDE.weights["v", "h"])) is None:
        pytest.skip("torch has no fast kernel for this processor")
    monkeypatch.setattr(module, "_MIN_WORK", 0)
    monkeypatch.setattr(module, "_MAX_INDICES", 2000)  # so that the strips come in several parts
    return module


def with_and_without(module, monkeypatch, work):
    calls, bag = [], module.torch.embedding_bag
    monkeypatch.setattr(
        module.torch, "embedding_bag", lambda *a, **k: calls.append(1) or bag(*a, **k)
    )
    quick, count = work(), len(calls)
    monkeypatch.setattr(module, "_MAX_FLIPPED", -1)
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


def test_any_series_of_calls_gives_the_dense_products_or_none(on_pyro, module):
    rng, W = np.random.default_rng(2), on_pyro.array(WIDE.weights["v", "h"])
    times, spins = module.flip_products(W), rng.choice([-1.0, 1.0], (2, 3, 210))
    for share in [0.1] * 300 + [0, 1, 0.1]:
        spins *= np.where(rng.random(spins.shape) < share, -1, 1)
        assert_close(times(on_pyro.array(spins), W, True), spins @ WIDE.weights["v", "h"].T, 2e-5)
    assert times(on_pyro.array(spins / 2), W, True) is None
    assert times(on_pyro.array(spins).requires_grad_(), W, True) is None
    assert times(on_pyro.array(spins), W + 1, True) is None
    assert times(on_pyro.array(spins), W.mul_(2), True) is None
    assert module.flip_products(1e4 * W) is None
