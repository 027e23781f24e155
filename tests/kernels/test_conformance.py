"""What every kernel must do, on both hosts. A new kernel joins by adding itself to `KERNELS`."""

import pickle

import numpy as np
import pytest

from tests import zoo
from tests.checks import assert_close, assert_distributed_as, last_draws
from tests.oracle import Graph, Units

KERNELS = {"BlockGibbs": lambda ebm, model: ebm.BlockGibbs(model)}
NUM_CHAINS = 20_000
NAN = np.nan

each_graph = pytest.mark.parametrize("graph", zoo.GRAPHS.values(), ids=zoo.GRAPHS)


@pytest.fixture(params=KERNELS)
def make_kernel(request, ppl):
    return lambda model: KERNELS[request.param](ppl.ebm, model)


@pytest.fixture
def run(ppl, make_kernel):
    def final_states(model, *args, steps=60, num_chains=NUM_CHAINS, **options):
        options |= {"num_warmup": steps - 1, "num_samples": 1, "progress_bar": False}
        return last_draws(
            ppl.ebm.run_chains(make_kernel(model), *args, num_chains=num_chains, **options)
        )

    return final_states


def shaped(graph, values):
    return {n: x.reshape(*x.shape[:-1], *graph.layers[n].bias.shape) for n, x in values.items()}


@each_graph
def test_one_step_from_exact_draws_leaves_the_distribution_unchanged(ppl, run, graph):
    start = shaped(graph, graph.table().draw(NUM_CHAINS))
    assert_distributed_as(
        run(zoo.model(ppl, graph), steps=1, init_values=start), graph, graph.table()
    )


@each_graph
def test_chains_from_the_least_likely_state_converge(ppl, run, graph):
    table = graph.table()
    start = shaped(graph, {name: x[table.probs.argmin()] for name, x in table.values.items()})
    assert_distributed_as(run(zoo.model(ppl, graph), init_values=start), graph, table)


@each_graph
def test_the_log_density_of_each_draw_is_the_models(ppl, make_kernel, graph):
    options = {"num_chains": 3, "num_warmup": 0, "num_samples": 4, "progress_bar": False}
    draws = ppl.ebm.run_chains(make_kernel(zoo.model(ppl, graph)), **options)
    values = {name: draws.posterior[name].values.reshape(3, 4, -1) for name in graph.layers}
    assert_close(draws.sample_stats["lp"], graph.log_density(values))


def test_observed_rows_each_get_their_own_posterior(ppl, run):
    data = np.array([[1, 0, 1], [0, 1, 0]])
    draws = run(zoo.model(ppl, zoo.DEEP), data)
    assert set(draws) == {"h", "g"}
    for i, row in enumerate(data):
        assert_distributed_as(
            {n: x[:, i] for n, x in draws.items()}, zoo.DEEP, zoo.DEEP.table(v=row)
        )


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("rbm", {"v": [1, NAN, 0]}),
        ("deep", {"v": [NAN, NAN, 1], "h": [-1, NAN]}),
        ("labelled", {"v": [NAN, 1, NAN], "y": [0, 0, 1]}),
        ("gaussian", {"v": [NAN, 1.25]}),
        ("groups", {"v": [[0, 1, 0], [NAN, NAN, NAN]]}),
    ],
)
def test_clamped_entries_stay_fixed_and_the_rest_follow_their_conditional(ppl, run, name, known):
    graph = zoo.GRAPHS[name]
    draws = run(ppl.ebm.clamp(zoo.model(ppl, graph), known))
    assert set(draws) == {n for n in graph.layers if np.isnan(known.get(n, NAN)).any()}
    for site in draws.keys() & known.keys():
        is_fixed = np.isfinite(known[site])
        assert (draws[site][:, is_fixed] == np.array(known[site])[is_fixed]).all()
    assert_distributed_as(draws, graph, graph.table(**known))


def test_each_row_of_a_clamp_has_its_own_gaps(ppl, run):
    rows = np.array([[1, NAN, 0], [NAN, NAN, NAN], [0, 1, 1]])
    draws = run(ppl.ebm.clamp(zoo.model(ppl, zoo.RBM), {"v": rows}))
    for i, row in enumerate(rows):
        assert_distributed_as({n: x[:, i] for n, x in draws.items()}, zoo.RBM, zoo.RBM.table(v=row))


def test_two_spins_with_a_unit_coupling_agree_with_probability_0_881(ppl, run):
    pair = Graph(dict.fromkeys("vh", Units("spin", np.zeros(1))), {("v", "h"): np.ones((1, 1))})
    draws = run(zoo.model(ppl, pair))
    assert (draws["v"] == draws["h"]).mean() == pytest.approx(
        0.881, abs=5 * np.sqrt(0.881 * 0.119 / NUM_CHAINS)
    )


def test_a_pickled_kernel_gives_the_same_draws(ppl, make_kernel):
    kernel = make_kernel(ppl.ebm.clamp(zoo.ready_made(ppl, zoo.RBM), {"v": [1, NAN, NAN]}))
    ppl.mcmc(kernel, num_samples=5)
    first, second = (
        ppl.ebm.run_chains(k, num_warmup=0, num_samples=5, seed=1, progress_bar=False)
        for k in (kernel, pickle.loads(pickle.dumps(kernel)))
    )
    np.testing.assert_array_equal(first.posterior["v"], second.posterior["v"])


def test_a_run_resumed_from_its_last_draws_goes_on_converging(ppl, run):
    model, state = zoo.model(ppl, zoo.RBM), {"v": np.ones(3), "h": np.zeros(2)}
    for seed in range(30):
        state = run(model, steps=2, init_values=state, seed=seed)
    assert_distributed_as(state, zoo.RBM, zoo.RBM.table())


def test_new_weights_need_no_compilation(ppl, run):
    if ppl.name != "numpyro":
        pytest.skip("torch compiles nothing")
    import jax.monitoring

    compilations = []

    def note(event, *args, **kwargs):
        compilations.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    run(zoo.ready_made(ppl, zoo.RBM), num_chains=17)
    first = len(compilations)
    run(zoo.ready_made(ppl, zoo.RBM.with_params({"W_vh": np.ones((3, 2))})), num_chains=17)
    assert 0 < first == len(compilations)
