"""Each recipe of the gallery has the property that it exists for."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, spatial
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from tests.test_docs import ROOT, code_of

pytestmark = pytest.mark.slow


def slow_features_are_those_of_the_eigenproblem(page):
    frames = page.frames.numpy()
    slowest = linalg.eigh(np.cov(np.diff(frames, axis=0).T), np.cov(frames.T))[1][:, 0]
    assert abs(np.corrcoef(page.slow, frames @ slowest)[0, 1]) > 0.98


def two_frames_foretell_the_next(page):
    """One frame would leave two places open, with a probability of a half for each."""
    assert (page.forecast.argmax(1) == page.now.argmax(1)).all()
    assert page.forecast[page.now == 1].mean() > 0.75


def tangents_point_to_neighbours_and_the_classifier_ignores_them(page):
    images = page.images.numpy()
    steps = images[spatial.KDTree(images).query(images[:100], 6)[1][:, 1:]] - images[:100, None]
    along = ((steps @ page.tangents.numpy().swapaxes(1, 2)) ** 2).sum() / (steps**2).sum()
    assert along > 2 * 5 / 64  # twice the share of five random directions
    assert page.roughness(page.smooth) < page.roughness(page.plain) / 3


def unlabelled_rows_help(page):
    assert page.embedded > page.alone + 0.05


def new_rows_keep_their_neighbours(page):
    linear = PCA(2).fit(page.images).transform(page.held_out)
    kept, by_pca = (trustworthiness(page.held_out, x) for x in (page.points, linear))
    assert 1 - kept < 0.6 * (1 - by_pca)


def the_pose_moves_with_the_blob(page):
    assert (page.poses - page.centres).std(0).max() < 0.2 * page.centres.std()


def scattering_resists_a_shift(page):
    rows = page.framed.numpy()
    shifted = np.roll(rows.reshape(-1, 16, 16), 1, 2).reshape(-1, 256)

    def change(f):
        return ((f(shifted) - f(rows)) ** 2).mean(0).sum() / f(rows).var(0).sum()

    assert change(page.stack.layers[0].transform) < 0.5 * change(lambda x: x)
    assert page.features.shape == (len(rows), 10)


CHECKS = {
    "Slow features": slow_features_are_those_of_the_eigenproblem,
    "A temporal conditional RBM": two_frames_foretell_the_next,
    "The manifold tangent classifier": tangents_point_to_neighbours_and_the_classifier_ignores_them,
    "Semi-supervised embedding": unlabelled_rows_help,
    "Parametric t-SNE": new_rows_keep_their_neighbours,
    "A transforming auto-encoder": the_pose_moves_with_the_blob,
    "Scattering features": scattering_resists_a_shift,
}
OPENING, *RECIPES = (ROOT / "docs" / "gallery.md").read_text().split("\n## ")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.partition("\n")[0])
def test_a_recipe_runs_by_itself_and_does_what_it_says(on_pyro, recipe, tmp_path):
    (page := tmp_path / "recipe.md").write_text(f"{OPENING}\n{recipe}")
    exec(code_of(page), names := {"__name__": "page"})
    CHECKS[recipe.partition("\n")[0]](SimpleNamespace(**names))
