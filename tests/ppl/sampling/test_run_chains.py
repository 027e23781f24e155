import numpy as np
import pytest

from tests import zoo


@pytest.fixture
def run(ppl):
    kernel = ppl.ebm.BlockGibbs(zoo.model(ppl, zoo.GAUSSIAN))
    defaults = {
        "num_chains": 3,
        "num_warmup": 0,
        "num_samples": 7,
        "seed": 0,
        "progress_bar": False,
    }
    return lambda **options: ppl.ebm.run_chains(kernel, **defaults | options)


@pytest.mark.quick
def test_draws_are_shaped_chain_then_draw_and_discrete_ones_are_integers(run):
    draws = run()
    assert draws.posterior["h"].dims[:2] == ("chain", "draw")
    assert (draws.posterior["h"].shape, draws.posterior["h"].dtype) == ((3, 7, 2), np.int32)
    assert (draws.posterior["v"].shape, draws.posterior["v"].dtype) == ((3, 7, 2), np.float32)
    assert list(draws.sample_stats.data_vars) == ["lp"]


def test_warmup_thinning_and_sites_only_choose_among_the_same_draws(run):
    every = run(num_samples=703).posterior["v"].values
    some = run(num_warmup=230, num_samples=473, thinning=3, sites=["v"])
    assert list(some.posterior.data_vars) == ["v"]
    np.testing.assert_allclose(some.posterior["v"], every[:, 234::3], atol=1e-5)
    assert len(np.unique(every[..., 0])) > 0.99 * every[..., 0].size  # no key was used twice


@pytest.mark.quick
def test_the_seed_decides_the_draws(ppl, run):
    def first(seed):
        return float(run(seed=seed).posterior["v"][0, 0, 0])

    assert first(1) == first(np.int64(1)) != first(2)
    if ppl.name == "numpyro":
        assert first(None) == first(0)
    else:
        import pyro

        pyro.set_rng_seed(5)
        a, b = first(None), first(None)
        pyro.set_rng_seed(5)
        assert first(None) == a != b


@pytest.mark.parametrize("site", ["v", "h"])
def test_a_start_for_either_layer_alone_is_not_lost(ppl, site):
    graph = zoo.graph({"v": ("spin", 4), "h": ("spin", 4)}, "vh").with_params(
        {"W_vh": 20 * np.eye(4)}
    )
    start = np.random.default_rng(0).choice([-1, 1], size=(6, 4))
    options = {"num_chains": 6, "num_warmup": 0, "num_samples": 1, "progress_bar": False}
    draws = ppl.ebm.run_chains(
        ppl.ebm.BlockGibbs(zoo.model(ppl, graph)), init_values={site: start}, **options
    )
    np.testing.assert_array_equal(draws.posterior[site][:, 0], start)


def test_the_progress_bar_counts_every_step(run, capsys):
    run(num_warmup=250, num_samples=403, thinning=2, progress_bar=True)
    assert "653/653" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_chains": 0}, "num_chains must be an integer of at least 1"),
        ({"num_warmup": -1}, "num_warmup must be an integer of at least 0"),
        ({"num_samples": 1e3}, "num_samples must be an integer"),
        ({"thinning": 8}, "no draw would be kept"),
        ({"seed": 2**32}, "seed must be below"),
        ({"sites": ["x"]}, "sites names 'x', but the model's free sites are 'v', 'h'"),
        ({"sites": []}, "sites is empty"),
        ({"init_values": {"x": 0}}, "initial values names 'x'"),
        ({"init_values": {"h": np.ones((4, 2))}}, r"'h' have the shape \(4, 2\)"),
        ({"init_values": {"h": [0.5, 1]}}, "Site 'h' is Bernoulli"),
    ],
)
def test_an_option_out_of_range_is_named(run, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**options)
