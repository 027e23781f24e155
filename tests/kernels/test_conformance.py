"""What every kernel must do, on both hosts. A new kernel joins by adding itself to `KERNELS`."""

import pickle

import numpy as np
import pytest

import ebmppl
from tests import zoo
from tests.checks import assert_chain_means, assert_close, assert_distributed_as, last_draws
from tests.oracle import Graph, Units

NUM_CHAINS = 5000
NAN = np.nan


class Redraw(ebmppl.Transition):
    """A person's own kernel: Metropolis, with each unit flipped at random."""

    is_reversible = True

    def move(self, key, target, values):
        ops, proposed = target.ops, {}
        accept_key, *keys = ops.split(key, 1 + len(values))
        for name, flip_key in zip(target.names, keys, strict=True):
            x, states = values[name], target[name].family.states
            proposed[name] = ops.xp.where(
                ops.uniform(flip_key, x.shape, x) < 0.3, states.sum() - x, x
            )
        gain = target.log_density(proposed) - target.log_density(values)
        takes = ops.xp.log(ops.uniform(accept_key, gain.shape, gain)) < gain
        return {
            name: ops.xp.where(takes[..., None], proposed[name], x) for name, x in values.items()
        }


def gibbs(ebm, model):
    return ebm.BlockGibbs(model, num_leapfrog_steps=3)


VARIED = ["triangle", "gaussian", "edge lists", "discrete factor"]
# How to make each kernel, the steps that it needs to converge, and the models that it is run on.
KERNELS = {
    "BlockGibbs": (gibbs, 60, list(zoo.ALL)),
    "GibbsWithGradients": (lambda ebm, m: ebm.GibbsWithGradients(m), 150, [*VARIED, "groups"]),
    "DiscreteLangevin": (lambda ebm, m: ebm.DiscreteLangevin(m), 150, [*VARIED, "groups"]),
    "ParallelTempering": (
        lambda ebm, m: ebm.ParallelTempering(gibbs(ebm, m), 4),
        60,
        [*VARIED, "continuous factor"],
    ),
    "TemperedTransitions": (
        lambda ebm, m: ebm.TemperedTransitions(gibbs(ebm, m), 4),
        20,
        [*VARIED, "full matrix", "continuous factor"],
    ),
    "ModeJumps": (lambda ebm, m: ebm.ModeJumps(m), 10, ["triangle", "discrete factor", "gaussian"]),
    "CustomKernel": (lambda ebm, m: ebm.CustomKernel(m, Redraw()), 300, ["deep", "edge lists"]),
}
CONTINUOUS = ["gaussian", "coupled normals", "normal field", "continuous factor"]
FOR_REAL_SITES = {"Langevin": (lambda ebm, m: ebm.Langevin(m), 150, CONTINUOUS)}
"""These refuse the discrete models of the tests that take `each_kernel`, and have their own."""
EVERY_KERNEL = KERNELS | FOR_REAL_SITES
FUSED = ["BlockGibbs", "ParallelTempering", "TemperedTransitions"]
CLAMPS = {
    "rbm": {"v": [1, NAN, 0]},
    "deep": {"v": [NAN, NAN, 1], "h": [-1, NAN]},
    "labelled": {"v": [NAN, 1, NAN], "y": [0, 0, 1]},
    "gaussian": {"v": [NAN, 1.25]},
    "groups": {"v": [[0, 1, 0], [NAN, NAN, NAN]]},
    "edge lists": {"v": [NAN, 1, NAN, -1, NAN]},
    "full matrix": {"v": [NAN, 1, NAN]},
    "discrete factor": {"v": [NAN, 1, NAN], "g": [0, 1, 0]},
    "continuous factor": {"v": [NAN, 1.25]},
}


def pairings(names):
    """Each kernel with its models. Those with fused sweeps come again with the array code."""
    cases = [(k, name) for k, (_, _, own) in EVERY_KERNEL.items() for name in own if name in names]
    params = [pytest.param(*case, id="-".join(case)) for case in cases]
    params += [
        pytest.param(kind, name, id=f"{kind}-{name}-arrays", marks=pytest.mark.arrays)
        for kind, name in cases
        if kind in FUSED and is_fusable(zoo.ALL[name])
    ]
    return pytest.mark.parametrize(("kind", "name"), params)


def is_fusable(graph):
    return not graph.extra and all(units.kind != "normal" for units in graph.layers.values())


each_kernel = pytest.mark.parametrize("kind", KERNELS)


@pytest.fixture
def make_kernel(ppl, kind):
    return lambda model: EVERY_KERNEL[kind][0](ppl.ebm, model)


@pytest.fixture
def draw(ppl, make_kernel, kind):
    def one_draw(model, *args, steps=EVERY_KERNEL[kind][1], num_chains=NUM_CHAINS, **options):
        options |= {"num_warmup": steps - 1, "num_samples": 1, "progress_bar": False}
        return ppl.ebm.run_chains(make_kernel(model), *args, num_chains=num_chains, **options)

    return one_draw


@pytest.fixture
def run(draw):
    return lambda *args, **options: last_draws(draw(*args, **options))


def shaped(graph, values):
    return {n: x.reshape(*x.shape[:-1], *graph.layers[n].bias.shape) for n, x in values.items()}


@pytest.mark.ci_host(
    "pyro",
    both=[
        "BlockGibbs-triangle",
        "BlockGibbs-groups",
        "BlockGibbs-coupled normals",
        "BlockGibbs-full matrix",
        "BlockGibbs-groups by edges",
        "BlockGibbs-triangle-arrays",
        "BlockGibbs-full matrix-arrays",
        "BlockGibbs-groups by edges-arrays",
        "BlockGibbs-normal field",
        "BlockGibbs-discrete factor",
        "BlockGibbs-continuous factor",
        "GibbsWithGradients-groups",
        "DiscreteLangevin-edge lists",
        "ParallelTempering-gaussian",
        "ParallelTempering-triangle",
        "TemperedTransitions-triangle",
        "ModeJumps-gaussian",
        "CustomKernel-deep",
        "Langevin-continuous factor",
    ],
)
@pytest.mark.shipped_generator
@pairings(zoo.ALL)
def test_it_keeps_the_distribution_reaches_it_and_reports_the_log_density(ppl, draw, run, name):
    """Three checks in one test, because they share their compiled code."""
    graph = zoo.ALL[name]
    model, table = zoo.model(ppl, graph), graph.table()
    exact = shaped(graph, table.draw(NUM_CHAINS))
    assert_distributed_as(run(model, steps=1, init_values=exact), graph, table)

    worst = {n: np.tile(x[table.probs.argmin()], (NUM_CHAINS, 1)) for n, x in table.values.items()}
    draws = draw(model, init_values=shaped(graph, worst))
    assert_distributed_as(last_draws(draws), graph, table)

    values = {n: x.reshape(NUM_CHAINS, -1) for n, x in last_draws(draws).items()}
    assert_close(draws.sample_stats["lp"][:, 0], graph.log_density(values))


@pytest.mark.shipped_generator
@pytest.mark.quick
@each_kernel
def test_it_runs_under_the_stock_mcmc(ppl, make_kernel):
    mcmc = ppl.mcmc(make_kernel(zoo.model(ppl, zoo.RBM)), num_chains=2, num_samples=600)
    draws = ebmppl.to_arviz(mcmc)
    values = {name: draws.posterior[name].values for name in "vh"}
    for name, x in values.items():
        assert_chain_means(x, zoo.RBM.table().mean(name))
    assert_close(draws.sample_stats["lp"], zoo.RBM.log_density(values))


@pytest.mark.ci_host("pyro", both=["BlockGibbs", "ParallelTempering"])
@pytest.mark.slow
@each_kernel
def test_observed_rows_each_get_their_own_posterior(ppl, run):
    data = np.array([[1, 0, 1], [0, 1, 0]])
    draws = run(zoo.model(ppl, zoo.DEEP), data)
    assert set(draws) == {"h", "g"}
    for i, row in enumerate(data):
        assert_distributed_as(
            {n: x[:, i] for n, x in draws.items()}, zoo.DEEP, zoo.DEEP.table(v=row)
        )


@pytest.mark.ci_host(
    "pyro",
    both=[
        "BlockGibbs-groups",
        "BlockGibbs-edge lists",
        "BlockGibbs-edge lists-arrays",
        "BlockGibbs-continuous factor",
        "GibbsWithGradients-gaussian",
        "DiscreteLangevin-groups",
        "ParallelTempering-edge lists",
        "TemperedTransitions-gaussian",
        "ModeJumps-gaussian",
        "CustomKernel-deep",
    ],
)
@pytest.mark.slow
@pairings(CLAMPS)
def test_clamped_entries_stay_fixed_and_the_rest_follow_their_conditional(ppl, run, name):
    graph, known = zoo.ALL[name], CLAMPS[name]
    draws = run(ppl.ebm.clamp(zoo.model(ppl, graph), known))
    assert set(draws) == {n for n in graph.layers if np.isnan(known.get(n, NAN)).any()}
    for site in draws.keys() & known.keys():
        is_fixed = np.isfinite(known[site])
        assert (draws[site][:, is_fixed] == np.array(known[site])[is_fixed]).all()
    assert_distributed_as(draws, graph, graph.table(**known))


@pytest.mark.ci_host("pyro", both=["BlockGibbs", "DiscreteLangevin"])
@pytest.mark.slow
@each_kernel
def test_each_row_of_a_clamp_has_its_own_gaps(ppl, run):
    rows = np.array([[1, NAN, 0], [NAN, NAN, NAN], [0, 1, 1]])
    draws = run(ppl.ebm.clamp(zoo.model(ppl, zoo.RBM), {"v": rows}))
    for i, row in enumerate(rows):
        assert_distributed_as({n: x[:, i] for n, x in draws.items()}, zoo.RBM, zoo.RBM.table(v=row))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["BlockGibbs"])
def test_two_spins_with_a_unit_coupling_agree_with_probability_0_881(ppl, run):
    pair = Graph(dict.fromkeys("vh", Units("spin", np.zeros(1))), {("v", "h"): np.ones((1, 1))})
    draws = run(zoo.model(ppl, pair))
    assert (draws["v"] == draws["h"]).mean() == pytest.approx(
        0.881, abs=5 * np.sqrt(0.881 * 0.119 / NUM_CHAINS)
    )


@each_kernel
def test_a_pickled_kernel_gives_the_same_draws(ppl, make_kernel):
    kernel = make_kernel(ppl.ebm.clamp(zoo.ready_made(ppl, zoo.RBM), {"v": [1, NAN, NAN]}))
    ppl.mcmc(kernel, num_warmup=1, num_samples=2)
    first, second = (
        ppl.ebm.run_chains(k, num_warmup=0, num_samples=5, seed=1, progress_bar=False)
        for k in (kernel, pickle.loads(pickle.dumps(kernel)))
    )
    np.testing.assert_array_equal(first.posterior["v"], second.posterior["v"])


@pytest.mark.parametrize(
    "kind",
    [*KERNELS, *(pytest.param(k, id=f"{k}-arrays", marks=pytest.mark.arrays) for k in FUSED[:2])],
)
def test_two_halves_equal_one_run(ppl, make_kernel):
    kernel = make_kernel(ppl.ebm.clamp(zoo.ready_made(ppl, zoo.RBM), {"v": [1, NAN, NAN]}))
    options = {"num_samples": 5, "progress_bar": False}
    first = ppl.ebm.run_chains(kernel, num_warmup=8, seed=1, **options)
    second = ppl.ebm.run_chains(kernel, resume=first, **options)
    whole = ppl.ebm.run_chains(kernel, num_warmup=8, seed=1, **options | {"num_samples": 10})
    for group in ("posterior", "sample_stats"):
        for name, x in whole[group].data_vars.items():
            np.testing.assert_array_equal(second[group][name], x[:, 5:])


@pytest.mark.ci_host("pyro", both=["BlockGibbs"])
@pytest.mark.slow
@each_kernel
def test_a_run_resumed_from_its_last_draws_goes_on_converging(ppl, run, kind):
    model, state = zoo.model(ppl, zoo.RBM), {"v": np.ones(3), "h": np.zeros(2)}
    for seed in range(10):
        state = run(model, steps=KERNELS[kind][1] // 10, init_values=state, seed=seed)
    assert_distributed_as(state, zoo.RBM, zoo.RBM.table())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "name"),
    [*((k, "deep") for k in KERNELS), ("BlockGibbs", "discrete factor"), ("Langevin", "gaussian")],
)
def test_new_weights_need_no_compilation(ppl, run, name):
    """JAX reports a program that it takes from the cache on disk as a compilation too."""
    if ppl.name != "numpyro":
        pytest.skip("torch compiles nothing")
    import jax.monitoring

    compilations = []

    def note(event, *args, **kwargs):
        compilations.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    graph = zoo.ALL[name]
    run(zoo.model(ppl, graph), num_chains=17)
    first = len(compilations)
    run(
        zoo.model(ppl, graph.with_params({"W_vh": np.ones_like(graph.weights["v", "h"])})),
        num_chains=17,
    )
    assert 0 < first == len(compilations)
