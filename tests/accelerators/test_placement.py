"""Work runs where it is asked to, or else where the model or the data lie."""

import inspect

import numpy as np
import pyro
import pytest
import torch

import ebmppl.pyro
from ebmppl.arrays import tree_leaves
from tests import zoo
from tests.checks import Z, assert_chain_means, assert_close, may_be_useless

pytestmark = may_be_useless

QUIET = {"seed": 0, "progress_bar": False}
ROWS = zoo.rows(zoo.RBM, 40)
REALS = np.random.default_rng(0).normal(size=(40, 4))
LOG_LIKELIHOOD = zoo.RBM.log_likelihood(v=ROWS)


def on(device, model):
    return ebmppl.pyro.with_params(model, {n: x.to(device) for n, x in model.params.items()})


def devices_of(tree):
    return {x.device for x in tree_leaves(tree)}


def test_every_function_that_computes_or_loads_takes_a_device(ppl):
    functions = {n: x for n in ppl.ebm.__all__ if inspect.isfunction(x := getattr(ppl.ebm, n))}
    assert {n for n, x in functions.items() if "device" not in inspect.signature(x).parameters} == {
        *("couple", "data_plate", "reshape", "transpose", "square", "spike", "binarize", "one_hot"),
        *("clamp", "with_params", "freeze", "update_module", "normalized", "explain", "save"),
    }


@pytest.mark.usefixtures("strictly")
def test_each_of_them_works_there_on_a_model_from_the_cpu(there, device, tmp_path):
    ebm, model = there.ebm, zoo.ready_made(there, zoo.RBM)
    ebm.save(tmp_path / "rbm", model)
    scores = ebm.log_likelihood(model, ROWS).per_row
    assert_close(scores.cpu(), LOG_LIKELIHOOD)
    stack = ebm.pretrain(ebm.models.DBN([3, 2, 2]), ROWS, num_epochs=1, **QUIET)
    results = [
        scores,
        ebm.free_energy(model, ROWS),
        ebm.encode(model, ROWS),
        ebm.decode(model, {"h": np.eye(2)}),
        ebm.impute(model, np.where(REALS[:, :3] > 1, np.nan, ROWS)),
        ebm.load(tmp_path / "rbm"),
        ebm.load_model(tmp_path / "rbm").params,
        list(ebm.unroll(model, ROWS, num_outputs=2).parameters()),
        stack.model.params,
        stack.encode(ROWS),
        list(ebmppl.pyro.unroll(stack, ROWS, num_outputs=2).parameters()),
        ebm.find_modes(model, num_temperatures=10, **QUIET).log_density,
    ]
    assert devices_of(results) == {device}
    assert not ebm.check_fit(model, zoo.rows(zoo.RBM, 400), seed=0).problems


@pytest.mark.usefixtures("strictly", "unchecked")
@pytest.mark.filterwarnings("ignore:A few AIS weights")
def test_snapshots_guides_buffers_and_noise_come_along(ppl, device):
    ebm, options = ppl.ebm, {"num_epochs": 2, "learning_rate": 0.01, **QUIET}
    rbm = ebm.fit(ebm.models.RBM(3, 2), ROWS, num_snapshots=2, **options)
    along = {"path": rbm.snapshots, "num_temperatures": 30, "device": device, **QUIET}
    found = ebm.log_partition(rbm.model, "ais", **along)
    assert found.value == pytest.approx(ebm.log_partition(rbm.model).value, abs=Z * found.stderr)
    kernel = ebm.ParallelTempering(ebm.BlockGibbs(rbm.model), path=rbm.snapshots)
    ebm.run_chains(kernel, num_warmup=2, num_samples=2, device=device, **QUIET)

    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    net[0].bias.requires_grad_(False)
    belief = ebm.models.SigmoidBeliefNet([3, 2])
    first = ebm.fit(belief, ROWS, ebm.AmortizedGuide(belief, net), **options)
    codes = ebm.encode(first.model, ROWS, first.guide)["h1"]
    moved = ebm.encode(first.model, ROWS, first.guide, device=device)["h1"]
    assert moved.device == device
    assert_close(moved.cpu(), codes.numpy())
    more = ebm.fit(first.model, ROWS, first.guide, device=device, **options)
    assert devices_of(dict(more.params)) == {device}
    assert ebm.encode(more.model, ROWS, more.guide, device="cpu")["h1"].is_cpu

    noise = pyro.distributions.Bernoulli(torch.full((3,), 0.4)).to_event(1)
    objective = ebm.NoiseContrastive(noise, 5)
    result = ebm.fit(ebm.models.RBM(3, 2), ROWS, None, objective, device=device, **options)
    assert devices_of(result.params) == {device}


def test_the_params_or_the_data_or_the_models_constants_choose_the_device(ppl, device):
    ebm, model = ppl.ebm, zoo.ready_made(ppl, zoo.RBM)
    with torch.device(device):
        constants = {name: ppl.array(x) for name, x in model.params.items()}

    def written_out(v):
        with ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Bernoulli(logits=constants["b"]).to_event(1), obs=v)
            h = ppl.sample("h", ppl.dist.Bernoulli(logits=constants["c"]).to_event(1))
            ebm.couple("vh", v, constants["W"], h)

    rows = torch.tensor(ROWS, device=device)
    for subject, data in [(on(device, model), ROWS), (model, rows), (written_out, ROWS)]:
        found = ebm.log_likelihood(subject, data).per_row
        assert found.device == device
        assert_close(found.cpu(), LOG_LIKELIHOOD)
    result = ebm.fit(ebm.models.RBM(3, 2), rows, num_epochs=1, **QUIET)
    assert devices_of(result.params) == {device}


@pytest.mark.usefixtures("unchecked")
def test_a_models_constants_may_stay_on_the_cpu(there, replays):
    mask, table = torch.tensor([[1.0, 0], [1, 1], [0, 1]]), torch.tensor([0.0, -1, 0.5])
    logits = torch.zeros(3)

    def model(v=None):
        W = there.param("W", lambda: 0.1 * torch.randn(3, 2))
        with there.ebm.data_plate(v):
            v = there.sample("v", there.dist.Bernoulli(logits=logits).to_event(1), obs=v)
            h = there.sample("h", there.dist.Bernoulli(logits=logits[:2]).to_event(1))
            there.ebm.couple("vh", v, mask * W, h)
            there.factor("count", table[h.sum(-1).long()])

    result = there.ebm.fit(model, ROWS, num_epochs=8, **QUIET)
    assert max(replays.values()) > 1
    found = there.ebm.log_likelihood(result.model, ROWS).value
    assert found == pytest.approx(
        ebmppl.pyro.log_likelihood(result.model, ROWS, device="cpu").value, abs=1e-4
    )


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", ["RBM", "PSD"])
def test_a_scikit_learn_transformer_works_on_its_device(name, counts, device):
    kind = getattr(pytest.importorskip("ebmppl.sklearn"), name)
    coder = kind(2, num_epochs=1, host="pyro", device=str(device)).fit(ROWS)
    assert counts.pop("launches")
    codes = coder.transform(ROWS)
    assert counts.pop("launches")
    assert_close(coder.set_params(device=None).transform(ROWS), codes)
    assert not counts["launches"]


def test_under_torchrun_each_process_takes_its_own_gpu(ppl, device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(device.index))
    model = zoo.ready_made(ppl, zoo.RBM)
    assert ppl.ebm.free_energy(model, ROWS, device=device.type).device == device
    assert ppl.ebm.free_energy(model, ROWS, device=f"{device.type}:0").device.index == 0


@pytest.mark.usefixtures("unchecked")
def test_a_loader_shuffles_on_the_cpu(there, device):
    loader = torch.utils.data.DataLoader(torch.tensor(ROWS), batch_size=10, shuffle=True)
    result = there.ebm.fit(there.ebm.models.RBM(3, 2), loader, num_epochs=1, **QUIET)
    assert devices_of(result.params) == {device}


@pytest.mark.usefixtures("strictly")
def test_the_stock_mcmc_samples_a_model_on_the_device(ppl, device):
    kernel = ppl.ebm.BlockGibbs(on(device, zoo.ready_made(ppl, zoo.RBM)))
    mcmc = ppl.mcmc(kernel, num_warmup=10, num_samples=400)
    assert devices_of(mcmc.get_samples()) == {device}
    draws = ebmppl.to_arviz(mcmc).posterior
    assert_chain_means(draws["v"].values, zoo.RBM.table().mean("v"))


@pytest.mark.usefixtures("strictly")
@pytest.mark.parametrize("kind", ["exact", "chains", "guide", "stock ELBO"])
def test_the_stock_svi_trains_a_model_on_the_device(ppl, device, kind):
    ebm, rows = ppl.ebm, torch.tensor(ROWS, dtype=torch.float32, device=device)
    if kind in ("exact", "chains"):
        model = on(device, zoo.ready_made(ppl, zoo.RBM))
        loss = ebm.ExactLikelihood() if kind == "exact" else ebm.PersistentCD(ebm.BlockGibbs(model))
        guide = loss.guide()
    else:
        params = {"D1": REALS[:2, :3], "b": np.zeros(3), "c1": np.zeros(2)}
        model = on(device, ebm.with_params(ebm.models.SigmoidBeliefNet([3, 2]), params))
        guide = ebm.AmortizedGuide(model)
        loss = ppl.stock_elbo() if kind == "stock ELBO" else ebm.WakeSleep()
        guide = guide if kind == "stock ELBO" else loss.guide(guide)
    svi = pyro.infer.SVI(model, guide, ppl.sgd(1e-3), loss)
    assert np.isfinite([svi.step(rows) for _ in range(3)]).all()
    assert devices_of(dict(pyro.get_param_store().items())) == {device}


@pytest.mark.usefixtures("strictly")
def test_normalized_gives_nuts_the_likelihood_on_the_device(ppl, device):
    own = on(device, zoo.ready_made(ppl, zoo.RBM)).params

    def model(v):
        W = ppl.sample("W", ppl.dist.Normal(torch.zeros_like(own["W"]), 1.0).to_event(2))
        with ppl.ebm.data_plate(v):
            zoo.rbm_body(ppl, v, W, own["b"], own["c"])

    normalized, rows = ppl.ebm.normalized(model), torch.tensor(ROWS, device=device)
    trace = ppl.handlers.trace(ppl.handlers.condition(normalized, {"W": own["W"]})).get_trace(rows)
    trace.compute_log_prob()
    assert trace.nodes["v"]["log_prob"].device == device
    assert_close(trace.nodes["v"]["log_prob"].cpu(), LOG_LIKELIHOOD)
    nuts = pyro.infer.NUTS(normalized, max_tree_depth=1, adapt_step_size=False, step_size=0.05)
    assert devices_of(ppl.mcmc(nuts, rows, num_warmup=0, num_samples=2).get_samples()) == {device}


@pytest.mark.usefixtures("unchecked")
def test_a_run_goes_on_from_its_checkpoint_on_the_same_device_or_another(ppl, device, tmp_path):
    ebm, model = ppl.ebm, zoo.ready_made(ppl, zoo.RBM)

    def run(where, num_epochs, folder):
        objective = ebm.PersistentCD(ebm.BlockGibbs(model), num_chains=5)
        options = {"checkpoint": folder, "device": where, "batch_size": 8, **QUIET}
        return ebm.fit(model, ROWS, None, objective, ppl.sgd(0.01), num_epochs, **options)

    run(device, 1, tmp_path)
    whole = run(device, 2, None).params["W"]
    assert_close(run(device, 2, tmp_path).params["W"].cpu(), whole.numpy(force=True))
    assert len(run("cpu", 3, tmp_path).history["seconds"]) == 3
    assert run(device, 4, tmp_path).params["W"].device == device

    options = {"num_chains": 3, "num_samples": 9, "device": device, **QUIET}
    first = ebm.run_chains(ebm.BlockGibbs(model), num_warmup=0, **options)
    second = ebm.run_chains(ebm.BlockGibbs(model), resume=first, **options)
    assert second.posterior.equals(
        ebm.run_chains(ebm.BlockGibbs(model), num_warmup=9, **options).posterior
    )
    assert ebm.run_chains(ebm.BlockGibbs(model), resume=first, **options | {"device": "cpu"})
