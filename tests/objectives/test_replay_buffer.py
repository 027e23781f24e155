"""Persistent chains that take turns and restart."""

import numpy as np
import pytest
from scipy import stats

from tests import networks, zoo
from tests.checks import ALPHA, Z, assert_close, may_be_useless

QUIET = {"seed": 0, "progress_bar": False}
ROWS = np.random.default_rng(0).normal([1.0, -0.5], [0.5, 0.3], size=(400, 2))


def quartic(ppl):
    """A Normal in disguise, so that it has a remainder and a known best fit."""

    def model(v=None):
        a, b = ppl.param("a", ppl.array([0.0, 0.0])), ppl.param("b", ppl.array([1.0, 1.0]))
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(ppl.array([0, 0]), 100.0).to_event(1), obs=v)
            ppl.factor("energy", -0.5 * (abs((v - a) * ppl.xp.exp(b)) ** 2.0001).sum(-1))

    return model


@pytest.mark.slow
@pytest.mark.ci_host("numpyro", both=["False"])
@pytest.mark.parametrize("adjusted", [True, False])
def test_a_buffer_that_restarts_finds_the_likeliest_params(ppl, adjusted):
    """The tolerance is the sampling error of the 100 rows of one batch."""
    model = quartic(ppl)
    kernel = ppl.ebm.Langevin(model, None if adjusted else 0.01, adjusted=adjusted, bounds=(-3, 4))
    objective = ppl.ebm.PersistentCD(kernel, 100, 40, buffer_size=300, restart_rate=0.05)
    result = ppl.ebm.fit(model, ROWS, objective=objective, num_epochs=40, **QUIET)
    assert_close(result.params["a"], ROWS.mean(0), 0.05)
    assert_close(result.params["b"], -np.log(ROWS.std(0)), 0.1)
    assert result.chains["v"].shape == (300, 2)


@may_be_useless
def test_chains_take_turns_and_restart_at_their_rate_from_uniform_noise(ppl):
    model, ebm = quartic(ppl), ppl.ebm
    still, seen = ebm.Langevin(model, 1e-12, adjusted=False, bounds=(-3, 4)), []
    objective = ebm.PersistentCD(still, 1000, buffer_size=3000, restart_rate=0.3)

    def note(epoch, result):
        seen.append(np.asarray(result.chains["v"]).copy())

    ebm.fit(model, ROWS[:9], objective=objective, num_epochs=2, callback=note, **QUIET)
    np.testing.assert_array_equal(seen[1][:2000], seen[0][1000:])
    has_restarted = abs(seen[1][2000:] - seen[0][:1000]).max(-1) > 1e-4
    assert has_restarted.mean() == pytest.approx(0.3, abs=Z * (0.21 / 1000) ** 0.5)
    assert stats.kstest(seen[1].ravel(), stats.uniform(-3, 7).cdf).pvalue > ALPHA


@pytest.mark.ci_host("pyro")
def test_a_buffer_of_gibbs_chains_trains_an_rbm(ppl):
    (data, truth, independent), model = zoo.two_patterns(), ppl.ebm.models.RBM(4, 2)
    objective = ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(model), 50, 5, buffer_size=120)
    result = ppl.ebm.fit(model, data, objective=objective, num_epochs=100, **QUIET)
    assert ppl.ebm.log_likelihood(result.model, data).value > (truth + independent) / 2


@may_be_useless
@pytest.mark.slow
@pytest.mark.ci_host("pyro")
def test_a_checkpoint_keeps_the_buffer(ppl, tmp_path):
    library = networks.usual(ppl)
    model = networks.energy_model(ppl, library, networks.mlp(library, 2, 1))
    objective = ppl.ebm.PersistentCD(
        ppl.ebm.Langevin(model), 10, 3, buffer_size=25, restart_rate=0.1
    )
    options = {"objective": objective, "num_epochs": 3, **QUIET}

    def stop(epoch, result):
        if epoch == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        ppl.ebm.fit(model, ROWS, checkpoint=tmp_path, callback=stop, **options)
    resumed, whole = (ppl.ebm.fit(model, ROWS, checkpoint=x, **options) for x in (tmp_path, None))
    np.testing.assert_array_equal(resumed.chains["v"], whole.chains["v"])


def test_a_buffer_that_cannot_work_is_refused(ppl):
    ebm, model = ppl.ebm, ppl.ebm.models.RBM(4, 2)
    with pytest.raises(ValueError, match="buffer_size must be an integer of at least 100"):
        ebm.PersistentCD(ebm.BlockGibbs(model), buffer_size=50)
    with pytest.raises(ValueError, match="restart_rate must be"):
        ebm.PersistentCD(ebm.BlockGibbs(model), restart_rate=5)
    with pytest.raises(ValueError, match="can't take turns"):
        ebm.PersistentCD(ebm.ModeJumps(model), restart_rate=0.1)
