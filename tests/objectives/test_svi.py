"""The objectives as losses of the stock SVI: what they report, and what they refuse."""

import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import assert_close

DATA = zoo.rows(zoo.RBM, 5)


def pcd(ppl, model, **options):
    return ppl.ebm.PersistentCD(ppl.ebm.BlockGibbs(model), **options)


def pseudo_log_likelihood(graph, **rows):
    total = 0.0
    for row in zip(*rows.values(), strict=True):
        known = dict(zip(rows, row, strict=True))
        for name, values in known.items():
            units = graph.layers[name]
            width = units.bias.shape[-1] if units.kind.startswith("onehot") else 1
            for first in range(0, values.size, width):
                gappy = values.ravel().copy()
                gappy[first : first + width] = np.nan
                total += (
                    graph.table(**known).log_mass - graph.table(**known | {name: gappy}).log_mass
                )
    return total


@pytest.mark.parametrize(
    ("name", "visible"),
    [(name, "v") for name in zoo.SUMMABLE] + [("labelled", "vy"), ("triangle", "vg")],
)
def test_a_contrastive_loss_reports_the_negative_pseudo_log_likelihood(ppl, name, visible):
    graph = zoo.ALL[name]
    model, rows = zoo.model(ppl, graph, visible), {n: zoo.rows(graph, 2, n) for n in visible}
    svi = ppl.svi(model, pcd(ppl, model), rate=0.0)
    assert_close(svi.step(*rows.values()), -pseudo_log_likelihood(graph, **rows))


def test_evaluating_the_loss_moves_no_chain(ppl):
    # Two units that copy each other, so that each step moves a chain by a little.
    graph = zoo.graph({"v": ("spin", 1), "h": ("spin", 1)}, "vh")
    graph = graph.with_params(
        {"b_v": np.zeros(1), "b_h": np.zeros(1), "W_vh": np.full((1, 1), 1.5)}
    )
    model, data = zoo.model(ppl, graph), np.ones((1, 1))
    svi = ppl.svi(model, pcd(ppl, model, num_chains=40_000), rate=0.0)
    svi.step(data)
    for _ in range(5):
        assert_close(svi.evaluate(data), np.log(2))
    svi.rate = 1.0
    svi.step(data)
    mean_after_two_sweeps = np.tanh(1.5) ** 4
    assert_close(svi.params["b_v"], [(1 - mean_after_two_sweeps) / 2], tolerance=5 * 0.5 / 200)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["cd", "pcd", "exact"])
def test_training_from_the_declared_values_raises_the_likelihood(ppl, kind):
    data, truth, independent = zoo.two_patterns()
    model = ppl.ebm.models.RBM(4, 2)
    kernel = ppl.ebm.BlockGibbs(model)
    objective = {
        "cd": ppl.ebm.ContrastiveDivergence(kernel, 3),
        "pcd": ppl.ebm.PersistentCD(kernel),
        "exact": ppl.ebm.ExactLikelihood(),
    }[kind]
    svi = ppl.svi(model, objective, rate=0.5 / len(data))
    losses = [svi.step(data) for _ in range(300)]
    reached = ppl.ebm.log_likelihood(ppl.ebm.with_params(model, svi.params), data)
    assert losses[-1] < losses[0]
    assert reached.value > (truth + independent) / 2


@pytest.mark.quick
def test_persistent_chains_without_their_guide_are_refused(ppl):
    model = zoo.model(ppl, zoo.RBM)
    with pytest.raises(ValueError, match=r"no state.*objective\.guide\(\)"):
        ppl.svi(model, pcd(ppl, model), 0.1, guide=lambda v: None).step(DATA)


def test_a_bare_guide_function_is_not_ignored(ppl):
    def guide(v):
        with ppl.ebm.data_plate(v):
            zoo.bernoulli(ppl, "h", np.zeros(2))

    model, ebm = zoo.model(ppl, zoo.RBM), ppl.ebm
    loss = ppl.svi(model, ebm.ExactLikelihood(), 0.0, guide=guide).step(DATA)
    bound = ebm.log_likelihood(model, DATA, "variational", guide=guide).value * len(DATA)
    assert_close(loss, -bound, 1e-3)
    assert bound < zoo.RBM.log_likelihood(v=DATA).sum() - 0.1


def test_an_empty_guide_serves_an_objective_without_state(ppl):
    svi = ppl.svi(zoo.model(ppl, zoo.RBM), ppl.ebm.ExactLikelihood(), 0.0, guide=lambda v: None)
    assert_close(svi.step(DATA), -zoo.RBM.log_likelihood(v=DATA).sum())


def test_the_stock_elbo_over_coupled_weights_brings_a_warning(ppl):
    def model(v, h):
        W = ppl.param("W", ppl.array(np.ones((3, 2))))
        with ppl.ebm.data_plate(v):
            v, h = zoo.bernoulli(ppl, "v", np.zeros(3), v), zoo.bernoulli(ppl, "h", np.zeros(2), h)
            ppl.ebm.couple("vh", v, W, h)

    svi = ppl.svi(model, ppl.stock_elbo(), 0.1, guide=lambda v, h: None)
    with pytest.warns(ebmppl.EbmpplWarning, match="leave out log Z"):
        svi.step(ppl.array(DATA), ppl.array(DATA[:, :2]))


def test_a_first_batch_outside_the_support_is_refused(ppl):
    model = zoo.model(ppl, zoo.RBM)
    with pytest.raises(ValueError, match=r"Site 'v' is Bernoulli.*0 to 255"):
        ppl.svi(model, pcd(ppl, model), 0.1).step(255 * DATA)


@pytest.mark.quick
def test_a_later_batch_outside_the_support_is_not_trained_on_quietly(ppl):
    model = zoo.model(ppl, zoo.RBM)
    svi = ppl.svi(model, pcd(ppl, model), 0.1)
    svi.step(DATA)
    if ppl.name == "numpyro":  # compiled code can't raise
        assert np.isnan(svi.step(255 * DATA))
    else:
        with pytest.raises(ValueError, match="Site 'v' is Bernoulli"):
            svi.step(255 * DATA)


def test_objectives_that_do_not_apply_name_one_that_does(ppl):
    ebm, data = ppl.ebm, np.ones((2, 30))
    deep, large = zoo.model(ppl, zoo.DEEP), ebm.models.RBM(30, 30)
    with pytest.raises(ValueError, match="'h', 'g' are coupled.*Use PersistentCD"):
        ebm.fit(deep, DATA, objective=ebm.ContrastiveDivergence(ebm.BlockGibbs(deep)))
    with pytest.raises(ValueError, match=r"2\^30 states.*Use PersistentCD"):
        ebm.fit(large, data, objective=ebm.ExactLikelihood())
    wide = zoo.graph({"v": ("bernoulli", 30), "h": ("spin", 20), "g": ("spin", 20)}, "vh hg")
    with pytest.raises(ValueError, match="hidden units are coupled to each other.*MeanFieldGuide"):
        ppl.svi(zoo.model(ppl, wide), pcd(ppl, zoo.model(ppl, wide)), 0.1).step(data)


def test_options_out_of_range_are_named(ppl):
    kernel = ppl.ebm.BlockGibbs(ppl.ebm.models.RBM(3, 2))
    with pytest.raises(ValueError, match="num_steps must be an integer of at least 1"):
        ppl.ebm.ContrastiveDivergence(kernel, num_steps=0)
    with pytest.raises(TypeError, match="num_chains must be an integer"):
        ppl.ebm.PersistentCD(kernel, num_chains=2.5)
    with pytest.raises(TypeError, match=r"kernel must be.*BlockGibbs\(model\)"):
        ppl.ebm.PersistentCD(ppl.ebm.models.RBM(3, 2))
