"""`fit` reads a model once, and follows Python's state or says that it doesn't."""

import gc
import io
import itertools
import random
import types
import weakref

import numpy as np
import pytest

import ebmppl
from tests.checks import may_be_useless

pytestmark = may_be_useless

QUIET = {"seed": 0, "progress_bar": False}
_rng = np.random.default_rng(0)
DATA, W = 1.0 * (_rng.random((60, 5)) < 0.3), _rng.normal(0, 0.5, (5, 3))


def rbm(ppl, change):
    """A small RBM, whose matrix is `change(W)`."""

    def model(v=None):
        matrix, b = change(ppl.param("W", ppl.array(W))), ppl.param("b", ppl.xp.zeros(5))
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Bernoulli(logits=b).to_event(1), obs=v)
            h = ppl.sample("h", ppl.dist.Bernoulli(logits=ppl.xp.zeros(3)).to_event(1))
            ppl.ebm.couple("vh", v, matrix, h)

    return model


def fitted(ppl, change, data=DATA, **options):
    options = {"num_epochs": 2, "batch_size": 4, **QUIET} | options
    return np.asarray(ppl.ebm.fit(rbm(ppl, change), data, **options).params["W"])


@pytest.fixture
def unrecorded(monkeypatch, request):
    """A function after which Pyro runs the model at every step."""
    if request.config.option.device not in (None, "cpu"):
        pytest.skip("graphs take the place of recordings")
    return lambda: monkeypatch.setattr("ebmppl.arrays.torch_recording._record", lambda *_: None)


def test_pyro_runs_the_model_far_less_often_than_it_steps(on_pyro, unrecorded):
    calls = io.StringIO()  # which the model can't count by
    quick = fitted(on_pyro, lambda W: calls.write(".") * W.tanh(), batch_size=1)
    assert calls.tell() < 40
    unrecorded()
    np.testing.assert_array_equal(fitted(on_pyro, lambda W: W.tanh(), batch_size=1), quick)


def _awkward_changes():
    import torch

    class Reversed(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x), staticmethod(lambda ctx, g: -g)

    def into_a_buffer(W):
        buffer = torch.zeros(5, 3)
        buffer[1:].add_(W[1:])
        return buffer

    def without_gradient(W):
        with torch.no_grad():
            scale = W.abs().max()
        return W / scale

    def hooked(W):
        if (W := 1 * W).requires_grad:
            W.register_hook(lambda g: g.relu())
        return W

    return {
        "branch": lambda x: x if (x - torch.tensor(W)).abs().max() < 0.7 else 0.5 * x,
        "numpy": lambda W: W / float(W.detach().numpy().std()),
        "selection": lambda W: W / len(W[W > 0]),
        "buffer": into_a_buffer,
        "in place": lambda W: (2 * W).fill_diagonal_(0),
        "no_grad": without_gradient,
        "hook": hooked,
        "custom gradient": Reversed.apply,
        "dropout": torch.nn.functional.dropout,
    }


@pytest.mark.filterwarnings("ignore:Training made the model worse")
@pytest.mark.filterwarnings("ignore:The terms of .vh. depend on random numbers")
def test_what_a_recording_cannot_repeat_is_run_at_every_step(on_pyro, unrecorded):
    changes = _awkward_changes()
    quick = {name: fitted(on_pyro, change, num_epochs=1) for name, change in changes.items()}
    unrecorded()
    for name, change in changes.items():
        np.testing.assert_array_equal(fitted(on_pyro, change, num_epochs=1), quick[name], name)


@pytest.mark.parametrize("kind", ["number", "array", "closed form"])
def test_what_a_callback_changes_is_followed(ppl, kind, unrecorded):
    """From the second epoch on, the matrix has no effect, and so gets no gradient."""
    ebm, seen = ppl.ebm, []
    state = {"gain": np.ones(3) if kind == "array" else None}

    def change(W):
        return W if state["gain"] is None else W * ppl.array(state["gain"])

    def callback(epoch, result):
        seen.append(np.asarray(result.params["W"]))
        if kind == "array":
            state["gain"][:] = 0
        else:
            state["gain"] = 0.0

    chains = ebm.PersistentCD(ebm.BlockGibbs(rbm(ppl, change)), 4)
    options = {"objective": chains} if kind == "closed form" else {"optimizer": ppl.sgd(0.1)}
    fitted(ppl, change, callback=callback, center=False, **options)
    assert abs(seen[0] - W).max() > 0.01
    np.testing.assert_array_equal(seen[1], seen[0])


def restless(kind):
    """A function that gives another number at each call."""
    calls = []
    return {
        "counter": lambda: calls.append(1) or 1 + len(calls) / 1000,
        "random": lambda: 1 + random.random() / 10,
        "numpy": lambda rng=np.random.default_rng(0): 1 + rng.random() / 10,  # noqa: B008
    }[kind]


@pytest.mark.parametrize("kind", ["counter", "random", "numpy"])
def test_pyro_runs_a_restless_model_at_every_step(on_pyro, kind, unrecorded):
    gain, calls = restless(kind), []
    fitted(on_pyro, lambda W: calls.append(1) or gain() * W, batch_size=1)
    assert len(calls) > 2 * len(DATA)


@pytest.mark.parametrize("kind", ["list", "attribute", "tensor", "count"])
def test_pyro_follows_a_schedule_that_goes_by_the_models_calls(on_pyro, kind):
    calls, count, gains = [], itertools.count(), io.StringIO()
    held = types.SimpleNamespace(step=on_pyro.array(0.0) if kind == "tensor" else 0)

    def change(W):
        if kind == "list":
            step = calls.append(1) or len(calls)
        elif kind == "count":
            step = next(count)
        else:
            step = held.step = held.step + 1
        gains.write(gain := "1" if step < 100 else "2")
        return W * int(gain)

    fitted(on_pyro, change, batch_size=1)
    assert gains.getvalue().count("2") > 20


@pytest.mark.slow
@pytest.mark.parametrize("callback", [None, lambda *_: None], ids=["alone", "with a callback"])
def test_numpyro_warns_of_a_restless_model(on_numpyro, callback):
    gain = restless("counter")
    with pytest.warns(ebmppl.EbmpplWarning, match="Python state that changes by itself") as caught:
        fitted(on_numpyro, lambda W: gain() * W, callback=callback)
    assert len(caught) == 1


def test_state_that_changes_only_later_is_reported(on_pyro, unrecorded):
    batches = []
    with pytest.warns(ebmppl.EbmpplWarning, match="first 30 steps held that state fixed"):
        fitted(
            on_pyro,
            lambda W: W * (1 if len(batches) < 25 else 2),
            preprocess=lambda key, rows: batches.append(1) or rows,
        )


@pytest.fixture
def compilations():
    import jax

    seen = []

    def listener(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.slow
def test_a_second_fit_compiles_nothing_and_keeps_nothing_of_the_first(on_numpyro, compilations):
    def with_gain(gain, data=DATA):
        return fitted(on_numpyro, lambda W: W * gain, data)

    gain = on_numpyro.array([1.0, 2.0, 3.0])
    first, alive = with_gain(gain), weakref.ref(gain)
    del gain
    other = on_numpyro.array([1.0, 0.0, 3.0])
    compilations.clear()
    second = with_gain(other, 1 - DATA)
    assert not compilations
    np.testing.assert_array_equal(with_gain(on_numpyro.array([1.0, 2.0, 3.0])), first)
    np.testing.assert_array_equal(second[:, 1], np.float32(W[:, 1]))
    assert abs(with_gain(0.5) - with_gain(1.5)).max() > 0.01
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_fits_with_fused_sweeps_share_their_code_only_if_they_sweep_alike(on_numpyro, compilations):
    def with_sweeps(count):
        ebm, model = on_numpyro.ebm, rbm(on_numpyro, lambda W: W)
        objective = ebm.PersistentCD(ebm.BlockGibbs(model), num_chains=100, num_steps=count)
        return ebm.fit(model, DATA, objective=objective, num_epochs=1, **QUIET).params["W"]

    first = with_sweeps(1300)
    compilations.clear()
    np.testing.assert_array_equal(with_sweeps(1300), first)
    assert not compilations
    assert not np.array_equal(with_sweeps(1301), first)
