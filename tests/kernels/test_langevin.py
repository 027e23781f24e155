"""What Langevin has beyond the conformance tests: its bias, its bounds, and its replayed steps."""

import pickle

import numpy as np
import pytest
from scipy import stats

import ebmppl
from tests import zoo
from tests.checks import ALPHA, Z, assert_chain_means, assert_close, last_draws

QUIET = {"seed": 0, "progress_bar": False}
SCALES = np.array([0.5, 2.0])


def normal(ppl, scale=SCALES, extra=None):
    def model(v=None):
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(0.0, ppl.array(scale)).to_event(1), obs=v)
            if extra is not None:
                ppl.factor("extra", extra(v))

    return model


def ends(ppl, kernel, steps=200, num_chains=4000, **options):
    options |= {"num_warmup": steps - 2, "num_samples": 2, "thinning": 2}
    return ppl.ebm.run_chains(kernel, num_chains=num_chains, **options, **QUIET)


def problems(draws):
    return {problem.kind for problem in ebmppl.diagnose(draws).problems}


@pytest.mark.quick
def test_unadjusted_steps_have_their_known_bias_and_diagnose_finds_it(ppl):
    draws = ends(ppl, ppl.ebm.Langevin(normal(ppl), 0.2, adjusted=False))
    variance = SCALES**2 / (1 - 0.2 / 2 / SCALES**2)
    assert_close(last_draws(draws)["v"].var(0) / variance, [1, 1], Z * (2 / 4000) ** 0.5)
    assert "approximate" in problems(draws)
    adjusted = ends(ppl, ppl.ebm.Langevin(normal(ppl), 0.2))
    assert_close(last_draws(adjusted)["v"].var(0) / SCALES**2, [1, 1], Z * (2 / 4000) ** 0.5)


@pytest.mark.ci_host("pyro", both=["1.0-False"])
@pytest.mark.parametrize("adjusted", [True, False])
@pytest.mark.parametrize("unit", [1e-3, 1.0, 100.0])
def test_the_step_tunes_itself_at_any_scale(ppl, unit, adjusted):
    """The unadjusted step is tuned to a variance that is about 6% too large."""
    model = normal(ppl, unit * np.ones(1))
    draws = ends(ppl, ppl.ebm.Langevin(model, adjusted=adjusted), steps=400)
    error = last_draws(draws)["v"].var() / unit**2 - 1
    assert -Z * (2 / 4000) ** 0.5 < error < Z * (2 / 4000) ** 0.5 + 0.1 * (not adjusted)
    assert "approximate" not in problems(draws)


@pytest.mark.ci_host("pyro", both=["True-bounds0"])
@pytest.mark.parametrize("bounds", [(-0.2, 1.0), (0.3, None)])
@pytest.mark.parametrize("adjusted", [True, False])
def test_bounds_give_the_model_restricted_to_them(ppl, adjusted, bounds):
    kernel = ppl.ebm.Langevin(
        normal(ppl, [0.5, 0.7]), 0.3 if adjusted else 0.005, adjusted=adjusted, bounds=bounds
    )
    v = last_draws(ends(ppl, kernel, steps=400))["v"]
    for x, scale in zip(v.T, [0.5, 0.7], strict=True):
        truth = stats.truncnorm(bounds[0] / scale, (bounds[1] or np.inf) / scale, scale=scale)
        assert stats.kstest(x, truth.cdf).pvalue > ALPHA


def test_it_runs_under_the_stock_mcmc_pickles_and_resumes(ppl):
    kernel = ppl.ebm.Langevin(zoo.model(ppl, zoo.GAUSSIAN))
    mcmc = ppl.mcmc(kernel, num_chains=2, num_samples=600)
    assert_chain_means(ebmppl.to_arviz(mcmc).posterior["v"], zoo.GAUSSIAN.table().mean("v"))
    options = {"num_samples": 6, "thinning": 3, "progress_bar": False}
    first = ppl.ebm.run_chains(kernel, num_warmup=6, seed=1, **options)
    second = ppl.ebm.run_chains(pickle.loads(pickle.dumps(kernel)), resume=first, **options)
    whole = ppl.ebm.run_chains(kernel, num_warmup=6, seed=1, **options | {"num_samples": 12})
    np.testing.assert_array_equal(second.posterior["v"], whole.posterior["v"][:, 2:])


def written_in_place(v):
    x = v * 1.0
    x[..., 0] += v[..., 1].sin()
    return x.relu_().square().sum(-1)


def into_a_buffer(v):
    x = v.new_zeros((*v.shape[:-1], 3))
    x[..., 1:] = v
    return x.cumsum(-1).cos().sum(-1)


SPELLINGS = {
    "views": lambda v: (v[..., None] * v[..., None, :]).mT.flip(-1).tanh()[..., 0, :].sum(-1),
    "pieces": lambda v: __import__("torch").stack(v.unbind(-1)[::-1]).sort(0).values[0].sin(),
    "in place": written_in_place,
    "buffer": into_a_buffer,
    "no gradient": lambda v: (v.sum(-1) > 0).float(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_replayed_steps_are_those_of_the_model_itself(on_pyro, spelling):
    """The oracle takes the same steps by torch's own autograd, with the same generator."""
    import torch

    ppl, extra = on_pyro, SPELLINGS[spelling]
    x = start = ppl.array(np.random.default_rng(0).normal(size=(7, 2)))
    kernel = ppl.ebm.Langevin(normal(ppl, extra=extra), 0.01, adjusted=False)
    flat = ppl.ebm.Langevin(
        normal(ppl, 1e9 * SCALES, lambda v: 0 * v.sin().sum(-1)), 0.01, adjusted=False
    )
    options = {"num_chains": 7, "num_warmup": 0, "num_samples": 6, "init_values": {"v": start}}
    found, walk = (
        ppl.ebm.run_chains(k, **options, **QUIET).posterior["v"].values for k in (kernel, flat)
    )
    for i, noise in enumerate(np.diff(walk, axis=1, prepend=start[:, None]).swapaxes(0, 1)):
        x = x.detach().requires_grad_()
        lp = extra(x) - 0.5 * (x / ppl.array(SCALES)).square().sum(-1)
        x = x + 0.01 * torch.autograd.grad(lp.sum(), x)[0] + ppl.array(noise)
        assert_close(found[:, i], x.detach().numpy())


def test_what_it_cannot_do_is_refused(ppl):
    ebm, model = (
        ppl.ebm,
        normal(ppl, extra=lambda v: ppl.param("w", ppl.array(1.0)) * ppl.xp.sin(v.sum(-1))),
    )
    with pytest.raises(ValueError, match="all discrete.*DiscreteLangevin"):
        ends(ppl, ebm.Langevin(zoo.model(ppl, zoo.RBM)))
    with pytest.raises(ValueError, match="which sites they hold for.*'v', 'h'"):
        ends(ppl, ebm.Langevin(zoo.model(ppl, zoo.ALL["coupled normals"]), bounds=(0, 1)))
    with pytest.raises(ValueError, match="clamped outside its bounds"):
        ends(ppl, ebm.Langevin(ebm.clamp(normal(ppl), {"v": [2, np.nan]}), bounds=(0, 1)))
    with pytest.raises(ValueError, match="low below high"):
        ebm.Langevin(model, bounds=(1, 0))
    for options in ({"adjusted": False}, {"bounds": (0, 1)}):
        with pytest.raises(ValueError, match="doesn't leave the model's distribution invariant"):
            ebm.ParallelTempering(ebm.Langevin(model, **options))
    with pytest.raises(ValueError, match="Give Langevin a step_size"):
        ebm.ContrastiveDivergence(ebm.Langevin(model))
    objective = ebm.PersistentCD(ebm.Langevin(model, bounds=(0, 1)))
    with pytest.raises(ValueError, match="range from 0 to 255"):
        ebm.fit(model, np.array([[0, 255], [9, 99]]), objective=objective)
