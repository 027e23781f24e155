import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_close, assert_distributed_as
from tests.oracle import Graph, Units

KINDS = ["spin", "onehot", "onehot_off"]
BIAS = np.array([0.3, -1.2, 0.8])


@pytest.mark.parametrize("kind", KINDS)
def test_draws_densities_and_moments_are_the_oracles(ppl, kind):
    graph = Graph({"x": Units(kind, BIAS)}, {})
    table, distribution = graph.table(), zoo.layer(ppl, graph.layers["x"], ppl.array(BIAS))
    assert_close(distribution.log_prob(ppl.array(table.values["x"])), table.log_masses)
    assert_close(distribution.mean, table.mean("x"))
    assert_close(distribution.variance, table.probs @ table.values["x"] ** 2 - table.mean("x") ** 2)
    draws = ppl.draw(distribution.expand([4]), (5000,))
    assert draws.shape == (5000, 4, 3)
    assert_distributed_as({"x": draws.reshape(-1, 3)}, graph, table)


@pytest.mark.parametrize("kind", KINDS)
def test_the_enumerated_support_is_whole_and_checks_values(ppl, kind):
    logits = ppl.array(np.stack([BIAS, -BIAS]))
    distribution = (
        ppl.ebm.Spin(logits) if kind == "spin" else ppl.ebm.OneHot(logits, kind == "onehot_off")
    )
    states = distribution.enumerate_support()
    assert_close(
        np.exp(np.asarray(distribution.log_prob(states))).sum(0), np.ones(distribution.batch_shape)
    )
    assert distribution.support.is_discrete
    assert distribution.support.check(states).all()
    assert not distribution.support.check(states + 1).any()


def test_a_one_hot_unit_with_a_logit_of_minus_infinity_is_only_impossible(ppl):
    distribution = ppl.ebm.OneHot(ppl.array([0, -np.inf, 0]), validate_args=False)
    assert_close(np.exp(np.asarray(distribution.log_prob(ppl.array(np.eye(3))))), [0.5, 0, 0.5])


def test_they_pass_through_jit(on_numpyro):
    import jax

    for distribution in (on_numpyro.ebm.Spin(BIAS), on_numpyro.ebm.OneHot(BIAS, allow_off=True)):
        assert_close(jax.jit(lambda d: d)(distribution).mean, np.asarray(distribution.mean))
