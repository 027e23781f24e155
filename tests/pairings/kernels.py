"""The check of each kernel: the log density that it reports, and what its draws should satisfy."""

from functools import partial

import numpy as np
from scipy import stats

import ebmppl
from tests.checks import ALPHA
from tests.pairings import posteriors
from tests.pairings.densities import Mixture
from tests.pairings.models import QUIET
from tests.pairings.steps import gibbs, take_step

NUM_CHAINS = 3000
NUM_DRIVEN_STEPS = 100
MASKED_SHARE = 0.3


class Metropolis(ebmppl.Transition):
    """A person's own kernel, for every family: symmetric proposals, and Metropolis's test.

    A third of the discrete units or groups are redrawn uniformly. A real unit takes a random
    step, unless it is exactly 0, which is a spike that is off.
    """

    is_reversible = True

    def move(self, key, target, values):
        ops, xp = target.ops, target.ops.xp
        accept_key, *keys = ops.split(key, 1 + len(values))
        proposed = {
            name: self._proposal(site_key, ops, target[name].family.states, values[name])
            for name, site_key in zip(target.names, keys, strict=True)
        }
        gain = target.log_density(proposed) - target.log_density(values)
        takes = xp.log(ops.uniform(accept_key, gain.shape, gain)) < gain
        return {name: xp.where(takes[..., None], proposed[name], x) for name, x in values.items()}

    def _proposal(self, key, ops, states, x):
        if states is None:
            return ops.xp.where(x == 0, x, x + 0.3 * ops.normal(key, x.shape, x))
        groups = x.reshape((*x.shape[:-1], -1, states.shape[1]))
        slot = ops.xp.floor(3 * len(states) * ops.uniform(key, (*groups.shape[:-1], 1), x))
        for i, state in enumerate(states):
            groups = ops.xp.where(slot == i, ops.xp.asarray(state.tolist(), dtype=x.dtype), groups)
        return groups.reshape(x.shape)


def _run(ppl, case, kernel, **options):
    """The draws by site, shaped (chain, draw, ...), and their reported log densities."""
    run = ppl.ebm.run_chains(kernel, *case.covariates, **options, **QUIET)
    draws = case.flat(run.posterior.data_vars)
    assert draws.keys() == case.density.sizes.keys()
    return draws, run.sample_stats["lp"].values


def _assert_lp(case, params, draws, lp):
    """Rounding grows with the values, which are in the thousands under a flat prior."""
    largest = max(abs(x).max() for x in draws.values())
    expected = case.density.log_joint(params, draws).reshape(*lp.shape, -1).sum(-1)  # over any rows
    np.testing.assert_allclose(lp, expected, 1e-5, 1e-4 * largest)


def _features(case, x):
    """For each chain: the log density, each unit, which are 0, and the product of each pair."""
    lp = case.density.log_joint(case.params, x)
    units = np.concatenate([x[name] for name in case.density.sizes], -1)
    first, second = np.triu_indices(units.shape[-1])
    parts = lp, units, units == 0, units[..., first] * units[..., second]
    return np.concatenate([part.reshape(len(units), -1) for part in parts], 1)


def _assert_same_distribution(case, found, expected):
    """For independent chains, the mean difference in each feature is 0 within its error."""
    gaps = _features(case, found) - _features(case, expected)
    limit = stats.norm.isf(ALPHA / 2 / gaps.shape[1]) * np.sqrt((gaps**2).sum(0))
    np.testing.assert_array_less(abs(gaps.sum(0)), limit + 1e-3)


def _invariant(make, ppl, case, num_steps=8, num_chains=NUM_CHAINS):
    """Chains that start from exact draws move, and end as exact draws."""
    start = case.draw(num_chains)
    options = {"num_warmup": 0, "num_samples": num_steps, "thinning": num_steps}
    kernel = make(ppl.ebm, case.model(ppl.ebm))
    draws, lp = _run(
        ppl, case, kernel, num_chains=num_chains, init_values=case.shaped(start), **options
    )
    _assert_lp(case, case.params, draws, lp)
    end = {name: x[:, -1] for name, x in draws.items()}
    _assert_same_distribution(case, end, start)
    _assert_moves(case, start, end, case.draw(num_chains, seed=1))


def _assert_moves(case, start, end, fresh):
    """Each site changes at least a tenth as often as it does between independent draws."""
    for name, x in start.items():
        moved, most = ((abs(y[name] - x) > 1e-3).mean() for y in (end, fresh))
        # Codes near 1000 all but fix the rows, so short steps can change only those near an edge.
        least = 0 if (case.name, name) == ("Decoder", "v") else most / 10
        assert moved > least, f"{name} hardly moves"


def _driven(make, ppl, case):
    """Time averages come nearer to the data's than those of as many independent rows would."""
    options = {"num_chains": 8, "num_warmup": NUM_DRIVEN_STEPS, "num_samples": NUM_DRIVEN_STEPS}
    draws, lp = _run(ppl, case, make(ppl.ebm, case), **options)
    _assert_lp(case, case.params, draws, lp)
    found, wanted = (_moments(case, v) for v in (draws[case.density.visible], case.rows))
    errors = (found.mean(1) - wanted.mean(0)) ** 2
    np.testing.assert_array_less(errors.mean(), wanted.var(0).mean() / NUM_DRIVEN_STEPS)


def _fast_weights(ebm, case):
    """With no decay they end at the data's moments. Unbounded units need gentler pushes."""
    step_size = 0.05 if isinstance(case.density, Mixture) else 0.2
    return ebm.FastWeights(gibbs(ebm, case.model(ebm)), case.data, step_size=step_size, decay=1)


def _herding(ebm, case):
    return ebm.Herding(case.model(ebm), case.data, step_size=1, num_steps=2)


def _moments(case, v):
    """The visible units, and for a lattice its coupled pairs too."""
    return np.concatenate([v, case.density.pairs(v)], -1) if not case.density.hidden else v


def denoising_chain(ppl, case):
    """Three steps of the oracle's own chain, from the same rows, give the same distribution."""
    model, density, rng = case.model(ppl.ebm), case.density, np.random.default_rng(0)
    guide = ppl.ebm.AutoencoderGuide(model, corruption="masking", corruption_level=MASKED_SHARE)
    step, x = take_step(ppl, case, model, guide=guide), {"v": case.rows.repeat(250, 0)}
    options = {"num_chains": len(x["v"]), "num_warmup": 0, "num_samples": 3, "init_values": x}
    draws, lp = _run(ppl, case, ppl.ebm.DenoisingChain(step.result.guide), **options)
    _assert_lp(case, step.end, draws, lp)
    for i in range(3):
        masked = x["v"] * (rng.random(x["v"].shape) > MASKED_SHARE)
        h = posteriors.autoencoder(density, step.end, masked)
        x = {"h": h, "v": density.draw_child(step.end, rng, h)}
        _assert_same_distribution(case, {name: y[:, i] for name, y in draws.items()}, x)


def exchange(ppl, case):
    data = case.data if case.covariates else (case.data,)
    ppl.ebm.run_chains(ppl.ebm.Exchange(case.model(ppl.ebm)), *data, num_chains=2, **QUIET)
    raise AssertionError("Exchange ran on a model with no prior, and has no oracle here")


def _plain(name):
    return partial(_invariant, lambda ebm, m: getattr(ebm, name)(m))


CHECKS = {
    "BlockGibbs": _plain("BlockGibbs"),
    "GibbsWithGradients": _plain("GibbsWithGradients"),
    "DiscreteLangevin": _plain("DiscreteLangevin"),
    "Langevin": partial(_invariant, lambda ebm, m: ebm.Langevin(m, 0.05)),
    # Every replica starts from the same draw, so the hot ones need time to reach their own rungs.
    "ParallelTempering": partial(
        _invariant, lambda ebm, m: ebm.ParallelTempering(gibbs(ebm, m), 3), num_steps=40
    ),
    # Each transition ends with a plain step, which hides most of any error from fewer chains.
    "TemperedTransitions": partial(
        _invariant,
        lambda ebm, m: ebm.TemperedTransitions(gibbs(ebm, m), 3),
        num_steps=2,
        num_chains=10 * NUM_CHAINS,
    ),
    "SwendsenWang": _plain("SwendsenWang"),
    "ModeJumps": partial(
        _invariant,
        lambda ebm, m: ebm.ModeJumps(m, num_temperatures=2),
        num_steps=3,
        num_chains=3 * NUM_CHAINS,
    ),
    "CustomKernel": partial(_invariant, lambda ebm, m: ebm.CustomKernel(m, Metropolis())),
    "FastWeights": partial(_driven, _fast_weights),
    "Herding": partial(_driven, _herding),
    "DenoisingChain": denoising_chain,
    "Exchange": exchange,
}
