"""Every ready-made model with every kernel, guide and objective.

`python -m tests.pairings` tries them all on Pyro, and prints the tables of docs/pairings.md.
"""

import re
import warnings

import numpy as np

import ebmppl
from tests import zoo

WORKS, REFUSED = "✓", "·"
QUIET = {"seed": 0, "progress_bar": False}

_rng = np.random.default_rng(0)
BITS, REALS = _rng.integers(2, size=(12, 9)), _rng.normal(size=(12, 9))
CLASSES = np.eye(3)[_rng.integers(3, size=(12, 3))]


def _classifier(ebm):
    params = {"W": REALS[:2].T, "b": np.zeros(9), "c": np.zeros(2)}
    rbm = ebm.with_params(ebm.models.RBM(9, 2), params)
    return ebm.models.Classifier(ebm.unroll(rbm, BITS, num_outputs=3))


def _convolutional_dbn(ebm):
    layer = ebm.models.ConvolutionalRBM
    return ebm.models.ConvolutionalDBN([layer((3, 3), 1, 2), layer((1, 2, 2), 2, 2)])


# The constructor's arguments, or a function that makes the model; and its data.
MODELS = {
    "RBM": ((9, 2), BITS),
    "BoltzmannMachine": ((9, 2), BITS),
    "Ising": (((3, 3),), (2 * BITS - 1).reshape(12, 3, 3)),
    "Potts": ((3, 3), CLASSES),
    "DBM": (([9, 3, 2],), BITS),
    "ConvolutionalRBM": (((3, 3), 1, 2), BITS),
    "ConvolutionalDBN": (_convolutional_dbn, BITS),
    "GaussianRBM": ((9, 2), REALS),
    "SpikeSlabRBM": ((9, 2), REALS),
    "ConvolutionalSpikeSlabRBM": (((3, 3), 1, 2), REALS),
    "MeanCovarianceRBM": ((9, 2, 2), REALS),
    "MeanProductOfT": ((9, 2, 2), REALS),
    "DBN": (([9, 3, 2],), BITS),
    "SigmoidBeliefNet": (([9, 3, 2],), BITS),
    "SparseCoding": ((9, 2), REALS),
    "ConvolutionalSparseCoding": (((3, 3), 1, 2), REALS),
    "SpikeSlabSparseCoding": ((9, 2), REALS),
    "ProbabilisticPCA": ((9, 2), REALS),
    "FactorAnalysis": ((9, 2), REALS),
    "ICA": ((9, 2), REALS),
    "Decoder": ((9, 2), BITS),
    "Classifier": (_classifier, (BITS, CLASSES[:, 0])),
}


class Stay(ebmppl.Transition):
    def move(self, key, target, values):
        return values


def _denoising_chain(ebm, model, data):
    guide = ebm.AutoencoderGuide(model, corruption="masking")
    return ebm.DenoisingChain(_fit(ebm, model, data, guide=guide).guide)


def _gibbs(ebm, model):
    return ebm.BlockGibbs(model, num_leapfrog_steps=2)


KERNELS = {
    "BlockGibbs": lambda ebm, m, data: _gibbs(ebm, m),
    "GibbsWithGradients": lambda ebm, m, data: ebm.GibbsWithGradients(m, num_leapfrog_steps=2),
    "DiscreteLangevin": lambda ebm, m, data: ebm.DiscreteLangevin(m, num_leapfrog_steps=2),
    "ParallelTempering": lambda ebm, m, data: ebm.ParallelTempering(_gibbs(ebm, m), 3),
    "TemperedTransitions": lambda ebm, m, data: ebm.TemperedTransitions(_gibbs(ebm, m), 3),
    "CustomKernel": lambda ebm, m, data: ebm.CustomKernel(m, Stay()),
    "FastWeights": lambda ebm, m, data: ebm.FastWeights(_gibbs(ebm, m), data),
    "Herding": lambda ebm, m, data: ebm.Herding(m, data),
    "DenoisingChain": _denoising_chain,
    "Exchange": lambda ebm, m, data: ebm.Exchange(m),
}
GUIDES = [f"{x}Guide" for x in ("MeanField", "MAP", "PSD", "LISTA", "Amortized", "Autoencoder")]
OBJECTIVES = {
    "ExactLikelihood": lambda ebm, m: (),
    "ContrastiveDivergence": lambda ebm, m: (_gibbs(ebm, m),),
    "PersistentCD": lambda ebm, m: (_gibbs(ebm, m), 4),
    "FastPersistentCD": lambda ebm, m: (_gibbs(ebm, m), 4),
    "WakeSleep": lambda ebm, m: (1, 2),
    "PseudoLikelihood": lambda ebm, m: (),
    "RatioMatching": lambda ebm, m: (),
    "ScoreMatching": lambda ebm, m: (),
    "DenoisingScoreMatching": lambda ebm, m: (0.5,),
    "NoiseContrastive": lambda ebm, m: (None, 4),
}
TABLES = {"Kernels": list(KERNELS), "Guides": GUIDES, "Objectives": list(OBJECTIVES)}


def _fit(ebm, model, data, **options):
    return ebm.fit(model, data, num_epochs=1, batch_size=6, learning_rate=0.01, **options, **QUIET)


def run(ebm, model_name, partner):
    """Take a few steps, and return the arrays that came of them."""
    make, data = MODELS[model_name]
    model = make(ebm) if callable(make) else getattr(ebm.models, model_name)(*make)
    if partner in KERNELS:
        rows = data if isinstance(data, tuple) else (data,)
        args = rows if partner == "Exchange" else rows[:-1]
        options = {"num_chains": 2, "num_warmup": 0, "num_samples": 2, **QUIET}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*initial value")
            draws = ebm.run_chains(KERNELS[partner](ebm, model, data), *args, **options)
        return [draws.sample_stats["lp"], *draws.posterior.data_vars.values()]
    if partner in GUIDES:
        result = _fit(ebm, model, data, guide=getattr(ebm, partner)(model))
        return [*result.params.values(), *ebm.encode(result.model, data, result.guide).values()]
    objective = getattr(ebm, partner)(*OBJECTIVES[partner](ebm, model))
    return list(_fit(ebm, model, data, objective=objective).params.values())


def documented(page):
    """Whether each pair of a model and a partner works, according to the manual's tables."""
    claims, header = {}, []
    for line in page.read_text().splitlines():
        cells = [cell.strip(" `").replace("<br>", "") for cell in line.strip("|").split("|")]
        if cells[0] == "Model":
            header = cells[1:]
        elif cells[0] in MODELS:
            claims |= {(cells[0], x): y == WORKS for x, y in zip(header, cells[1:], strict=True)}
    return claims


def _mark(ebm, model_name, partner):
    try:
        run(ebm, model_name, partner)
    except ValueError:
        return REFUSED
    return WORKS


def _print_tables(ebm):
    for title, partners in TABLES.items():
        names = [re.sub("(?<=.)(?=[A-Z][a-z])", "<br>", name) for name in partners]
        print(f"\n## {title}\n\n| Model | {' | '.join(names)} |\n|---{'|:-:' * len(names)}|")
        for name in MODELS:
            print(f"| `{name}` | {' | '.join(_mark(ebm, name, x) for x in partners)} |")


if __name__ == "__main__":
    _print_tables(zoo.driver("pyro").ebm)
