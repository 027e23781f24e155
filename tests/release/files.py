"""The params files and checkpoints that a release saves. Add cases, but change none."""

import importlib
import signal

import ebmppl
from tests.release import user_code
from tests.release.common import BITS, QUIET, REALS, WIDE_BITS, WIDE_REALS, named_columns, plain


def _fit(ebm, model, data, *args):
    return ebm.fit(model, data, *args, num_epochs=2, learning_rate=0.05, **QUIET)


def _named(ebm):
    return _fit(ebm, ebm.models.RBM(9, 2), named_columns()).params


def _use_named(ebm, params):
    model, backwards = ebm.with_params(ebm.models.RBM(9, 2), params), named_columns().iloc[:, ::-1]
    return plain({"params": params, "free energy": ebm.free_energy(model, backwards)})


def _guided(data, make):
    def learned(ebm):
        model, guide = make(ebm)
        return _fit(ebm, model, data, guide).params

    def use(ebm, params):
        model, guide = (ebm.with_params(x, params) for x in make(ebm))
        return plain({"params": params, "codes": ebm.encode(model, data, guide)})

    return learned, use


def _psd(ebm):
    model = ebm.models.SparseCoding(9, 3, prior_scale=10.0)
    return model, ebm.PSDGuide(model)


def _amortized(ebm):
    model = ebm.models.SigmoidBeliefNet([9, 2])
    return model, ebm.AmortizedGuide(model, ebm.MLP([3]))


PARAMS = {
    "columns": (_named, _use_named),
    "PSDGuide": _guided(REALS, _psd),
    "AmortizedGuide": _guided(BITS, _amortized),
}
"""How to learn each file's params, and how to use them."""


def _run(model_name, sizes, data, options=lambda ebm, model: {}):
    def arguments(ebm):
        model = getattr(ebm.models, model_name)(*sizes)
        rows = data() if callable(data) else data
        return {"model": model, "data": rows, "batch_size": 6} | options(ebm, model)

    return arguments


def _objective(make, model_name="RBM", sizes=(9, 2), data=BITS, **options):
    return _run(model_name, sizes, data, lambda ebm, m: {"objective": make(ebm, m), **options})


def _chains(make, *model, **options):
    return _objective(lambda ebm, m: ebm.PersistentCD(make(ebm, m), 4), *model, **options)


def _guide(make, model_name="SparseCoding", sizes=(9, 3), data=3 * REALS):
    return _run(model_name, sizes, data, lambda ebm, m: {"guide": make(ebm, m)})


def _own_optimizer(ebm, model):
    host = ebm.__name__.removeprefix("ebmppl.")
    adam = importlib.import_module(f"{host}.optim").Adam
    return {"optimizer": adam(0.05 if host == "numpyro" else {"lr": 0.05})}


def _wake_sleep(ebm, model):
    return {"guide": ebm.AmortizedGuide(model, "layerwise"), "objective": ebm.WakeSleep(2, 2)}


GAUSSIAN = ("GaussianRBM", (9, 2), REALS)
RUNS = {
    "default_exact": _run("RBM", (9, 2), BITS),
    "default_chains": _run("RBM", (28, 28), WIDE_BITS),
    "default_mean_field": _run("DBM", ([9, 26, 26],), BITS),
    "default_hmc": _run("MeanCovarianceRBM", (9, 2, 2), REALS),
    "default_map": _run("SparseCoding", (9, 3), 3 * REALS),
    "columns_and_weights": _run(
        "RBM",
        (9, 2),
        named_columns,
        lambda ebm, m: {"weights": 1 + BITS[:, 0], "preprocess": ebm.binarize},
    ),
    "own_optimizer": _run("RBM", (9, 2), BITS, _own_optimizer),
    "ParallelTempering": _chains(
        lambda ebm, m: ebm.ParallelTempering(ebm.BlockGibbs(m), 3),
        *("GaussianRBM", (28, 28), WIDE_REALS),
        valid=WIDE_REALS[:4] / 2,
        num_snapshots=2,
        patience=10,
    ),
    "TemperedTransitions": _chains(lambda ebm, m: ebm.TemperedTransitions(ebm.BlockGibbs(m), 3)),
    "GibbsWithGradients": _chains(lambda ebm, m: ebm.GibbsWithGradients(m)),
    "DiscreteLangevin": _chains(lambda ebm, m: ebm.DiscreteLangevin(m)),
    "CustomKernel": _chains(lambda ebm, m: ebm.CustomKernel(m, user_code.Flips(0.2))),
    "FastPersistentCD": _objective(lambda ebm, m: ebm.FastPersistentCD(ebm.BlockGibbs(m), 4)),
    "ContrastiveDivergence": _objective(
        lambda ebm, m: ebm.ContrastiveDivergence(
            ebm.BlockGibbs(m), 2, enhanced_gradient=True, sparsity_target=0.2, weight_decay=0.01
        )
    ),
    "replay_buffer": _objective(
        lambda ebm, m: ebm.PersistentCD(ebm.Langevin(m), 2, buffer_size=5, restart_rate=0.2),
        *GAUSSIAN,
        order=range(12),
    ),
    "MarginRanking": _objective(
        lambda ebm, m: ebm.MarginRanking(penalty={"W": ebm.Penalty(l1=0.1)})
    ),
    "PseudoLikelihood": _objective(lambda ebm, m: ebm.PseudoLikelihood()),
    "RatioMatching": _objective(lambda ebm, m: ebm.RatioMatching(3)),
    "NoiseContrastive": _objective(lambda ebm, m: ebm.NoiseContrastive(None, 4)),
    "ScoreMatching": _objective(lambda ebm, m: ebm.ScoreMatching(), *GAUSSIAN),
    "DenoisingScoreMatching": _objective(lambda ebm, m: ebm.DenoisingScoreMatching(0.5), *GAUSSIAN),
    "WakeSleep": _run("DBN", ([9, 3, 2],), BITS, _wake_sleep),
    "MeanFieldGuide": _guide(lambda ebm, m: ebm.MeanFieldGuide(m), "DBM", ([9, 3, 2],), BITS),
    "PSDGuide": _guide(lambda ebm, m: ebm.PSDGuide(m)),
    "LISTAGuide": _guide(lambda ebm, m: ebm.LISTAGuide(m)),
    "AmortizedGuide": _guide(lambda ebm, m: ebm.AmortizedGuide(m, ebm.MLP([3]))),
    "AutoencoderGuide": _guide(
        lambda ebm, m: ebm.AutoencoderGuide(m, corruption="masking"), "Decoder", (9, 2), BITS
    ),
}
"""The arguments of `fit`."""


def _train(ebm, name, folder, callback, num_epochs=4):
    options = {"num_epochs": num_epochs, "checkpoint": folder, "callback": callback, **QUIET}
    return ebm.fit(**RUNS[name](ebm), **options)


def stop_midway(ebm, name, folder):
    def press_ctrl_c(epoch, result):
        if epoch == 2:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        _train(ebm, name, folder, press_ctrl_c)
    except ebmppl.FitInterrupted:
        return
    raise RuntimeError(f"The run {name} did not stop.")


def resume(ebm, name, folder, num_epochs=4):
    epochs = []
    result = _train(ebm, name, folder, lambda epoch, _: epochs.append(epoch), num_epochs)
    history = {key: x for key, x in result.history.items() if key != "seconds"}
    found = {"params": result.params, "history": history, "snapshots": result.snapshots}
    return plain(found | {"first epoch": epochs[0]})
