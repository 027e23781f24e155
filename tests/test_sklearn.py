"""The transformers. scikit-learn's own battery runs on Pyro, which needn't compile each shape."""

import numpy as np
import pytest
from scipy import special
from sklearn.decomposition import sparse_encode
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from ebmppl.sklearn import DBM, PSD, RBM, SparseCoding, from_bernoulli_rbm
from tests import zoo
from tests.checks import assert_close

RNG = np.random.default_rng(0)
GREY, REAL = RNG.random((30, 4)), RNG.normal(5, 40, (30, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [(RBM, 3), (DBM, (3, 2)), (SparseCoding, 3), (PSD, 3)])
def test_it_passes_check_estimator(on_pyro, kind, size):
    check_estimator(kind(size, num_epochs=1, host="pyro"), on_skip=None)


def test_an_rbm_gives_its_hidden_means_at_grey_levels_and_refuses_other_ranges(ppl):
    rbm = RBM(3, num_epochs=2, host=ppl.name, random_state=0).fit(GREY)
    assert_close(rbm.transform(GREY), special.expit(GREY @ rbm.components_.T + rbm.params_["c"]))
    with pytest.raises(ValueError, match='between 0 and 1.*visible="normal"'):
        rbm.transform(255 * GREY)


def test_a_dbm_gives_the_enumerated_means_of_its_top_layer(ppl):
    dbm, bits = DBM((2, 2), num_epochs=2, host=ppl.name, random_state=0).fit(GREY), GREY[:3].round()
    p, states = dbm.params_, np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
    fields = (bits @ p["W1"] + p["c1"])[:, None] + states @ p["W2"].T
    probs = special.softmax(np.logaddexp(0, fields).sum(-1) + states @ p["c2"], -1)
    assert_close(dbm.transform(bits), probs @ states)


def test_a_score_on_real_data_is_a_density_in_their_own_units(on_pyro):
    first, second = (RBM(3, host="pyro", random_state=0).fit(x).score(x) for x in (REAL, 10 * REAL))
    assert_close(first - second, 4 * np.log(10), tolerance=1e-3)


def test_sparse_codes_have_scikit_learns_objective_in_the_datas_own_units(ppl):
    coder = SparseCoding(6, alpha=20, num_epochs=2, host=ppl.name, random_state=0).fit(REAL)
    theirs = sparse_encode(REAL - REAL.mean(0), coder.components_.astype(float), alpha=20)

    def objective(h):
        return (0.5 * (REAL - coder.inverse_transform(h)) ** 2).sum() + 20 * abs(h).sum()

    assert objective(coder.transform(REAL)) == pytest.approx(objective(theirs), rel=1e-4)


def test_a_grid_search_over_a_pipeline_finds_that_codes_need_to_be_switched_on(on_pyro):
    data = zoo.two_patterns()[0]
    pipeline = make_pipeline(PSD(4, host="pyro", random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"psd__alpha": [100.0, 0.1]}, cv=2)
    assert search.fit(data, np.arange(len(data)) % 2).best_params_ == {"psd__alpha": 0.1}
    assert search.best_score_ > 0.9


@pytest.mark.quick
def test_an_imported_rbm_has_the_same_codes_and_free_energies(ppl):
    data = zoo.two_patterns()[0].astype(float)
    theirs = BernoulliRBM(3, random_state=0).fit(data)
    model = from_bernoulli_rbm(theirs, ppl.name)
    assert_close(ppl.ebm.encode(model, data)["h"], theirs.transform(data))
    ours = np.asarray(ppl.ebm.free_energy(model, data))
    assert_close(np.diff(ours), np.diff(theirs._free_energy(data)))
