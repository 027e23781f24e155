"""Training in a loop of one's own, and the host's ELBO on an energy that it can't train."""

import numpy as np
import pytest
from scipy import special

import ebmppl
from tests import networks, oracle, zoo
from tests.checks import Z, assert_close
from tests.networks import numpy

GRAPH = zoo.GAUSSIAN
ROWS = zoo.rows(GRAPH, 6)


def free_energies(params, rows=ROWS):
    return np.array([-GRAPH.with_params(params).table(v=v).log_mass for v in rows])


def gradients(ppl, loss, arrays):
    """The gradient of a function of a dict of arrays; under `jit` on JAX."""
    arrays = {name: ppl.array(x) for name, x in arrays.items()}
    if ppl.name == "numpyro":
        import jax

        return jax.jit(jax.grad(loss))(arrays)
    loss({name: x.requires_grad_() for name, x in arrays.items()}).backward()
    return {name: x.grad for name, x in arrays.items()}


@pytest.mark.quick
def test_the_free_energy_keeps_its_gradient_in_the_params_and_the_data(ppl):
    model = zoo.Model(ppl.name, GRAPH)

    def loss(x):
        bound = ppl.ebm.with_params(model, {name: x[name] for name in GRAPH.params})
        return ppl.ebm.free_energy(bound, x["rows"], differentiable=True).sum()

    at = GRAPH.params | {"rows": ROWS}
    expected = oracle.gradient(
        lambda x: free_energies({n: x[n] for n in GRAPH.params}, x["rows"]).sum(), at
    )
    for _ in range(2):  # the second time, the model's structure is known
        for name, slope in gradients(ppl, loss, at).items():
            assert_close(slope, expected[name], 1e-3)
    with pytest.warns(ebmppl.EbmpplWarning, match="have their initial values"):
        ppl.ebm.free_energy(model, ROWS, differentiable=True)
    with pytest.raises(ValueError, match="NaN"):
        ppl.ebm.free_energy(zoo.model(ppl, GRAPH), ROWS * np.nan, differentiable=True)


def test_the_free_energys_gradient_reaches_a_torch_module(on_pyro):
    import torch

    module, rows = networks.mlp("torch", 2, 1), on_pyro.array(ROWS)
    model = networks.energy_model(on_pyro, "torch", module)
    found = on_pyro.ebm.free_energy(model, rows, differentiable=True)
    pairs = (torch.autograd.grad(x.sum(), module.parameters()) for x in (found, module(rows)))
    for a, b in zip(*pairs, strict=True):
        assert_close(a, b.numpy())


class Loop:
    """The loop of the manual, on either host, with plain steps."""

    def __init__(self, ppl, objective, model, guide, rows, rate):
        self.ppl, self.objective, self.parts, self.rows, self.rate = (
            ppl,
            objective,
            (model, guide),
            ppl.array(rows),
            rate,
        )
        if ppl.name == "numpyro":
            import jax

            self.held, self.state = objective.init(jax.random.key(0), model, guide, self.rows)
            self.slope = jax.jit(jax.value_and_grad(objective.differentiable_loss, has_aux=True))

    def step(self):
        if self.ppl.name == "numpyro":
            import jax

            (loss, self.state), slopes = self.slope(self.held, self.state, self.rows)
            self.held = jax.tree.map(lambda x, g: x - self.rate * g, self.held, slopes)
            return float(loss)
        import pyro

        loss = self.objective.differentiable_loss(*self.parts, self.rows)
        loss.backward()
        for _, x in pyro.get_param_store().named_parameters():
            x.data -= self.rate * x.grad
            x.grad = None
        return loss.item()

    @property
    def params(self):
        if self.ppl.name == "numpyro":
            return self.state.constrained(self.held)
        import pyro

        return {name: numpy(x) for name, x in pyro.get_param_store().items()}


@pytest.mark.quick
def test_a_step_of_the_exact_loss_is_the_likelihoods_gradient(ppl):
    loop = Loop(ppl, ppl.ebm.ExactLikelihood(), zoo.Model(ppl.name, GRAPH), None, ROWS, 0.01)
    assert loop.step() == pytest.approx(-GRAPH.log_likelihood(v=ROWS).sum(), abs=1e-3)
    slopes = oracle.gradient(
        lambda p: GRAPH.with_params(p).log_likelihood(v=ROWS).sum(), GRAPH.params
    )
    for name, slope in slopes.items():
        assert_close(loop.params[name], GRAPH.params[name] + 0.01 * slope)


def test_chains_persist_from_call_to_call_and_the_loss_is_the_contrast(ppl):
    model, table = zoo.Model(ppl.name, GRAPH), GRAPH.table()
    objective = ppl.ebm.PersistentCD(ppl.ebm.Langevin(model), 4000, num_steps=10)
    loop = Loop(ppl, objective, model, None, ROWS, 0.0)
    losses = [loop.step() / len(ROWS) for _ in range(12)]
    masses = special.logsumexp(table.log_masses.reshape(-1, 4), -1) - 2 * np.log(oracle.GRID_STEP)
    probs = special.softmax(masses)
    spread = (probs @ (masses - probs @ masses) ** 2 / 4000) ** 0.5
    assert losses[-1] == pytest.approx(free_energies({}).mean() + probs @ masses, abs=Z * spread)


def test_constraints_hold_and_a_guide_is_trained_too(ppl):
    model, rows = ppl.ebm.models.SparseCoding(2, 3), ROWS
    loop = Loop(ppl, ppl.ebm.ExactLikelihood(), model, ppl.ebm.PSDGuide(model), rows, 0.02)
    losses = [loop.step() for _ in range(10)]
    assert losses[-1] < losses[0]
    assert_close(np.linalg.norm(loop.params["D"], axis=1), np.ones(3))
    assert np.asarray(loop.params["psd.bias"]).any()


def vae(ppl, factor):
    """One code under a prior that `factor` reshapes, and a guide for it."""
    dist, zero = ppl.dist, ppl.array([0.0])

    def model(v=None):
        w, d = ppl.param("w", zero + 0.3), ppl.param("d", zero + 1)
        with ppl.ebm.data_plate(v):
            z = ppl.sample("z", dist.Normal(zero, 1.0).to_event(1))
            ppl.factor("prior", factor(z, w, v).sum(-1))
            ppl.sample("v", dist.Normal(d * ppl.xp.sinh(z / 2), 0.1).to_event(1), obs=v)

    def guide(v):
        a, s = ppl.param("a", zero + 1), ppl.param("s", zero - 2)
        with ppl.ebm.data_plate(v):
            ppl.sample("z", dist.Normal(a * 2 * ppl.xp.asinh(v), ppl.xp.exp(s)).to_event(1))

    return model, guide


@pytest.mark.parametrize("kind", ["learned", "fixed", "likelihood"])
def test_the_stock_elbo_warns_of_a_learned_energy_prior_alone(ppl, kind, recwarn):
    factors = {
        "learned": lambda z, w, v: w * ppl.xp.tanh(z),
        "fixed": lambda z, w, v: ppl.xp.tanh(z),
        "likelihood": lambda z, w, v: -((w * z - OTHER[0]) ** 2),
    }
    (model, guide), rows, OTHER = vae(ppl, factors[kind]), ppl.array(ROWS[:, :1]), [None]

    def with_more_data(v, other):
        OTHER[0] = other
        model(v)

    svi = ppl.svi(with_more_data, ppl.stock_elbo(), 0.0, lambda v, other: guide(v))
    assert np.isfinite(svi.step(rows, rows + 1))
    found = [str(x.message) for x in recwarn if x.category is ebmppl.EbmpplWarning]
    assert ["'prior' is an energy" in x for x in found] == [True] * (kind == "learned")


@pytest.mark.slow
@pytest.mark.ci_host("numpyro", both=["langevin"])
@pytest.mark.parametrize("objective", ["default", "langevin"])
def test_what_that_warning_advises_learns_the_prior(ppl, objective):
    """The decoder is sharp, so chains that held its output too would hardly move."""
    model, guide = vae(ppl, lambda z, w, v: 2 * w * ppl.xp.tanh(z))
    rng, grid = np.random.default_rng(0), np.linspace(-5, 5, 1001)
    z = rng.choice(grid, (2000, 1), p=special.softmax(-(grid**2) / 2 - 1.5 * np.tanh(grid)))
    rows, ebm = np.sinh(z / 2) + 0.1 * rng.normal(size=z.shape), ppl.ebm
    chosen = (
        ebm.PersistentCD(ebm.Langevin(model), num_steps=20) if objective == "langevin" else None
    )
    result = ebm.fit(
        ebm.freeze(model, "d"), rows, guide, chosen, num_epochs=6, seed=0, progress_bar=False
    )
    assert float(result.params["w"][0]) == pytest.approx(-0.75, abs=Z * 1 / 2000**0.5)
    assert set(result.chains) == {"z"}
