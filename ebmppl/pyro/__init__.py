"""Energy-based models on Pyro. `ebmppl.numpyro` has the same names and signatures."""

try:
    import pyro as _pyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ebmppl.pyro needs {error.name}. In a clone of ebmppl, run: pip install ".[pyro]"'
    ) from error

from ebmppl.objectives.penalties import Penalty as Penalty
from ebmppl.posteriors.networks import MLP as MLP
from ebmppl.ppl.evaluation import check_fit as _check_fit
from ebmppl.ppl.evaluation import codes as _codes
from ebmppl.ppl.evaluation import imputing as _imputing
from ebmppl.ppl.evaluation import pointwise as _pointwise
from ebmppl.ppl.evaluation import predictive as _predictive
from ebmppl.ppl.evaluation import scoring as _scoring
from ebmppl.ppl.guides import iterative, learned
from ebmppl.ppl.host.hosted import bind as _bind
from ebmppl.ppl.host.hosted import public_names as _public_names
from ebmppl.ppl.language import binarize as _binarize
from ebmppl.ppl.language import binding as _binding
from ebmppl.ppl.language import explain as _explain
from ebmppl.ppl.language import freezing as _freezing
from ebmppl.ppl.language import modules as _modules
from ebmppl.ppl.language import normalizing as _normalizing
from ebmppl.ppl.language import primitives as _primitives
from ebmppl.ppl.language import saving as _saving
from ebmppl.ppl.language.convolution import Convolution as Convolution
from ebmppl.ppl.language.edge_list import EdgeList as EdgeList
from ebmppl.ppl.sampling import (
    clusters,
    denoising_chain,
    exchange,
    langevin,
    mode_jumps,
    non_invariant,
    sweeps,
    tempering,
)
from ebmppl.ppl.sampling import find_modes as _find_modes
from ebmppl.ppl.sampling import run_chains as _run_chains
from ebmppl.ppl.stacking import pretraining as _pretraining
from ebmppl.ppl.stacking import probe
from ebmppl.ppl.stacking import unrolling as _unrolling
from ebmppl.ppl.training import chain_free, contrastive, objectives
from ebmppl.ppl.training import fit as _fit
from ebmppl.pyro import models as models
from ebmppl.pyro.constraints import unit_norm as unit_norm
from ebmppl.pyro.distributions import ContinuousBernoulli as ContinuousBernoulli
from ebmppl.pyro.distributions import CustomUnit as CustomUnit
from ebmppl.pyro.distributions import DoubleReLU as DoubleReLU
from ebmppl.pyro.distributions import GroupLaplace as GroupLaplace
from ebmppl.pyro.distributions import LinearBernoulli as LinearBernoulli
from ebmppl.pyro.distributions import LinearNormal as LinearNormal
from ebmppl.pyro.distributions import OneHot as OneHot
from ebmppl.pyro.distributions import SpikeAndSlab as SpikeAndSlab
from ebmppl.pyro.distributions import Spin as Spin
from ebmppl.pyro.distributions import TruncatedNormal as TruncatedNormal
from ebmppl.pyro.host import HOST as _HOST
from ebmppl.pyro.host import OnPyro as _Hosted
from ebmppl.pyro.mcmc import PyroKernel as _Kernel
from ebmppl.pyro.svi import PyroObjective as _Objective

couple = _bind(_HOST, _primitives.couple)
data_plate = _bind(_HOST, _primitives.data_plate)
reshape = _bind(_HOST, _primitives.reshape)
transpose = _bind(_HOST, _primitives.transpose)
one_hot = _bind(_HOST, _primitives.one_hot)
square = _bind(_HOST, _primitives.square)
spike = _bind(_HOST, _primitives.spike)
clamp = _bind(_HOST, _binding.clamp)
with_params = _bind(_HOST, _binding.with_params)
update_module = _bind(_HOST, _modules.update_module)
freeze = _bind(_HOST, _freezing.freeze)
normalized = _bind(_HOST, _normalizing.normalized)
explain = _bind(_HOST, _explain.explain)
run_chains = _bind(_HOST, _run_chains.run_chains)
find_modes = _bind(_HOST, _find_modes.find_modes)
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
posterior_predictive = _bind(_HOST, _predictive.posterior_predictive)
pointwise_log_likelihood = _bind(_HOST, _pointwise.pointwise_log_likelihood)
check_fit = _bind(_HOST, _check_fit.check_fit)
save = _bind(_HOST, _saving.save)
load = _bind(_HOST, _saving.load)
load_model = _bind(_HOST, _saving.load_model)


# fmt: off
class BlockGibbs(sweeps.BlockGibbs, _Kernel): ...
class GibbsWithGradients(sweeps.GibbsWithGradients, _Kernel): ...
class DiscreteLangevin(sweeps.DiscreteLangevin, _Kernel): ...
class Langevin(langevin.Langevin, _Kernel): ...
class SwendsenWang(clusters.SwendsenWang, _Kernel): ...
class CustomKernel(sweeps.CustomKernel, _Kernel): ...
class ParallelTempering(tempering.ParallelTempering, _Kernel): ...
class TemperedTransitions(tempering.TemperedTransitions, _Kernel): ...
class ModeJumps(mode_jumps.ModeJumps, _Kernel): ...
class FastWeights(non_invariant.FastWeights, _Kernel): ...
class Herding(non_invariant.Herding, _Kernel): ...
class DenoisingChain(denoising_chain.DenoisingChain, _Kernel): ...
class Exchange(exchange.Exchange, _Kernel): ...

class ExactLikelihood(objectives.ExactLikelihood, _Objective): ...
class WakeSleep(objectives.WakeSleep, _Objective): ...
class ContrastiveDivergence(contrastive.ContrastiveDivergence, _Objective): ...
class PersistentCD(contrastive.PersistentCD, _Objective): ...
class FastPersistentCD(contrastive.FastPersistentCD, _Objective): ...
class PseudoLikelihood(chain_free.PseudoLikelihood, _Objective): ...
class RatioMatching(chain_free.RatioMatching, _Objective): ...
class ScoreMatching(chain_free.ScoreMatching, _Objective): ...
class DenoisingScoreMatching(chain_free.DenoisingScoreMatching, _Objective): ...
class NoiseContrastive(chain_free.NoiseContrastive, _Objective): ...
class MarginRanking(chain_free.MarginRanking, _Objective): ...

class MAPGuide(iterative.MAPGuide, _Hosted): ...
class MeanFieldGuide(iterative.MeanFieldGuide, _Hosted): ...
class PSDGuide(learned.PSDGuide, _Hosted): ...
class LISTAGuide(learned.LISTAGuide, _Hosted): ...
class AmortizedGuide(learned.AmortizedGuide, _Hosted): ...
class AutoencoderGuide(learned.AutoencoderGuide, _Hosted): ...
class LinearProbe(probe.LinearProbe, _Hosted): ...
# fmt: on


__all__ = _public_names(globals(), "models")


def __dir__() -> list[str]:
    return __all__
