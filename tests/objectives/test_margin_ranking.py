"""The margin-ranking objective, against the mean of its loss over every corruption."""

import itertools

import numpy as np
import pytest

from tests import oracle, zoo
from tests.checks import Z, assert_close


@pytest.mark.ci_host("pyro", both=["groups"])
@pytest.mark.parametrize("name", ["rbm", "groups", "gaussian"])
def test_a_step_follows_the_expected_hinge_loss(ppl, name):
    graph, copies, margin = zoo.ALL[name], 4000, 0.7
    rows = zoo.rows(graph, 3, seed=1)
    groups = rows.reshape(3, rows.shape[1], -1)

    def loss(params):
        own, terms = graph.with_params(params), []
        for row, donor, place in itertools.product(groups, groups, range(rows.shape[1])):
            rival = row.copy()
            rival[place] = donor[place]
            terms.append(max(0, margin + own.table(v=rival).log_mass - own.table(v=row).log_mass))
        return np.mean(terms)

    data, objective = np.concatenate([rows] * copies), ppl.ebm.MarginRanking(margin, 0.01)
    svi = ppl.svi(zoo.model(ppl, graph), objective, 0.01 / len(data))
    tolerance = Z * 1.5 / len(data) ** 0.5
    assert svi.step(ppl.array(data)) / len(data) == pytest.approx(loss(graph.params), abs=tolerance)
    for param, slope in oracle.gradient(loss, graph.params).items():
        assert_close((graph.params[param] - svi.params[param]) / 0.01, slope, tolerance)


@pytest.mark.ci_host("pyro")
def test_it_learns_to_rank_rows_above_their_corruptions(ppl):
    data, options = zoo.two_patterns()[0], {"num_epochs": 60, "seed": 0, "progress_bar": False}
    result = ppl.ebm.fit(
        ppl.ebm.models.RBM(4, 3), data, objective=ppl.ebm.MarginRanking(), **options
    )
    states = np.array(list(itertools.product([0, 1], repeat=4)))
    best = states[np.argsort(np.asarray(ppl.ebm.free_energy(result.model, states)))[:2]]
    assert sorted(best.tolist()) == [[0, 0, 0, 1], [1, 1, 1, 0]]
