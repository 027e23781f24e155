import numpy as np
import pytest
from scipy import stats

from tests import coders, zoo
from tests.checks import Z, assert_close, assert_distributed_as
from tests.oracle import Graph, Units

KINDS = ["spin", "onehot", "onehot_off"]
BIAS = np.array([0.3, -1.2, 0.8])


@pytest.mark.quick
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


@pytest.mark.quick
@pytest.mark.parametrize("prior", ["spike", "pooled", "group"])
def test_the_sparse_distributions_have_the_oracles_density_draws_and_moments(ppl, prior):
    coder = coders.Coder(prior)
    distribution = coders.prior(ppl, prior, {n: ppl.array(x) for n, x in coders.PARAMS.items()})
    draws = ppl.draw(distribution.expand([4]), (2000,))
    assert draws.shape == (2000, 4, 2)
    assert_close(distribution.log_prob(ppl.array(draws)), coder.log_prior(draws))
    assert distribution.support.check(ppl.array(draws)).all()
    h, log_volumes = coder.states
    probs, draws = np.exp(coder.log_prior(h) + log_volumes), draws.reshape(-1, 2)
    if prior == "group":  # its tails run off the grid; its length is Gamma(2)
        mean, square = np.zeros(2), np.full(2, stats.gamma(2, 0, coders.SCALE[0]).moment(2) / 2)
    else:
        mean, square = probs @ h, probs @ h**2
    assert_close(distribution.mean, mean)
    assert_close(distribution.variance, square - mean**2)
    for seen, expected in ((draws, mean), (draws**2, square)):
        np.testing.assert_array_less(abs(seen.mean(0) - expected), Z * stats.sem(seen))


@pytest.mark.parametrize("is_binary", [False, True])
def test_the_linear_distributions_batch_and_expand_as_the_hosts_own_do(ppl, is_binary):
    rng = np.random.default_rng(0)
    codes, weight, bias = (ppl.array(rng.normal(size=s)) for s in [(5, 2), (4, 1, 2, 3), 3])
    drive = (codes[..., None] * weight).sum(-2) + bias
    if is_binary:
        ours, theirs = (
            ppl.ebm.LinearBernoulli(codes, weight, bias),
            ppl.dist.Bernoulli(logits=drive),
        )
    else:
        ours, theirs = ppl.ebm.LinearNormal(codes, weight, 0.5, bias), ppl.dist.Normal(drive, 0.5)
    ours, theirs = ours.expand([2, 4, 5]), theirs.to_event(1).expand([2, 4, 5])
    draws = ppl.draw(ours, (500,))
    assert (draws.shape, tuple(ours.event_shape)) == ((500, 2, 4, 5, 3), (3,))
    assert_close(ours.log_prob(ppl.array(draws)), np.asarray(theirs.log_prob(ppl.array(draws))))
    assert_close(ours.mean, np.asarray(theirs.mean))
    assert_close(ours.variance, np.asarray(theirs.variance))
    scores = (draws - np.asarray(ours.mean)).sum() / np.sqrt(500 * np.asarray(ours.variance).sum())
    assert abs(scores) < Z
    with pytest.raises(ValueError, match="Is it transposed"):
        ppl.ebm.LinearBernoulli(codes, ppl.array(np.ones((3, 2))))


def test_the_directed_distributions_pass_through_jit(on_numpyro):
    import jax

    ebm, x = on_numpyro.ebm, np.ones(4)
    made = [
        ebm.SpikeAndSlab(x[:2], x, x, 2),
        ebm.GroupLaplace(x, 2),
        ebm.LinearNormal(x, np.eye(4), 2.0),
    ]
    for distribution in [*made, ebm.LinearBernoulli(x, np.eye(4))]:
        assert_close(jax.jit(lambda d: d)(distribution).log_prob(x), distribution.log_prob(x))


def test_the_stock_nuts_refuses_spikes(ppl):
    nuts = __import__(f"{ppl.name}.infer").infer.NUTS(
        ppl.ebm.freeze(coders.model(ppl, coders.Coder("spike")))
    )
    with pytest.raises(NotImplementedError):
        ppl.mcmc(nuts, ppl.array(coders.REAL_ROWS))
