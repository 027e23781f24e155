"""Ways of writing a program that 0.1.0 took, and that no signature shows."""

import pickle

import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_close

ROWS = zoo.rows(zoo.RBM, 6)


@pytest.mark.quick
def test_the_plate_of_rows_can_be_kept_and_entered_again(ppl):
    def model(v):
        rows = ppl.ebm.data_plate(v)
        with rows:
            v = zoo.bernoulli(ppl, "v", zoo.RBM.layers["v"].bias, v)
        assert rows.size == len(v)
        with rows:
            h = zoo.bernoulli(ppl, "h", zoo.RBM.layers["h"].bias)
            ppl.ebm.couple("vh", v, ppl.array(zoo.RBM.weights["v", "h"]), h)

    assert_close(ppl.ebm.log_likelihood(model, ROWS).per_row, zoo.RBM.log_likelihood(v=ROWS))


def test_a_pinned_unit_may_stand_beside_an_impossible_class(ppl):
    def model():
        zoo.bernoulli(ppl, "v", [np.inf, 0.0])
        ppl.sample("z", ppl.dist.Categorical(logits=ppl.array([0, -np.inf, 1])))

    assert "Categorical" in ppl.ebm.explain(model)


def test_attributes_of_a_persons_own_survive_a_pickle_and_disturb_nothing(on_pyro):
    ebm, model = on_pyro.ebm, on_pyro.ebm.models.RBM(3, 2)
    kernel = ebm.BlockGibbs(model)
    objective, own = (
        ebm.PersistentCD(kernel),
        dict.fromkeys(["_kernel", "_model", "start", "check"], 1),
    )
    vars(kernel).update(own), vars(objective).update(own)
    kernel, objective = pickle.loads(pickle.dumps((kernel, objective)))
    assert own.items() <= vars(objective).items()
    result = ebm.fit(model, ROWS, objective=objective, num_epochs=1, progress_bar=False)
    assert result.params.keys() == {"W", "b", "c"}
