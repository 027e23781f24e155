"""A call finds its device from a true run of the model, and never from a made-up one."""

import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_close

ROWS = zoo.rows(zoo.RBM, 20)


@pytest.mark.quick
def test_a_model_is_only_ever_called_with_the_callers_data(ppl):
    seen = []

    def model(v):
        seen.append(getattr(v, "shape", None))
        zoo.ready_made(ppl, zoo.RBM)(v)

    assert_close(ppl.ebm.log_likelihood(model, ROWS).per_row, zoo.RBM.log_likelihood(v=ROWS))
    assert set(seen) == {ROWS.shape}


def test_a_models_own_error_is_raised_by_its_first_run(ppl):
    calls = []

    def model(v):
        calls.append(v)
        raise KeyError("of its own")

    with pytest.raises(KeyError, match="of its own"):
        ppl.ebm.free_energy(model, ROWS.astype(np.float32))
    assert len(calls) == 1


def test_a_param_that_follows_a_sample_still_decides_and_an_iterator_survives(on_numpyro):
    jax, ppl = pytest.importorskip("jax"), on_numpyro
    first, second = jax.devices("cpu")[:2]

    def model(v):
        with ppl.ebm.data_plate(v):
            v = zoo.bernoulli(ppl, "v", zoo.RBM.layers["v"].bias, v)
            h = zoo.bernoulli(ppl, "h", zoo.RBM.layers["h"].bias)
            ppl.ebm.couple("vh", v, ppl.param("W", ppl.array(np.zeros((3, 2)))), h)

    W = jax.device_put(ppl.array(zoo.RBM.weights["v", "h"]), second)
    bound = ppl.handlers.substitute(model, {"W": W})
    found = ppl.ebm.log_likelihood(bound, iter(np.split(ROWS, 2)))
    assert found.per_row.devices() == {second} != {first}
    assert_close(found.per_row, zoo.RBM.log_likelihood(v=ROWS))
