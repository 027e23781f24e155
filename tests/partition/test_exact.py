import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import special, stats

from tests import zoo
from tests.checks import assert_close
from tests.oracle import Graph, Units

NAN = np.nan
each_graph = pytest.mark.parametrize("graph", zoo.SUMMABLE.values(), ids=zoo.SUMMABLE)


@each_graph
def test_log_z_is_the_enumerated_one(ppl, graph):
    z = ppl.ebm.log_partition(zoo.model(ppl, graph))
    assert (z.method, z.stderr, z.is_bound, z.per_row) == ("exact", 0, False, None)
    assert_close(z.value, graph.table().log_mass)


@each_graph
def test_likelihoods_free_energies_and_codes_are_the_enumerated_ones(ppl, graph):
    model, data = zoo.model(ppl, graph), zoo.rows(graph, 4)
    posteriors = [graph.table(v=row) for row in data]
    likelihood = ppl.ebm.log_likelihood(model, data)
    assert isinstance(likelihood.per_row, ppl.array_type)
    assert_close(likelihood.per_row, graph.log_likelihood(v=data))
    assert_close(float(likelihood), graph.log_likelihood(v=data).mean())
    assert_close(ppl.ebm.free_energy(model, data), [-p.log_mass for p in posteriors])
    codes = ppl.ebm.encode(model, data)
    assert set(codes) == set(graph.layers) - {"v"}
    for name, means in codes.items():
        assert_close(
            means, [p.mean(name).reshape(graph.layers[name].bias.shape) for p in posteriors]
        )


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    kinds=st.lists(
        st.sampled_from(["bernoulli", "spin", "onehot", "onehot_off"]), min_size=4, max_size=4
    ),
    pairs=st.sets(st.sampled_from(["ab", "ac", "da", "bc", "db", "cd"])),
    seed=st.integers(0, 99),
)
def test_log_z_is_right_for_any_graph(ppl, kinds, pairs, seed):
    graph = zoo.graph(
        {n: (kind, 2) for n, kind in zip("abcd", kinds, strict=True)}, " ".join(sorted(pairs)), seed
    )
    assert_close(ppl.ebm.log_partition(zoo.model(ppl, graph)).value, graph.table().log_mass)


@pytest.mark.parametrize(
    ("graph", "known"),
    [
        (zoo.RBM, {"v": [1, NAN, 0], "h": [NAN, 1]}),
        (zoo.GRAPHS["groups"], {"v": [[NAN, NAN, NAN], [0, 0, 1]], "h": [[0, 0], [NAN, NAN]]}),
        (
            zoo.graph({"v": ("normal", 2), "h": ("normal", 2)}, "vh"),
            {"v": [NAN, 0.7], "h": [-1.1, NAN]},
        ),
    ],
    ids=["binary", "one-hot", "normal"],
)
def test_a_clamped_models_mass_is_that_of_its_free_entries(ppl, graph, known):
    z = ppl.ebm.log_partition(ppl.ebm.clamp(zoo.model(ppl, graph), known))
    assert_close(z.value, graph.table(**known).log_mass)


def test_coupled_normal_layers_are_a_multivariate_normal(ppl):
    graph = zoo.graph({"v": ("normal", 5), "h": ("normal", 4)}, "vh")
    W, data = graph.weights["v", "h"], np.random.default_rng(0).normal(size=(6, 5))
    covariance = np.linalg.inv(
        np.eye(9) / 0.64 - np.block([[np.zeros((5, 5)), W], [W.T, np.zeros((4, 4))]])
    )
    mean = covariance @ np.concatenate([units.bias for units in graph.layers.values()]) / 0.64
    expected = stats.multivariate_normal(mean[:5], covariance[:5, :5]).logpdf(data)
    assert_close(ppl.ebm.log_likelihood(zoo.model(ppl, graph), data).per_row, expected)


@pytest.mark.quick
def test_log_z_is_the_textbook_one_less_the_softplus_of_both_biases(ppl):
    W, b, c = (zoo.RBM.params[name] for name in ("W_vh", "b_v", "b_h"))
    v, h = zoo.RBM.table().values.values()
    textbook = special.logsumexp(((v @ W) * h).sum(1) + v @ b + h @ c)
    expected = textbook - np.logaddexp(0, b).sum() - np.logaddexp(0, c).sum()
    assert_close(ppl.ebm.log_partition(zoo.ready_made(ppl, zoo.RBM)).value, expected)


def paired_units(count):
    """An RBM with a diagonal weight, whose log Z is a sum over pairs of units."""
    b, c, w = np.random.default_rng(0).normal(size=(3, count))
    pair_masses = 1 + np.exp(b) + np.exp(c) + np.exp(b + c + w)
    log_z = (np.log(pair_masses) - np.logaddexp(0, b) - np.logaddexp(0, c)).sum()
    return Graph(
        {"v": Units("bernoulli", b), "h": Units("bernoulli", c)}, {("v", "h"): np.diag(w)}
    ), log_z


def test_a_sum_in_chunks_of_uneven_length_counts_each_state_once(ppl):
    graph = zoo.graph({"v": ("bernoulli", 40), "h": ("onehot", (10, 3))}, "vh", strength=0.3)
    h = graph.layers["h"].states(np.full(30, NAN))[0]
    b = graph.layers["v"].bias
    summed = (np.logaddexp(0, b + h @ graph.weights["v", "h"].T) - np.logaddexp(0, b)).sum(1)
    expected = special.logsumexp(graph.layers["h"].log_prob(h) + summed)
    assert_close(ppl.ebm.log_partition(zoo.model(ppl, graph)).value, expected)


MEMORY_PROBE = """
import resource, sys
from tests import zoo
from tests.partition.test_exact import paired_units
from tests.{host}_driver import Driver

ppl = Driver()
for count in (16, 25):
    graph, expected = paired_units(count)
    z = ppl.ebm.log_partition(zoo.ready_made(ppl, graph))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(z.method, z.value - expected, peak)
"""


@pytest.mark.slow
def test_25_units_are_summed_exactly_without_holding_their_states(ppl):
    code = MEMORY_PROBE.format(host=ppl.name)
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    small, large = (line.split() for line in output.stdout.splitlines())
    assert large[0] == "exact"
    assert_close(float(large[1]), 0.0)
    assert int(large[2]) - int(small[2]) < 2**25 * 25 * 4 / 10  # a tenth of the table of states


def test_26_units_are_refused_an_exact_sum_and_get_ais(ppl):
    graph, expected = paired_units(26)
    model = zoo.ready_made(ppl, graph)
    with pytest.raises(ValueError, match=r'2\^26 states.*limit is 2\^25.*method="ais"'):
        ppl.ebm.log_partition(model, method="exact")
    z = ppl.ebm.log_partition(model, num_temperatures=200, progress_bar=False)
    assert z.method == "ais"
    assert abs(z.value - expected) < 5 * z.stderr


def test_an_exact_sum_over_large_coupled_hidden_layers_is_refused(ppl):
    graph = zoo.graph(
        {"v": ("bernoulli", 2), "h": ("bernoulli", 30), "g": ("bernoulli", 30)}, "vh hg"
    )
    model, rows = zoo.model(ppl, graph), np.ones((1, 2))
    for function in (ppl.ebm.free_energy, lambda *args: ppl.ebm.log_likelihood(*args, "exact")):
        with pytest.raises(ValueError, match=r"2\^30 states"):
            function(model, rows)


@pytest.mark.quick
def test_logits_of_a_hundred_give_finite_figures_and_gradients(ppl):
    graph = zoo.RBM.with_params({"b_v": np.array([100.0, -100, 0]), "b_h": np.array([-100.0, 100])})
    model, data = zoo.model(ppl, graph), np.array([[0.0, 1, 1], [1, 0, 0]])
    assert_close(ppl.ebm.log_likelihood(model, data).per_row, graph.log_likelihood(v=data))
    svi = ppl.svi(model, ppl.ebm.ExactLikelihood(), rate=1.0)
    assert np.isfinite(svi.step(data))
    assert_close(svi.params["b_v"][:2], [99, -99])


@pytest.mark.quick
def test_float64_is_kept_when_the_host_is_set_to_it(ppl):
    data = zoo.rows(zoo.DEEP, 3)
    with ppl.float64():
        per_row = np.asarray(ppl.ebm.log_likelihood(zoo.model(ppl, zoo.DEEP), data).per_row)
    assert_close(per_row, zoo.DEEP.log_likelihood(v=data), tolerance=1e-12)
