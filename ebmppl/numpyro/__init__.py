"""Energy-based models on NumPyro. `ebmppl.pyro` has the same names and signatures."""

try:
    import numpyro as _numpyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ebmppl.numpyro needs {error.name}. In a clone of ebmppl, run: pip install ".[numpyro]"'
    ) from error

from ebmppl.numpyro import models
from ebmppl.numpyro.distributions import (
    GroupLaplace,
    LinearBernoulli,
    LinearNormal,
    OneHot,
    SpikeAndSlab,
    Spin,
    unit_norm,
)
from ebmppl.numpyro.guides import (
    AmortizedGuide,
    AutoencoderGuide,
    LinearProbe,
    LISTAGuide,
    MAPGuide,
    MeanFieldGuide,
    PSDGuide,
)
from ebmppl.numpyro.host import HOST as _HOST
from ebmppl.numpyro.kernels import (
    BlockGibbs,
    CustomKernel,
    DenoisingChain,
    DiscreteLangevin,
    Exchange,
    FastWeights,
    GibbsWithGradients,
    Herding,
    ParallelTempering,
    TemperedTransitions,
)
from ebmppl.numpyro.objectives import (
    ContrastiveDivergence,
    DenoisingScoreMatching,
    ExactLikelihood,
    FastPersistentCD,
    NoiseContrastive,
    PersistentCD,
    PseudoLikelihood,
    RatioMatching,
    ScoreMatching,
    WakeSleep,
)
from ebmppl.posteriors.networks import MLP
from ebmppl.ppl import binarize as _binarize
from ebmppl.ppl import binding as _binding
from ebmppl.ppl import codes as _codes
from ebmppl.ppl import explain as _explain
from ebmppl.ppl import fit as _fit
from ebmppl.ppl import freezing as _freezing
from ebmppl.ppl import imputing as _imputing
from ebmppl.ppl import normalizing as _normalizing
from ebmppl.ppl import pretraining as _pretraining
from ebmppl.ppl import primitives as _primitives
from ebmppl.ppl import run_chains as _run_chains
from ebmppl.ppl import saving as _saving
from ebmppl.ppl import scoring as _scoring
from ebmppl.ppl import unrolling as _unrolling
from ebmppl.ppl.convolution import Convolution
from ebmppl.ppl.edge_list import EdgeList
from ebmppl.ppl.host import bind as _bind

couple = _bind(_HOST, _primitives.couple)
data_plate = _bind(_HOST, _primitives.data_plate)
reshape = _bind(_HOST, _primitives.reshape)
transpose = _bind(_HOST, _primitives.transpose)
square = _bind(_HOST, _primitives.square)
spike = _bind(_HOST, _primitives.spike)
clamp = _bind(_HOST, _binding.clamp)
with_params = _bind(_HOST, _binding.with_params)
freeze = _bind(_HOST, _freezing.freeze)
normalized = _bind(_HOST, _normalizing.normalized)
explain = _bind(_HOST, _explain.explain)
run_chains = _bind(_HOST, _run_chains.run_chains)
binarize = _bind(_HOST, _binarize.binarize)
fit = _bind(_HOST, _fit.fit)
pretrain = _bind(_HOST, _pretraining.pretrain)
unroll = _bind(_HOST, _unrolling.unroll)
encode = _bind(_HOST, _codes.encode)
decode = _bind(_HOST, _codes.decode)
impute = _bind(_HOST, _imputing.impute)
amortization_gap = _bind(_HOST, _codes.amortization_gap)
free_energy = _bind(_HOST, _scoring.free_energy)
log_partition = _bind(_HOST, _scoring.log_partition)
log_likelihood = _bind(_HOST, _scoring.log_likelihood)
save = _bind(_HOST, _saving.save)
load = _bind(_HOST, _saving.load)

__all__ = [
    "MLP",
    "AmortizedGuide",
    "AutoencoderGuide",
    "BlockGibbs",
    "ContrastiveDivergence",
    "Convolution",
    "CustomKernel",
    "DenoisingChain",
    "DenoisingScoreMatching",
    "DiscreteLangevin",
    "EdgeList",
    "ExactLikelihood",
    "Exchange",
    "FastPersistentCD",
    "FastWeights",
    "GibbsWithGradients",
    "GroupLaplace",
    "Herding",
    "LISTAGuide",
    "LinearBernoulli",
    "LinearNormal",
    "LinearProbe",
    "MAPGuide",
    "MeanFieldGuide",
    "NoiseContrastive",
    "OneHot",
    "PSDGuide",
    "ParallelTempering",
    "PersistentCD",
    "PseudoLikelihood",
    "RatioMatching",
    "ScoreMatching",
    "SpikeAndSlab",
    "Spin",
    "TemperedTransitions",
    "WakeSleep",
    "amortization_gap",
    "binarize",
    "clamp",
    "couple",
    "data_plate",
    "decode",
    "encode",
    "explain",
    "fit",
    "free_energy",
    "freeze",
    "impute",
    "load",
    "log_likelihood",
    "log_partition",
    "models",
    "normalized",
    "pretrain",
    "reshape",
    "run_chains",
    "save",
    "spike",
    "square",
    "transpose",
    "unit_norm",
    "unroll",
    "with_params",
]


def __dir__() -> list[str]:
    return __all__
