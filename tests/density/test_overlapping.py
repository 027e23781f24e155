"""Groups that overlap: their density, their draws, and the maps that they order."""

import numpy as np
import pytest
from scipy import optimize, special

import ebmppl
from tests.checks import Z, assert_close

QUIET = {"seed": 0, "progress_bar": False}
GROUPS, SCALE = (
    np.array([[1, 0.5, 0], [0, 1, 1], [0.2, 0, 1], [0, 2, 0]]),
    np.array([0.5, 1.0, 2.0]),
)
AXIS = np.sinh(np.linspace(-3.6, 3.6, 81))
POINTS = np.stack(np.meshgrid(AXIS, AXIS, AXIS), -1).reshape(-1, 3)
LOG_VOLUMES = np.log(np.sqrt(1 + POINTS**2) * 7.2 / 80).sum(-1)


def energy(x):
    return np.sqrt(0.01 + x**2 @ GROUPS.T).sum(-1)


def prior(ppl):
    return ppl.ebm.GroupLaplace(ppl.array(SCALE), groups=GROUPS)


def test_the_density_is_normalized_and_the_draws_follow_it(ppl):
    masses = LOG_VOLUMES - energy(POINTS)
    x = np.random.default_rng(0).normal(size=(5, 3))
    expected = -energy(x / SCALE) - special.logsumexp(masses) - np.log(SCALE).sum()
    assert_close(prior(ppl).log_prob(ppl.array(x)), expected, Z * 0.002 * 3**0.5)

    def features(x):
        return np.concatenate([abs(x), abs(x * np.roll(x, 1, -1)), x], -1)

    drawn = features(ppl.draw(prior(ppl), (40_000,)) / SCALE)
    errors = drawn.mean(0) - special.softmax(masses) @ features(POINTS)
    np.testing.assert_array_less(abs(errors), Z * drawn.std(0) / 200)


@pytest.mark.ci_host("pyro")
def test_the_normalizer_of_many_units_has_its_stated_error(ppl):
    """Groups that don't overlap have a normalizer that one integral gives."""
    count, radii = 36, np.linspace(0, 60, 60_001)
    one = np.log(np.trapezoid(2 * np.pi**2 * radii**3 * np.exp(-np.sqrt(0.01 + radii**2)), radii))
    fn = ppl.ebm.GroupLaplace(ppl.array(np.ones(4 * count)), groups=np.repeat(np.eye(count), 4, 1))
    found = float(fn.log_prob(ppl.array(np.zeros(4 * count))))
    assert found == pytest.approx(-count * (0.1 + one), abs=Z * 0.002 * (4 * count) ** 0.5)


def test_the_mode_and_the_bound_agree_with_an_optimizer_and_quadrature(ppl):
    rng = np.random.default_rng(1)
    D, rows = rng.normal(size=(3, 2)), 2 * rng.normal(size=(4, 2))

    def model(v=None):
        with ppl.ebm.data_plate(v):
            ppl.sample(
                "v", ppl.ebm.LinearNormal(ppl.sample("h", prior(ppl)), ppl.array(D), 1.0), obs=v
            )

    def cost(h, v):
        return energy(h / SCALE) + 0.5 * ((v - h @ D) ** 2).sum(-1)

    modes = [optimize.minimize(cost, np.zeros(3), v, tol=1e-10).x for v in rows]
    assert_close(
        ppl.ebm.encode(model, rows, ppl.ebm.MAPGuide(model, tolerance=1e-5))["h"], modes, 1e-3
    )
    log_z = special.logsumexp(LOG_VOLUMES - energy(POINTS)) + np.log(2 * np.pi)
    truth = np.array(
        [special.logsumexp(LOG_VOLUMES - cost(POINTS * SCALE, v)) - log_z for v in rows]
    )
    gaps = truth - np.asarray(ppl.ebm.log_likelihood(model, rows, "variational").per_row)
    assert gaps.min() > 0
    assert gaps.max() < 1


def squares_on_a_torus(side, width):
    ring = (np.subtract.outer(range(side), range(side)) % side < width).astype(float)
    return np.kron(ring, ring)


@pytest.mark.slow
@pytest.mark.ci_host("numpyro")
@pytest.mark.parametrize("kind", ["ICA", "PSD"])
def test_the_filters_of_images_that_are_used_together_end_up_side_by_side(ppl, kind):
    ebm, patches = ppl.ebm, ebmppl.datasets.load_patches(8, 6000, 1, standardize=False).train
    rows = ebmppl.datasets.whitener(36).fit_transform(patches)
    if kind == "ICA":
        model, guide = ebm.models.ICA(36, 36, group_size=9), None
    else:
        model = ebm.models.SparseCoding(36, 36, "topographic", prior_scale=0.5, group_size=9)
        guide = ebm.PSDGuide(model)
    result = ebm.fit(model, rows, guide, **QUIET)
    # A fixed linear code shows the order of the atoms, and none that the prior puts into the codes.
    sizes = abs(rows @ np.asarray(result.params["D"]).T)
    sizes /= sizes.mean(1, keepdims=True) + 0.1
    correlations, near = np.corrcoef(sizes.T), squares_on_a_torus(6, 3)

    def gap(order):
        shuffled = correlations[order][:, order]
        return shuffled[near.T @ near == 6].mean() - shuffled[near.T @ near == 0].mean()

    chance = [gap(np.random.default_rng(i).permutation(36)) for i in range(100)]
    assert gap(np.arange(36)) > Z * np.std(chance)


@pytest.mark.slow
@pytest.mark.ci_host("numpyro")
def test_distinct_sources_are_found_and_the_likelihood_prefers_their_true_map(ppl):
    """Training need not find that map, since no gradient step swaps two sources."""
    rng, near = np.random.default_rng(0), squares_on_a_torus(4, 2)
    sources = (rng.exponential(size=(6000, 16)) ** 2 @ near) ** 0.5 * rng.normal(size=(6000, 16))
    rows, ebm = sources @ np.linalg.qr(rng.normal(size=(16, 16)))[0] / sources.std(), ppl.ebm
    model = ebm.models.ICA(16, 16, group_size=4)
    result = ebm.fit(model, rows, num_epochs=60, **QUIET)
    codes = np.asarray(ebm.encode(result.model, rows)["h"])
    matches = abs(np.corrcoef(sources.T, codes.T)[:16, 16:])
    assert matches.max(1).min() > 0.9

    def bound(order):
        moved = ebm.with_params(model, result.params | {"D": np.asarray(result.params["D"])[order]})
        return ebm.log_likelihood(moved, rows[:2000], "variational").value

    assert bound(matches.argmax(1)) > max(bound(rng.permutation(16)) for _ in range(3)) + 0.1


def test_groups_that_make_no_density_are_refused(ppl):
    with pytest.raises(ValueError, match="no unit left out"):
        ppl.ebm.GroupLaplace(ppl.array(SCALE), groups=[[1, 1, 0]])
    with pytest.raises(TypeError, match="either a group_size or groups"):
        ppl.ebm.GroupLaplace(ppl.array(SCALE), 3, groups=GROUPS)
    with pytest.raises(ValueError, match="must both be squares"):
        ppl.ebm.models.SparseCoding(9, 20, "topographic")
