"""The objects that a release pickles, and what is then done with each. Add cases, but change none.

Every function here takes `ppl`, a host's driver.
"""

import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import ebmppl
from tests.release import user_code
from tests.release.common import (
    BITS,
    CLASSES,
    QUIET,
    RBM_PARAMS,
    REALS,
    SPINS,
    bound_rbm,
    named_columns,
    noise,
    plain,
)

PAIRS = SPINS[:, :2]


class Case(NamedTuple):
    make: Callable
    use: Callable | None = None
    """Gives what every later release must give too."""
    draw: Callable | None = None
    """Gives what depends on seeded draws, which a later release may change."""


CASES = {}


def outcome(function, ppl, *args):
    """With Pyro's global generator and param store as at the start."""
    return {} if function is None else plain(function(type(ppl)(), *args))


def _fit(ppl, model, data, *args, **options):
    return ppl.ebm.fit(model, data, *args, num_epochs=2, learning_rate=0.05, **options, **QUIET)


def _fields(thing, names):
    return {name: getattr(thing, name) for name in names.split()}


# Results


def _use_result(data, ppl, result):
    found = _fields(result, "params history snapshots")
    return found | {"codes": ppl.ebm.encode(result.model, data, result.guide)}


def _use_named_result(ppl, result):
    backwards = named_columns().iloc[:, ::-1]
    again = ppl.ebm.with_params(ppl.ebm.models.RBM(9, 2), result.params)
    return _use_result(backwards, ppl, result), ppl.ebm.free_energy(again, backwards)


def _guided_result(ppl):
    model = ppl.ebm.models.SparseCoding(9, 3, prior_scale=10.0)
    return _fit(ppl, model, REALS, ppl.ebm.PSDGuide(model), num_snapshots=2)


def _stack(ppl):
    return ppl.ebm.pretrain(ppl.ebm.models.DBN([9, 3, 2]), BITS, num_epochs=1, **QUIET)


def _use_stack(ppl, stack):
    layers = [layer.params for layer in stack.layers]
    bound = ppl.ebm.log_likelihood(stack.model, BITS).value
    return layers, bound, stack.encode(BITS), ppl.ebm.encode(stack.model, BITS, stack.guide)


def _report(ppl):
    return ebmppl.diagnose({"x": noise(4, 20, 2) + np.arange(4)[:, None, None]})


def _use_report(ppl, report):
    problems = [_fields(problem, "kind finding advice") for problem in report.problems]
    return _fields(report, "ok num_chains num_draws notes r_hat ess num_superchains"), problems


def _divergence(ppl):
    try:
        ppl.ebm.fit(ppl.ebm.models.GaussianRBM(9, 2), REALS, optimizer=ppl.sgd(1e6), **QUIET)
    except ebmppl.DivergenceError as error:
        return error
    raise RuntimeError("The run did not diverge.")


CASES |= {
    "FitResult": Case(_guided_result, partial(_use_result, REALS)),
    "FitResult.columns": Case(
        lambda ppl: _fit(ppl, ppl.ebm.models.RBM(9, 2), named_columns(), num_snapshots=2),
        _use_named_result,
    ),
    "Stack": Case(_stack, _use_stack),
    "Estimate": Case(
        lambda ppl: ppl.ebm.log_likelihood(bound_rbm(ppl.ebm), BITS),
        lambda ppl, x: (float(x), _fields(x, "value stderr method is_bound per_row interval")),
    ),
    "Report": Case(_report, _use_report),
    "DivergenceError": Case(
        _divergence, lambda ppl, x: (str(x), x.step, _use_result(REALS, ppl, x.result))
    ),
}

# Bound models


def _normalized(ppl):
    return ppl.ebm.normalized(partial(user_code.two_spins, ppl.name))


def _use_normalized(ppl, model):
    return ppl.log_joint(model, {"J": 0.3}, ppl.array(PAIRS))


def _after(make, use):
    def used(ppl):
        thing = make(ppl)
        use(ppl, thing)
        return thing

    return used


def _log_partition(ppl, model):
    return ppl.ebm.log_partition(model).value


def _use_frozen(ppl, model):
    return _log_partition(ppl, model), _fit(ppl, model, BITS).params["W"]


CASES |= {
    "with_params": Case(lambda ppl: bound_rbm(ppl.ebm), _log_partition),
    "clamp": Case(lambda ppl: ppl.ebm.clamp(bound_rbm(ppl.ebm), {"v": BITS[0]}), _log_partition),
    "clamp.partly": Case(
        lambda ppl: ppl.ebm.clamp(bound_rbm(ppl.ebm), {"v": np.where(BITS[1], np.nan, BITS[0])}),
        _log_partition,
    ),
    "freeze": Case(lambda ppl: ppl.ebm.freeze(bound_rbm(ppl.ebm), ["W"]), _use_frozen),
    "normalized": Case(_normalized, _use_normalized),
    "normalized.used": Case(_after(_normalized, _use_normalized), _use_normalized),
}

# Ready-made models, each with the values of its params and sites at one point


def _classifier(ebm):
    return ebm.models.Classifier(ebm.unroll(bound_rbm(ebm), BITS, num_outputs=3))


def _convolutional_dbn(ebm):
    layer = ebm.models.ConvolutionalRBM
    return ebm.models.ConvolutionalDBN([layer((3, 3), 1, 2), layer((1, 2, 2), 2, 2)])


def _trace(ppl, model, *args):
    if ppl.name == "pyro":
        return ppl.handlers.trace(model).get_trace(*args).nodes
    return ppl.handlers.trace(ppl.handlers.seed(model, 0)).get_trace(*args)


def _model_at_a_point(make, ppl):
    model = make(ppl.ebm)
    sites = _trace(ppl, model).items()
    params = {name: _numpy(x["value"]) for name, x in sites if x["type"] == "param"}
    params = {name: x if x.any() else noise(*x.shape) / 3 for name, x in params.items()}
    values = {
        name: _numpy(x["value"])
        for name, x in sites
        if x["type"] == "sample" and not x["is_observed"] and "Subsample" not in str(type(x["fn"]))
    }
    return model, params, values


def _numpy(x):
    return np.asarray(x.detach() if hasattr(x, "detach") else x)


def _use_model(ppl, saved):
    model, params, values = saved
    return ppl.log_joint(ppl.ebm.with_params(model, params), values)


def _ready(name, *args, **options):
    return lambda ebm: getattr(ebm.models, name)(*args, **options)


_MODELS = {
    "RBM": _ready("RBM", 9, 2),
    "BoltzmannMachine": _ready("BoltzmannMachine", 4, 2),
    "Ising": _ready("Ising", (3, 3), field=0.2),
    "Potts": _ready("Potts", 3, 3, 0.4, edges=[(0, 1), (1, 2)]),
    "DBM": _ready("DBM", [4, 3, 2], visible="normal", num_labels=2),
    "ConvolutionalRBM": _ready("ConvolutionalRBM", (3, 3), 1, 2, pool_size=2),
    "ConvolutionalDBN": _convolutional_dbn,
    "GaussianRBM": _ready("GaussianRBM", 4, 2),
    "SpikeSlabRBM": _ready("SpikeSlabRBM", 4, 2, pool_size=2),
    "ConvolutionalSpikeSlabRBM": _ready("ConvolutionalSpikeSlabRBM", (3, 3), 1, 2),
    "MeanCovarianceRBM": _ready("MeanCovarianceRBM", 4, 2, 2),
    "MeanProductOfT": _ready("MeanProductOfT", 4, 2, 2),
    "DBN": _ready("DBN", [4, 3, 2]),
    "SigmoidBeliefNet": _ready("SigmoidBeliefNet", [4, 3, 2]),
    "SparseCoding": _ready("SparseCoding", 4, 2, prior_scale=2.0, noise_scale=0.5),
    "ConvolutionalSparseCoding": _ready("ConvolutionalSparseCoding", (3, 3), 1, 2),
    "SpikeSlabSparseCoding": _ready("SpikeSlabSparseCoding", 4, 2, spike_rate=0.5),
    "ProbabilisticPCA": _ready("ProbabilisticPCA", 4, 2),
    "FactorAnalysis": _ready("FactorAnalysis", 4, 2),
    "ICA": _ready("ICA", 4, 2),
    "Decoder": _ready("Decoder", 4, 2, l1=0.1),
    "ICA.topographic": _ready("ICA", 4, 9, group_size=4),
    "ConvolutionalRBM.tiled": _ready("ConvolutionalRBM", (3, 3), 1, 2, tile_size=2),
}
CASES |= {
    f"models.{name}": Case(partial(_model_at_a_point, make), _use_model)
    for name, make in _MODELS.items()
}


def _fitted_to_labels(make, ppl):
    return _fit(ppl, make(ppl.ebm), CLASSES.argmax(-1)).model


for _name, _sizes in {"CategoricalRBM": (3, 3, 2), "FullPotts": (3, 3)}.items():
    CASES[f"models.{_name}"] = Case(
        partial(_fitted_to_labels, _ready(_name, *_sizes)),
        _log_partition,
    )
CASES["models.Classifier"] = Case(
    lambda ppl: _fit(ppl, _classifier(ppl.ebm), (BITS, CLASSES[:, 0])).model,
    lambda ppl, model: ppl.ebm.encode(model, (BITS, None)),
)

# Guides


def _coder(ebm):
    atoms = noise(3, 9) / np.linalg.norm(noise(3, 9), axis=1, keepdims=True)
    return ebm.with_params(ebm.models.SparseCoding(9, 3, prior_scale=10.0), {"D": atoms})


def _use_guide(ppl, guide):
    return ppl.ebm.encode(_coder(ppl.ebm), REALS, guide)


def _train_guide(ppl, guide):
    return _fit(ppl, _coder(ppl.ebm), REALS, guide).params


def _fresh_guide(make, ppl):
    return make(ppl.ebm, _coder(ppl.ebm))


def _trained_guide(make, ppl):
    return _fit(ppl, ppl.ebm.freeze(_coder(ppl.ebm)), REALS, _fresh_guide(make, ppl)).guide


for _name, _make in {
    "MAPGuide": lambda ebm, m: ebm.MAPGuide(m, tolerance=1e-4),
    "MeanFieldGuide": lambda ebm, m: ebm.MeanFieldGuide(m, tolerance=1e-4),
}.items():
    CASES[_name] = Case(partial(_fresh_guide, _make), _use_guide)
    CASES[f"{_name}.used"] = Case(_after(CASES[_name].make, _use_guide), _use_guide)

for _name, _make in {
    "PSDGuide": lambda ebm, m: ebm.PSDGuide(m, alpha=0.5, num_refinements=1),
    "LISTAGuide": lambda ebm, m: ebm.LISTAGuide(m, 3),
    "AmortizedGuide": lambda ebm, m: ebm.AmortizedGuide(m, ebm.MLP([3], "tanh")),
    "AutoencoderGuide": lambda ebm, m: ebm.AutoencoderGuide(m, "tanh", corruption="gaussian"),
}.items():
    CASES[_name] = Case(partial(_fresh_guide, _make), draw=_train_guide)
    CASES[f"{_name}.trained"] = Case(partial(_trained_guide, _make), _use_guide)


def _probe(ppl):
    probe = ppl.ebm.LinearProbe(BITS, BITS[:, 0].astype(int))
    return probe, _fit(ppl, bound_rbm(ppl.ebm), BITS, callback=probe)


def _use_probe(ppl, saved):
    probe, result = saved
    probe(3, result)
    return probe.accuracies


CASES["LinearProbe"] = Case(_probe, _use_probe)
CASES["MLP"] = Case(
    lambda ppl: ppl.ebm.MLP([3, 2], "tanh"),
    draw=lambda ppl, mlp: _train_guide(ppl, ppl.ebm.AmortizedGuide(_coder(ppl.ebm), mlp)),
)

# Kernels


def _sample(args, ppl, kernel):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*initial value")
        draws = ppl.ebm.run_chains(
            kernel, *args, num_chains=2, num_warmup=2, num_samples=4, **QUIET
        )
    return {name: x.values for name, x in draws.posterior.data_vars.items()}


def _on_rbm(make, ppl):
    return make(ppl.ebm, bound_rbm(ppl.ebm))


def _denoising_chain(ppl):
    model = ppl.ebm.models.Decoder(9, 2)
    guide = ppl.ebm.AutoencoderGuide(model, corruption="masking")
    params = {name: noise(*x.shape) for name, x in _fit(ppl, model, BITS, guide).params.items()}
    return ppl.ebm.DenoisingChain(ppl.ebm.with_params(guide, params))


def _exchange(ppl):
    return ppl.ebm.Exchange(partial(user_code.two_spins, ppl.name), num_steps=2)


_ON_RBM = {
    "BlockGibbs": lambda ebm, m: ebm.BlockGibbs(m),
    "GibbsWithGradients": lambda ebm, m: ebm.GibbsWithGradients(m),
    "DiscreteLangevin": lambda ebm, m: ebm.DiscreteLangevin(m),
    "ParallelTempering": lambda ebm, m: ebm.ParallelTempering(ebm.BlockGibbs(m), 3),
    "ParallelTempering.path": lambda ebm, m: ebm.ParallelTempering(
        ebm.BlockGibbs(m),
        path=[{"W": noise(9, 2) * x, "b": noise(9), "c": noise(2)} for x in (0, 0.5)],
    ),
    "TemperedTransitions": lambda ebm, m: ebm.TemperedTransitions(ebm.BlockGibbs(m), 3),
    "CustomKernel": lambda ebm, m: ebm.CustomKernel(m, user_code.Flips(0.2)),
    "FastWeights": lambda ebm, m: ebm.FastWeights(ebm.BlockGibbs(m), BITS, step_size=0.5),
    "Herding": lambda ebm, m: ebm.Herding(m, BITS),
    "ModeJumps": lambda ebm, m: ebm.ModeJumps(m, num_temperatures=2),
}
_KERNELS = {name: partial(_on_rbm, make) for name, make in _ON_RBM.items()}
_OTHER_KERNELS = {
    "DenoisingChain": _denoising_chain,
    "Exchange": _exchange,
    "Langevin": lambda ppl: ppl.ebm.Langevin(
        partial(user_code.double_well, ppl.name), 0.1, adjusted=False, bounds=(-3, 3)
    ),
    "SwendsenWang": lambda ppl: ppl.ebm.SwendsenWang(ppl.ebm.models.Ising((3, 3))),
}
for _name, _make in (_KERNELS | _OTHER_KERNELS).items():
    _draw = partial(_sample, (PAIRS,) if _name == "Exchange" else ())
    CASES[_name] = Case(_make, draw=_draw)
    CASES[f"{_name}.used"] = Case(_after(_make, _draw), draw=_draw)

# The hosts' own MCMC, once it has finished


def _mcmc(make, args, ppl):
    return ppl.mcmc(make(ppl), *map(ppl.array, args), num_warmup=4, num_samples=8)


def _use_mcmc(args, ppl, mcmc):
    posterior = ebmppl.to_arviz(mcmc).posterior
    found = [mcmc.get_samples(), {name: x.values for name, x in posterior.data_vars.items()}]
    if ppl.name == "numpyro":  # which can go on from its last state
        mcmc.post_warmup_state = mcmc.last_state
        mcmc.run(importlib.import_module("jax").random.key(1), *map(ppl.array, args))
        found.append(mcmc.get_samples())
        mcmc.post_warmup_state = None
    return found


def _rerun(args, ppl, mcmc):
    return ppl.mcmc(
        mcmc.kernel if ppl.name == "pyro" else mcmc.sampler,
        *map(ppl.array, args),
        num_warmup=4,
        num_samples=8,
    ).get_samples()


def _tempered_well(ppl):
    gibbs = ppl.ebm.BlockGibbs(partial(user_code.double_well, ppl.name), num_leapfrog_steps=2)
    return ppl.ebm.ParallelTempering(gibbs, 3)


def _tempered_normal(ppl):
    model = ppl.ebm.with_params(
        ppl.ebm.models.GaussianRBM(9, 2), RBM_PARAMS | {"scale": np.ones(9)}
    )
    return ppl.ebm.ParallelTempering(ppl.ebm.BlockGibbs(model), 3)


for _name, _make, _args in [
    *(
        (name, make, ())
        for name, make in _KERNELS.items()
        if name not in ("ParallelTempering", "ModeJumps")
    ),
    ("ParallelTempering", _tempered_well, ()),
    ("ParallelTempering.normal", _tempered_normal, ()),
    ("DenoisingChain", _denoising_chain, ()),
    ("Exchange", _exchange, (PAIRS,)),
]:
    CASES[f"MCMC.{_name}"] = Case(
        partial(_mcmc, _make, _args), partial(_use_mcmc, _args), partial(_rerun, _args)
    )

# Objectives, each with its model, its data, and the guide for the host's SVI


def _objective(make, kind, ppl):
    ebm = ppl.ebm
    model, data = {
        "binary": lambda: (bound_rbm(ebm), BITS),
        "real": lambda: (ebm.with_params(ebm.models.GaussianRBM(9, 2), {"W": noise(9, 2)}), REALS),
        "directed": lambda: (_coder(ebm), REALS),
    }[kind]()
    objective = make(ebm, model)
    guide = ebm.AmortizedGuide(model, ebm.MLP([3])) if kind == "directed" else None
    return model, data, objective, objective.guide(guide)


def _step(ppl, saved):
    model, data, objective, guide = saved
    svi = ppl.svi(model, objective, 0.01, guide)
    return [svi.step(ppl.array(data)) for _ in range(2)]


for _name, (_kind, _make) in {
    "ExactLikelihood": ("binary", lambda ebm, m: ebm.ExactLikelihood()),
    "ContrastiveDivergence": (
        "binary",
        lambda ebm, m: ebm.ContrastiveDivergence(ebm.BlockGibbs(m), 2, weight_decay=0.1),
    ),
    "PersistentCD": (
        "binary",
        lambda ebm, m: ebm.PersistentCD(ebm.ParallelTempering(ebm.BlockGibbs(m), 3), 4),
    ),
    "FastPersistentCD": ("binary", lambda ebm, m: ebm.FastPersistentCD(ebm.BlockGibbs(m), 4)),
    "PseudoLikelihood": ("binary", lambda ebm, m: ebm.PseudoLikelihood()),
    "MarginRanking": ("binary", lambda ebm, m: ebm.MarginRanking(penalty={"W": ebm.Penalty(l2=1)})),
    "RatioMatching": ("binary", lambda ebm, m: ebm.RatioMatching(3)),
    "NoiseContrastive": ("binary", lambda ebm, m: ebm.NoiseContrastive(None, 4)),
    "ScoreMatching": ("real", lambda ebm, m: ebm.ScoreMatching()),
    "DenoisingScoreMatching": ("real", lambda ebm, m: ebm.DenoisingScoreMatching(0.5)),
    "WakeSleep": ("directed", lambda ebm, m: ebm.WakeSleep(2, 2)),
}.items():
    CASES[_name] = Case(partial(_objective, _make, _kind), draw=_step)
    CASES[f"{_name}.used"] = Case(_after(CASES[_name].make, _step), draw=_step)

# Networks, weights and distributions


def _use_network(ppl, network):
    return network(ppl.array(BITS))


def _pooled_network(ppl):
    model = ppl.ebm.models.ConvolutionalRBM((3, 3), 2, 2, pool_size=2)
    return ppl.ebm.unroll(_fit(ppl, model, BITS).model, BITS)


def _use_weight(ppl, weight):
    return ppl.ebm.free_energy(partial(user_code.two_layers, ppl.name, weight, (9, 4)), SPINS)


def _use_distribution(value, names, ppl, distribution):
    return distribution.log_prob(ppl.array(value)), _fields(distribution, f"mean variance {names}")


def _distribution(name, args, value, names):
    def make(ppl):
        return getattr(ppl.ebm, name)(*(ppl.array(x) if np.ndim(x) else x for x in args))

    return Case(make, partial(_use_distribution, value, names))


def _use_constraint(ppl, constraint):
    onto = "biject_to" if ppl.name == "numpyro" else "transform_to"
    library = "numpyro.distributions" if ppl.name == "numpyro" else "torch.distributions"
    return getattr(importlib.import_module(library), onto)(constraint)(ppl.array(REALS[:2]))


_X, _CODES = REALS[0, :4], (noise(2), noise(2, 4))
CASES |= {
    "unroll.model": Case(lambda ppl: ppl.ebm.unroll(bound_rbm(ppl.ebm), BITS), _use_network),
    "unroll.decoder": Case(lambda ppl: ppl.ebm.unroll(_stack(ppl), decoder=True), _use_network),
    "unroll.pooled": Case(_pooled_network, _use_network),
    "EdgeList": Case(lambda ppl: ppl.ebm.EdgeList([(0, 1), (8, 3)], noise(2)), _use_weight),
    "Convolution": Case(
        lambda ppl: ppl.ebm.Convolution(ppl.array(noise(1, 1, 2, 2)), (3, 3)),
        lambda ppl, x: (x.map_shape, _use_weight(ppl, x), _use_weight(ppl, x.T.T)),
    ),
    "Spin": _distribution("Spin", [_X], SPINS[1, :4], "logits"),
    "OneHot": _distribution("OneHot", [_X, True], np.eye(4), "logits allow_off"),
    "SpikeAndSlab": _distribution(
        "SpikeAndSlab", [noise(2), _X, 0.5, 2], [0, 0, 1, 2], "logits loc scale pool_size"
    ),
    "GroupLaplace": _distribution("GroupLaplace", [abs(_X), 2], _X, "scale group_size"),
    "LinearNormal": _distribution(
        "LinearNormal", [*_CODES, 0.5, _X], _X, "codes dictionary scale bias loc"
    ),
    "LinearBernoulli": _distribution(
        "LinearBernoulli", [*_CODES, _X], BITS[0, :4], "codes weight bias logits"
    ),
    "TruncatedNormal": Case(
        lambda ppl: ppl.ebm.TruncatedNormal(ppl.array(_X), 0.5, low=0.0),
        partial(_use_distribution, abs(_X), "loc scale"),
    ),
    "ContinuousBernoulli": Case(
        lambda ppl: ppl.ebm.ContinuousBernoulli(logits=ppl.array(_X)),
        partial(_use_distribution, BITS[0, :4], "logits"),
    ),
    "unit_norm": Case(lambda ppl: ppl.ebm.unit_norm, _use_constraint),
}

# scikit-learn


def _estimator(name, size, ppl):
    kind = getattr(importlib.import_module("ebmppl.sklearn"), name)
    return kind(size, num_epochs=2, learning_rate=0.05, host=ppl.name, random_state=0)


def _fitted(name, size, data, ppl):
    return _estimator(name, size, ppl).fit(data)


def _use_estimator(data, ppl, estimator):
    codes = estimator.transform(data)
    found = _fields(estimator, "components_ mean_ scale_ n_features_in_")
    found |= {"codes": codes, "settings": estimator.get_params()}
    found["model"] = ppl.ebm.encode(estimator.model_, data)
    if hasattr(estimator, "score"):
        return found | {"score": estimator.score(data)}
    return found | {"inverse": estimator.inverse_transform(codes)}


def _pipeline(name, size, data, ppl):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    return make_pipeline(_estimator(name, size, ppl), LogisticRegression()).fit(data, BITS[:, 0])


def _use_pipeline(data, ppl, pipeline):
    return pipeline.predict_proba(data)


for _args in [
    ("RBM", 2, BITS),
    ("DBM", (3, 2), REALS),
    ("SparseCoding", 3, 3 * REALS),
    ("PSD", 3, 3 * REALS),
]:
    CASES[f"sklearn.{_args[0]}"] = Case(partial(_fitted, *_args), partial(_use_estimator, _args[2]))
    CASES[f"sklearn.{_args[0]}.Pipeline"] = Case(
        partial(_pipeline, *_args), partial(_use_pipeline, _args[2])
    )
