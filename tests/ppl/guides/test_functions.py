"""Guides that a person writes as functions of the host's statements."""

import numpy as np
import pytest
from scipy import special, stats

import ebmppl
from tests import networks, oracle, zoo
from tests.checks import Z, assert_close, may_be_useless
from tests.networks import each_library

QUIET = {"seed": 0, "progress_bar": False}
RNG = np.random.default_rng(0)
D, NOISE = np.array([[1.0, -0.5, 0.3]]), 0.5
ROWS = RNG.normal(size=(200, 1)) @ D + NOISE * RNG.normal(size=(200, 3))
VARIANCE = 1 / (1 + (D**2).sum() / NOISE**2)
LOG_LIKELIHOOD = stats.multivariate_normal(cov=D.T @ D + NOISE**2 * np.eye(3)).logpdf(ROWS)


def factor_model(ppl, link=lambda z: z):
    def model(v=None):
        with ppl.ebm.data_plate(v):
            z = ppl.sample("z", ppl.dist.Normal(ppl.array([0.0]), 1.0).to_event(1))
            ppl.sample("v", ppl.ebm.LinearNormal(link(z), ppl.array(D), NOISE), obs=v)

    return model


def linear_guide(ppl, kind=None):
    def guide(v):
        A = ppl.param("A", ppl.array(np.zeros((3, 1))))
        scale = ppl.param("s", ppl.array([1.0]), constraint=ppl.dist.constraints.positive)
        with ppl.ebm.data_plate(v):
            ppl.sample("z", (kind or ppl.dist.Normal)(v @ A, scale).to_event(1))

    return guide


@pytest.mark.quick
def test_fit_finds_the_exact_posterior_and_every_score_takes_the_guide(ppl, tmp_path):
    ebm, model, guide = ppl.ebm, factor_model(ppl), linear_guide(ppl)
    result = ebm.fit(model, ROWS, guide, num_epochs=150, learning_rate=0.05, **QUIET)
    assert_close(result.params["A"], VARIANCE * D.T / NOISE**2, 5e-3)
    assert_close(result.params["s"], [VARIANCE**0.5], 5e-3)
    assert_close(result.history["elbo"][-1], LOG_LIKELIHOOD.mean(), 1e-3)

    ebm.save(tmp_path / "guide.safetensors", result.params)
    loaded = ebm.with_params(guide, ebm.load(tmp_path / "guide.safetensors"))
    for bound in (result.guide, loaded):
        assert_close(ebm.encode(model, ROWS, bound)["z"], ROWS @ np.asarray(result.params["A"]))
    found = ebm.log_likelihood(model, ROWS, "variational", guide=result.guide)
    assert_close(found.per_row, LOG_LIKELIHOOD, 5e-3)
    assert ebm.amortization_gap(model, ROWS, result.guide).value < 1e-3
    with pytest.warns(ebmppl.EbmpplWarning, match="'A', 's' have their initial values.*guide"):
        ebm.encode(model, ROWS, guide)


@pytest.mark.ci_host("pyro", both=["positive"])
@pytest.mark.parametrize("kind", ["other family", "positive", "chained", "label"])
def test_importance_sampling_from_any_guide_gives_the_likelihood(ppl, kind):
    dist, rows, one = ppl.dist, ROWS[:5], ppl.array([1.0])

    def model(v):
        with ppl.ebm.data_plate(v):
            if kind == "positive":
                z = ppl.xp.log(ppl.sample("z", dist.LogNormal(0 * one, 1.0).to_event(1)))
            elif kind == "label":
                z = ppl.array([-1, 0, 2])[
                    ppl.sample("z", dist.Categorical(logits=0 * ppl.array(D[0])))
                ][:, None]
            elif kind == "chained":
                u = ppl.sample("u", dist.Normal(0 * one, 0.6).to_event(1))
                z = ppl.sample("z", dist.Normal(u, 0.8).to_event(1))
            else:
                z = ppl.sample("z", dist.Normal(0 * one, 1.0).to_event(1))
            ppl.sample("v", dist.Normal(z * ppl.array(D[0]), NOISE).to_event(1), obs=v)

    def guide(v):
        mean = v @ ppl.array(VARIANCE * D.T / NOISE**2)
        with ppl.ebm.data_plate(v):
            if kind == "positive":
                ppl.sample("z", dist.Gamma(2.0, 2 * ppl.xp.exp(-mean)).to_event(1))
            elif kind == "label":
                ppl.sample("z", dist.Categorical(logits=mean * ppl.array([-1, 0, 1])))
            else:
                z = ppl.sample("z", dist.Laplace(mean, 0.5).to_event(1))
                if kind == "chained":
                    ppl.sample("u", dist.Normal(0.36 * z, 0.5).to_event(1))

    expected, means = LOG_LIKELIHOOD[:5], rows @ (VARIANCE * D.T / NOISE**2)
    if kind == "label":
        terms = stats.norm.logpdf(rows[:, None], np.array([[-1], [0], [2]]) @ D, NOISE).sum(-1)
        expected = special.logsumexp(terms, 1) - np.log(3)
    found = ppl.ebm.log_likelihood(model, rows, "importance", guide=guide, num_chains=300, seed=0)
    assert found.value == pytest.approx(expected.mean(), abs=Z * found.stderr)
    assert found.stderr < 0.05
    codes = ppl.ebm.encode(model, rows, guide)
    wanted = {"positive": np.exp(means), "label": special.softmax(means * [-1, 0, 1], -1)}
    assert_close(codes["z"], wanted.get(kind, means), 1e-3)
    if kind == "chained":
        assert_close(codes["u"], 0.36 * means, Z * 0.36 * 0.5 * (2 / 64) ** 0.5)


def layered_guide(ppl, is_chained):
    def guide(v):
        A, B = (ppl.param(name, ppl.array(x)) for name, x in GUIDE.items())
        with ppl.ebm.data_plate(v):
            h = ppl.sample("h", ppl.ebm.Spin(v @ A).to_event(1))
            ppl.sample(
                "g", ppl.dist.Bernoulli(logits=(h if is_chained else v[:, :2]) @ B).to_event(1)
            )

    return guide


GUIDE = {"A": RNG.normal(size=(3, 2)), "B": RNG.normal(size=(2, 2))}
BITS = np.array([[1.0, 0, 1], [0, 1, 1]])


def exact_elbo(params, is_chained):
    graph, total = zoo.DEEP.with_params({n: x for n, x in params.items() if n not in GUIDE}), 0
    for v in BITS:
        table = graph.table(v=v)
        h, g = table.values["h"], table.values["g"]
        logits = (h if is_chained else v[:2]) @ params["B"]
        log_q = (
            special.log_expit(h * (v @ params["A"])) + special.log_expit((2 * g - 1) * logits)
        ).sum(-1)
        total += np.exp(log_q) @ (table.log_masses - log_q) - graph.table().log_mass
    return total / len(BITS)


@pytest.mark.ci_host("pyro", both=["True-fit", "False-svi"])
@pytest.mark.parametrize("loop", ["fit", "svi"])
@pytest.mark.parametrize("is_chained", [False, True])
@may_be_useless
def test_a_step_on_an_undirected_model_follows_the_exact_elbo(ppl, is_chained, loop):
    """Independent sites get their expectations in closed form, and chained ones by draws."""
    start, copies = zoo.DEEP.params | GUIDE, 10_000 if is_chained else 1
    model, guide = zoo.model(ppl, zoo.DEEP), layered_guide(ppl, is_chained)
    objective, rows = ppl.ebm.ExactLikelihood(), np.tile(BITS, (copies, 1))
    if loop == "fit":
        options = {"num_epochs": 1, "batch_size": len(rows), "center": False, **QUIET}
        end = ppl.ebm.fit(model, rows, guide, objective, ppl.sgd(0.01), **options).params
    else:
        svi = ppl.svi(model, objective, 0.01 / len(rows), objective.guide(guide))
        svi.step(ppl.array(rows))
        end = svi.params
    for name, slope in oracle.gradient(lambda p: exact_elbo(p, is_chained), start).items():
        tolerance = Z / len(rows) ** 0.5 if is_chained else 1e-3
        assert_close((np.asarray(end[name]) - start[name]) / 0.01, slope, tolerance)


def test_svi_takes_the_function_as_it_is_if_there_are_no_chains(ppl):
    svi = ppl.svi(factor_model(ppl), ppl.ebm.ExactLikelihood(), 0.1 / len(ROWS), linear_guide(ppl))
    for _ in range(100):
        loss = svi.step(ppl.array(ROWS))
    assert loss == pytest.approx(-LOG_LIKELIHOOD.sum(), abs=0.1)


@each_library
def test_a_guides_network_is_trained_and_goes_back_into_its_module(ppl, library):
    encoder, model = networks.mlp(library, 3, 2), factor_model(ppl, ppl.xp.tanh)

    def guide(v):
        out = networks.registered(library, "encoder", encoder, 3)(v)
        with ppl.ebm.data_plate(v):
            ppl.sample("z", ppl.dist.Normal(out[:, :1], ppl.xp.exp(out[:, 1:])).to_event(1))

    result = ppl.ebm.fit(model, ROWS, guide, num_epochs=40, **QUIET)
    grid = np.linspace(-6, 6, 601)[:, None]
    joint = stats.norm.logpdf(ROWS[:, None], np.tanh(grid) @ D, NOISE).sum(-1) + stats.norm.logpdf(
        grid.T
    )
    truth = (special.logsumexp(joint, 1) + np.log(0.02)).mean()
    assert (
        truth - 0.25
        < ppl.ebm.log_likelihood(model, ROWS, "variational", guide=result.guide).value
        < truth
    )
    with pytest.warns(ebmppl.EbmpplWarning, match="this guide may be untrained"):
        ppl.ebm.encode(model, ROWS, guide)
    out = networks.applied(ppl, library, ppl.ebm.update_module(encoder, result.params), ROWS)
    assert_close(ppl.ebm.encode(model, ROWS, result.guide)["z"], out[:, :1])


@pytest.mark.ci_host("pyro")
def test_wake_sleep_teaches_it_the_posterior(ppl):
    options = {"num_epochs": 150, "learning_rate": 0.05, **QUIET}
    result = ppl.ebm.fit(factor_model(ppl), ROWS, linear_guide(ppl), ppl.ebm.WakeSleep(), **options)
    assert_close(result.params["A"], VARIANCE * D.T / NOISE**2, 0.05)


@pytest.mark.ci_host("pyro")
def test_a_delta_gives_the_mode_and_bounds_nothing(ppl):
    model, guide = factor_model(ppl), linear_guide(ppl, lambda loc, scale: ppl.dist.Delta(loc))
    result = ppl.ebm.fit(model, ROWS, guide, num_epochs=150, learning_rate=0.05, **QUIET)
    assert_close(result.params["A"], VARIANCE * D.T / NOISE**2, 5e-3)
    assert "log_joint" in result.history
    with pytest.raises(ValueError, match="bounds no likelihood"):
        ppl.ebm.log_likelihood(model, ROWS, "importance", guide=result.guide)


def test_it_sees_covariates_and_data_that_the_model_reshapes(ppl):
    def model(image, shift):
        with ppl.ebm.data_plate(image):
            z = ppl.sample("z", ppl.dist.Normal(shift, 1.0).to_event(1))
            ppl.sample("v", ppl.ebm.LinearNormal(z, ppl.array(D), NOISE), obs=image[:, 0])

    def guide(image, shift):
        mean = VARIANCE * (image[:, 0] @ ppl.array(D.T) / NOISE**2 + shift)
        with ppl.ebm.data_plate(image):
            ppl.sample("z", ppl.dist.Normal(mean, VARIANCE**0.5).to_event(1))

    shift = RNG.normal(size=(len(ROWS), 1))
    data = {"shift": shift, "image": (ROWS + shift @ D)[:, None]}
    assert_close(
        ppl.ebm.log_likelihood(model, data, "variational", guide=guide).per_row, LOG_LIKELIHOOD
    )
    with pytest.raises(ValueError, match="must observe an argument there unchanged"):
        ppl.ebm.fit(model, data, guide, ppl.ebm.WakeSleep())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("name", "draws 'h', but the hidden sites are 'z'"),
        ("event", "Check its plate and its to_event"),
        ("support", "is Bernoulli, whose values aren't those"),
        ("local", "Params of a row's own"),
    ],
)
def test_a_guide_that_does_not_suit_the_model_is_refused(ppl, fault, message):
    def guide(v):
        loc = ppl.param("loc", ppl.array(np.zeros((len(v) if fault == "local" else 1, 1))))
        fn = ppl.dist.Bernoulli(logits=loc) if fault == "support" else ppl.dist.Normal(loc, 1.0)
        with ppl.ebm.data_plate(v):
            ppl.sample("h" if fault == "name" else "z", fn if fault == "event" else fn.to_event(1))

    with pytest.raises(ValueError, match=message):
        ppl.ebm.fit(factor_model(ppl), ROWS[:50], guide)
