import numpy as np
import pytest
from scipy import optimize, special, stats

from tests import coders, zoo
from tests.checks import assert_close
from tests.coders import Coder


def bound(ppl, model, rows, **options):
    guide = ppl.ebm.MeanFieldGuide(model, **options)
    return np.asarray(ppl.ebm.log_likelihood(model, rows, "variational", guide=guide).per_row)


def means(ppl, model, rows, **options):
    return ppl.ebm.encode(model, rows, ppl.ebm.MeanFieldGuide(model, **options))


def s3c(ppl, atoms, noise):
    ones = np.ones(len(atoms))
    params = {"D": atoms, "b": 0 * atoms[0], "spike_logits": -2 * ones, "noise_scale": noise}
    model = ppl.ebm.models.SpikeSlabSparseCoding(*atoms.shape[::-1])
    return ppl.ebm.with_params(model, params | {"slab_loc": 0 * ones, "slab_scale": 2 * ones})


def spiked_elbo(v, logits, loc, log_scale):
    """By Gauss-Hermite quadrature, which is exact for these quadratic terms."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(4)
    rate, scale, lists = special.expit(logits), np.exp(log_scale), []
    for p, m, s in zip(rate, loc, scale, strict=True):
        slab = m + s * nodes
        log_q = np.append(np.log(p) + stats.norm.logpdf(slab, m, s), np.log1p(-p))
        lists.append((np.append(slab, 0), np.append(p * weights / weights.sum(), 1 - p), log_q))
    h, probs, log_q = (np.stack(np.meshgrid(*x), -1) for x in zip(*lists, strict=True))
    return (probs.prod(-1) * (Coder("spike").log_joint(v, h) - log_q.sum(-1))).sum()


@pytest.mark.quick
def test_it_is_exact_for_a_gaussian_model(ppl):
    coder = Coder("normal")
    model = coders.model(ppl, coder)
    assert_close(bound(ppl, model, coder.rows), coder.log_likelihoods())
    assert_close(means(ppl, model, coder.rows)["h"], coder.means())


@pytest.mark.quick
def test_spikes_and_slabs_reach_the_best_elbo_of_their_family(ppl):
    model, rows = coders.model(ppl, Coder("spike")), coders.REAL_ROWS
    found, codes = bound(ppl, model, rows, tolerance=1e-5), means(ppl, model, rows, tolerance=1e-5)
    for i, v in enumerate(rows):
        best = optimize.minimize(lambda q, v=v: -spiked_elbo(v, *q.reshape(3, 2)), np.zeros(6))
        assert_close(found[i], -best.fun)
        assert_close(codes["h"][i], special.expit(best.x[:2]) * best.x[2:4], tolerance=1e-3)


@pytest.mark.parametrize("name", ["deep", "full matrix", "edge lists"])
def test_coupled_layers_reach_the_best_elbo_of_independent_units(ppl, name):
    graph = zoo.ALL[name]
    rows = zoo.rows(graph, 1, "h" if name == "edge lists" else "v")
    visible = "h" if name == "edge lists" else "v"
    table = graph.table(**{visible: rows[0]})
    is_on = np.concatenate([x == 1 for n, x in table.values.items() if n != visible], axis=1)

    def loss(logits):
        log_q = special.log_expit(np.where(is_on, logits, -logits)).sum(-1)
        return np.exp(log_q) @ (log_q - table.log_masses)

    best = -optimize.minimize(loss, np.zeros(is_on.shape[1])).fun - graph.table().log_mass
    assert_close(bound(ppl, zoo.model(ppl, graph, visible), rows), [best])


@pytest.mark.parametrize(
    "coder",
    [
        *map(Coder, ["laplace", "student_t", "group", "spin"]),
        *(Coder(p, True) for p in ("bernoulli", "laplace", "spike")),
    ],
    ids=str,
)
def test_the_bound_stays_below_the_likelihood_and_no_step_lowers_it(ppl, coder):
    model = coders.model(ppl, coder)
    early, late = (bound(ppl, model, coder.rows, max_steps=steps) for steps in (1, 100))
    assert (early <= late + 1e-5).all()
    assert (late < coder.log_likelihoods()).all()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_damping_brings_near_copies_of_an_atom_to_a_fixed_point(ppl, noise):
    atoms, rows = coders.planted(4, 8, 300, rate=0.4)
    atoms = np.repeat(atoms, 5, axis=0) + 0.05 * np.random.default_rng(0).normal(size=(20, 8))
    model = s3c(ppl, atoms, noise)
    bounds = [bound(ppl, model, rows, max_steps=steps) for steps in (2, 10, 2000)]
    assert (np.diff(bounds, axis=0) > -1e-3).all()
    assert np.isfinite(np.asarray(means(ppl, model, rows)["h"])).all()  # and with no warning


def test_a_row_encodes_the_same_alone_as_in_a_batch(ppl):
    atoms, rows = coders.planted(20, 12, 300)
    model = s3c(ppl, atoms, 0.5)
    together = np.asarray(means(ppl, model, rows, tolerance=0.05)["h"])
    for i in (0, 150, 299):
        assert_close(means(ppl, model, rows[i : i + 1], tolerance=0.05)["h"], together[i : i + 1])


@pytest.mark.parametrize(
    ("prior", "advice"),
    [("cauchy", "AmortizedGuide"), ("pooled", "AmortizedGuide"), ("nonnegative", "MAPGuide")],
)
def test_a_model_with_no_closed_form_is_refused_with_an_alternative(ppl, prior, advice):
    with pytest.raises(ValueError, match=f"MeanFieldGuide doesn't apply.*'h'.*{advice}"):
        means(ppl, coders.model(ppl, Coder(prior)), coders.REAL_ROWS)
