import numpy as np
import pytest
from matplotlib import pyplot

from ebmppl import plots
from tests import zoo


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_filters_are_laid_out_from_the_strongest_down():
    weight = np.arange(6)[:, None] * np.array([1.0, -3, 2])
    sheet = plots.filters(weight, (2, 3)).axes[0].images[0].get_array()
    np.testing.assert_array_equal(sheet[:2, :3], weight[:, 1].reshape(2, 3))
    np.testing.assert_array_equal(sheet[3:, :3], weight[:, 0].reshape(2, 3))


def test_a_chain_is_a_row_of_images_in_time_order():
    draws = np.arange(2 * 5 * 4.0).reshape(2, 5, 2, 2)
    sheet = plots.chains({"v": draws}, num_draws=3).axes[0].images[0].get_array()
    np.testing.assert_array_equal(sheet[3:, 3:5], draws[1, 2])


def test_the_autocorrelation_of_chains_in_different_modes_stays_high():
    x = np.random.default_rng(0).normal(size=(4, 400)) + np.array([[-3], [3], [-3], [3]])
    assert plots.autocorrelation({"x": x}).axes[0].lines[0].get_ydata()[-1] == pytest.approx(
        0.9, abs=0.05
    )


@pytest.mark.quick
def test_a_tempered_run_shows_its_own_figures(ppl):
    kernel = ppl.ebm.ParallelTempering(
        ppl.ebm.BlockGibbs(zoo.model(ppl, zoo.RBM)), betas=[0, 0.3, 1]
    )
    draws = ppl.ebm.run_chains(
        kernel, num_chains=3, num_warmup=0, num_samples=50, progress_bar=False
    )
    np.testing.assert_allclose(plots.ladder(draws).axes[0].lines[0].get_ydata(), [0, 0.3, 1])
    np.testing.assert_array_equal(
        plots.traces(draws).axes[0].lines[2].get_ydata(), draws.sample_stats["lp"][2]
    )


def test_learning_curves_pair_each_figure_with_its_held_out_twin():
    (axes,) = plots.learning_curves({"fit": [1, 2], "valid_fit": [0, 1], "seconds": [5, 9]}).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2], [0, 1]]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.filters(np.ones((6, 2))), "6 units don't make an image"),
        (lambda: plots.chains({"v": np.ones((2, 2, 4))}, "h"), "the draws hold 'v'"),
        (lambda: plots.ladder({"v": np.ones((2, 2, 4))}), "no ladder"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
