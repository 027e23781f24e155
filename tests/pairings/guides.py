"""The check of each guide: its codes, the figure that `fit` reports, and one gradient step."""

from functools import partial

import numpy as np

from tests.checks import assert_close
from tests.pairings import posteriors
from tests.pairings.steps import (
    NUM_COPIES,
    NUM_DRAWS,
    NUM_SWEEPS,
    ROUNDING,
    Average,
    assert_ascends,
    gibbs,
    negative_phase,
    take_step,
    to_numpy,
)

TOLERANCE = 1e-4
"""For the iterative guides. It bounds their last update, which is smaller than their error."""
UNSETTLED = 0.01
"""The error allowed in iterated codes, and in the gradient at them."""


def _check(verify, name, ppl, case, copies=1, **options):
    ebm, model, objective = ppl.ebm, case.model(ppl.ebm), None
    if not case.density.has_exact_log_z:  # the default's 100 chains would hide most errors
        objective = ebm.PersistentCD(gibbs(ebm, model), NUM_DRAWS, NUM_SWEEPS)
    guide = getattr(ebm, name)(model, **options)
    step = take_step(ppl, case, model, copies, guide=guide, objective=objective)
    verify(ppl, case, step)


def _assert_codes(ppl, case, step, expected, tolerance=ROUNDING):
    found = ppl.ebm.encode(step.result.model, case.data, step.result.guide)
    found = case.flat({name: to_numpy(x) for name, x in found.items()})
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert_close(found[name], x, tolerance)


def _assert_trains(case, step, criterion, *averages, tolerance=ROUNDING):
    """`assert_ascends`, for a criterion that lacks log Z."""
    if case.density.has_exact_log_z:
        parts = lambda p: criterion(p) - case.density.log_z(p), *averages
    else:
        parts = criterion, negative_phase(case), *averages
    assert_ascends(case, step, *parts, tolerance=tolerance)


def _assert_point(ppl, case, step, codes, tolerance=ROUNDING):
    _assert_codes(ppl, case, step, {"h": codes}, tolerance)
    expected = _log_joint(case, step.end, codes).mean()
    assert_close(step.result.history["log_joint"][-1], expected, ROUNDING)


def _log_joint(case, p, codes):
    return case.density.log_joint(p, {"h": codes, "v": case.rows})


def verify_mean_field(ppl, case, step):
    first, last = (
        posteriors.mean_field(case.density, p, case.rows) for p in (step.start, step.end)
    )
    _assert_codes(ppl, case, step, last.means, UNSETTLED)
    if case.density.has_exact_log_z:
        bound = last.bound(step.end).mean() - case.density.log_z(step.end)
        assert_close(step.result.history["elbo"][-1], bound, ROUNDING)
    _assert_trains(case, step, first.bound, tolerance=UNSETTLED)


def verify_map(ppl, case, step):
    first, last = (posteriors.mode(case.density, p, case.rows) for p in (step.start, step.end))
    _assert_point(ppl, case, step, last, UNSETTLED)
    _assert_trains(case, step, lambda p: _log_joint(case, p, first), tolerance=UNSETTLED)


def _verify_predictor(encoder, pull, ppl, case, step):
    """The model learns from the iterated codes, and the encoder from its distance to them."""
    predict = partial(encoder, case.density, v=case.rows)
    _assert_point(ppl, case, step, predict(step.end))
    codes = posteriors.mode(case.density, step.start, case.rows, predict(step.start), pull)
    held = {name: step.start[name] for name in case.params}

    def criterion(p):
        return _log_joint(case, p, codes) - 0.5 * ((codes - predict(p | held)) ** 2).sum(-1)

    _assert_trains(case, step, criterion, tolerance=UNSETTLED)


def verify_autoencoder(ppl, case, step):
    encode = partial(posteriors.autoencoder, case.density, v=case.rows)
    _assert_point(ppl, case, step, encode(step.end))
    _assert_trains(case, step, lambda p: _log_joint(case, p, encode(p)))


def verify_amortized(ppl, case, step):
    """The ELBO's gradient: by reparametrization, and for discrete parts by the score function."""
    density, rng = case.density, np.random.default_rng(0)
    factors = partial(posteriors.network, density, v=case.rows)
    _assert_codes(ppl, case, step, {name: q.mean for name, q in factors(step.end).items()})
    noise = {
        name: q.noise(rng, (2 * NUM_COPIES, *q.mean.shape))
        for name, q in factors(step.start).items()
    }

    def parts(p):
        qs = factors(p)
        x = {name: q.value(*noise[name]) for name, q in qs.items()}
        smooth = density.log_joint(p, x | {"v": case.rows})
        smooth = smooth - sum(q.log_continuous(x[name]) for name, q in qs.items())
        return smooth, sum(q.log_discrete(x[name]) for name, q in qs.items())

    weights = np.subtract(*parts(step.start))
    advantage = weights - weights.mean(0)

    def surrogate(p):
        smooth, discrete = parts(p)
        return smooth + advantage * discrete

    _assert_trains(case, step, lambda p: 0.0, Average(surrogate))


verify_psd = partial(_verify_predictor, posteriors.psd, 1.0)
verify_lista = partial(_verify_predictor, posteriors.lista, 0.0)

CHECKS = {
    "MeanFieldGuide": partial(_check, verify_mean_field, "MeanFieldGuide", tolerance=TOLERANCE),
    "MAPGuide": partial(_check, verify_map, "MAPGuide", tolerance=TOLERANCE),
    "PSDGuide": partial(_check, verify_psd, "PSDGuide", tolerance=TOLERANCE),
    "LISTAGuide": partial(_check, verify_lista, "LISTAGuide", tolerance=TOLERANCE),
    "AmortizedGuide": partial(_check, verify_amortized, "AmortizedGuide", copies=NUM_COPIES),
    "AutoencoderGuide": partial(_check, verify_autoencoder, "AutoencoderGuide"),
}
