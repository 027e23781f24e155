"""The check of each objective: one plain step is the gradient of its documented criterion."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import softmax

from tests.checks import assert_close
from tests.pairings import guides, posteriors
from tests.pairings.densities import Binary, Mixture, unit_normals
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
)

NOISE_SCALE, NUM_NOISE_DRAWS = 0.5, 100_000
DEFAULT_GUIDES = {
    "SparseCoding": guides.verify_map,
    "ConvolutionalSparseCoding": guides.verify_map,
    "ICA": guides.verify_mean_field,
    "Decoder": guides.verify_amortized,
}
"""These models' codes can't be summed out, so a guide's criterion stands for the likelihood."""


def _step(ppl, case, objective, copies=1, **options):
    return take_step(ppl, case, case.model(ppl.ebm), copies, objective=objective, **options)


def _log_mass(case):
    return partial(case.density.log_mass, v=case.rows)


def exact_likelihood(ppl, case):
    verify = DEFAULT_GUIDES.get(case.name)
    copies = NUM_COPIES if verify is guides.verify_amortized else 1
    step = _step(ppl, case, ppl.ebm.ExactLikelihood(), copies)
    if verify is not None:
        verify(ppl, case, step)
        return

    def log_likelihood(p):
        return case.density.log_mass(p, case.rows) - case.density.log_z(p)

    reported = step.result.history["log_likelihood"][-1]
    assert_close(reported, log_likelihood(step.end).mean(), ROUNDING)
    assert_ascends(case, step, log_likelihood)


def contrastive_divergence(ppl, case):
    """Its chains don't tune HMC's step size, so they need longer trajectories to mix."""
    kernel = gibbs(ppl.ebm, case.model(ppl.ebm), num_leapfrog_steps=8)
    step = _step(ppl, case, ppl.ebm.ContrastiveDivergence(kernel, NUM_SWEEPS), NUM_COPIES)
    assert_ascends(case, step, _log_mass(case), negative_phase(case))


def _persistent(name, ppl, case):
    objective = getattr(ppl.ebm, name)(gibbs(ppl.ebm, case.model(ppl.ebm)), NUM_DRAWS, NUM_SWEEPS)
    assert_ascends(case, _step(ppl, case, objective), _log_mass(case), negative_phase(case))


def wake_sleep(ppl, case):
    """The model climbs log p at the guide's draws, and the guide climbs log q at the model's."""
    objective = ppl.ebm.WakeSleep(1, NUM_SWEEPS)
    if case.name == "Decoder":  # its prior dreams of codes near 1000, so the gradient is huge
        with ppl.float64():
            step = _step(ppl, case, objective, NUM_COPIES, rate=1e-10)
    else:
        step = _step(ppl, case, objective, NUM_COPIES)
    density, rng = case.density, np.random.default_rng(1)
    held = {name: step.start[name] for name in case.params}
    below = {"h1": "v", "h2": "h1"} if isinstance(density, Binary) else {"h": "v"}

    def factor(p, name, x):
        if isinstance(density, Binary):
            return posteriors.layerwise(p | held, name, x[below[name]])
        return posteriors.network(density, p, x["v"])[name]

    awake, dreams = {"v": case.rows}, case.draw(NUM_DRAWS, seed=2)
    for name in below:
        q = factor(step.start, name, awake)
        awake[name] = q.value(*q.noise(rng, (NUM_COPIES, 12, density.sizes[name])))

    def log_q(p):
        qs = {name: factor(p, name, dreams) for name in below}
        return sum(q.log_discrete(dreams[n]) + q.log_continuous(dreams[n]) for n, q in qs.items())

    phases = [Average(lambda p: density.log_joint(p, awake)), Average(log_q)]
    phases += [negative_phase(case)] if case.name == "DBN" else []
    assert_ascends(case, step, lambda p: 0.0, *phases)


def _on_conditionals(name, score, ppl, case):
    """`score` takes the probabilities of a group's states, and a mask of its own state."""
    step, rows, states = _step(ppl, case, getattr(ppl.ebm, name)()), [], []
    for place, options in case.density.groups():
        rows.append(np.repeat(case.rows[:, None], len(options), 1))
        rows[-1][..., place] = options
        states.append((case.rows[:, None, place] == options).all(-1))

    def criterion(p):
        probs = softmax(case.density.log_mass(p, np.array(rows)), -1)
        return score(probs, np.array(states)).sum((0, 2))

    assert_ascends(case, step, criterion)


def _log_score(probs, is_own):
    return is_own * np.log(probs)


def _brier_score(probs, is_own):
    """For two states, that sums to minus the square of the probability of a flip."""
    return -0.5 * (probs - is_own) ** 2


def score_matching(ppl, case):
    step, nudges = _step(ppl, case, ppl.ebm.ScoreMatching()), 0.003 * np.eye(9)[:, None]

    def criterion(p):
        down, here, up = (case.density.log_mass(p, case.rows + k * nudges) for k in (-1, 0, 1))
        return -(0.5 * ((up - down) / 0.006) ** 2 + (up - 2 * here + down) / 0.003**2).sum(0)

    assert_ascends(case, step, criterion)


def denoising_score_matching(ppl, case):
    step = _step(ppl, case, ppl.ebm.DenoisingScoreMatching(NOISE_SCALE), NUM_COPIES)
    noise = np.random.default_rng(0).normal(size=(NUM_COPIES // 5, 12, 9))
    noise, nudges = np.stack([noise, -noise]), 1e-4 * np.eye(9)[:, None, None, None]
    noisy = case.rows + NOISE_SCALE * noise

    def terms(p):
        slopes = (case.density.log_mass(p, noisy + nudges) - case.density.log_mass(p, noisy)) / 1e-4
        return -0.5 * ((NOISE_SCALE * np.moveaxis(slopes, 0, -1) + noise) ** 2).sum(-1).mean(0)

    assert_ascends(case, step, lambda p: 0.0, Average(terms))


def noise_contrastive(ppl, case):
    """With this much noise the gradient is the likelihood's, with log Z by importance sampling."""
    if isinstance(case.density, Mixture):  # the noise is fitted to the rows, and must cover p
        case = replace(case, data=1.6 * case.data)
    step = _step(ppl, case, ppl.ebm.NoiseContrastive(None, NUM_NOISE_DRAWS), NUM_COPIES // 10)
    density, draws = case.density, case.draw(NUM_DRAWS)
    v = draws[density.visible]
    log_p = density.log_mass(step.start, v) - density.log_z(step.start)
    ratios = np.exp(log_p - _independent_units(case, v))
    negative = Average(lambda p: -density.log_joint(p, draws), NUM_NOISE_DRAWS, ratios)
    assert_ascends(case, step, _log_mass(case), negative)


def margin_ranking(ppl, case):
    step, rng = _step(ppl, case, ppl.ebm.MarginRanking(), NUM_COPIES), np.random.default_rng(0)
    rivals = np.tile(case.rows, (NUM_COPIES, 1, 1))
    is_real = isinstance(case.density, Mixture)
    places = [[i] for i in range(9)] if is_real else [place for place, _ in case.density.groups()]
    ranks = rng.random((len(places), NUM_COPIES, 12)).argsort(0)
    for place, is_changed in zip(places, ranks < max(round(0.2 * len(places)), 1), strict=True):
        others = case.rows[:, place][rng.integers(12, size=is_changed.shape)]
        rivals[..., place] = np.where(is_changed[..., None], others, rivals[..., place])

    def terms(p):
        gaps = case.density.log_mass(p, case.rows) - case.density.log_mass(p, rivals)
        return -np.maximum(1 - gaps, 0)

    assert_ascends(case, step, lambda p: 0.0, Average(terms))


def _independent_units(case, v):
    """The log density of the default noise, which is fitted to the rows."""
    if isinstance(case.density, Mixture):
        return unit_normals(v, case.rows.mean(0), case.rows.std(0)).sum(-1)
    counts = [
        (v[:, None, place] == case.rows[:, place]).all(-1).sum(1)
        for place, _ in case.density.groups()
    ]
    copies = NUM_COPIES // 20  # each half of the batch, in which every state counts once more
    return np.log((copies * np.array(counts) + 1) / (12 * copies + 2)).sum(0)


CHECKS = {
    "ExactLikelihood": exact_likelihood,
    "ContrastiveDivergence": contrastive_divergence,
    "PersistentCD": partial(_persistent, "PersistentCD"),
    "FastPersistentCD": partial(_persistent, "FastPersistentCD"),
    "WakeSleep": wake_sleep,
    "PseudoLikelihood": partial(_on_conditionals, "PseudoLikelihood", _log_score),
    "RatioMatching": partial(_on_conditionals, "RatioMatching", _brier_score),
    "ScoreMatching": score_matching,
    "DenoisingScoreMatching": denoising_score_matching,
    "NoiseContrastive": noise_contrastive,
    "MarginRanking": margin_ranking,
}
