"""Ready-made models on Pyro."""

from ebmppl.models import (
    belief,
    boltzmann,
    convolutional,
    covariance,
    dbm,
    feedforward,
    lattices,
    linear,
    rbm,
    sparse,
    spike_slab,
)
from ebmppl.pyro.host import HOST

__all__ = [
    "DBM",
    "DBN",
    "ICA",
    "RBM",
    "BoltzmannMachine",
    "Classifier",
    "ConvolutionalDBN",
    "ConvolutionalRBM",
    "ConvolutionalSparseCoding",
    "ConvolutionalSpikeSlabRBM",
    "Decoder",
    "FactorAnalysis",
    "GaussianRBM",
    "Ising",
    "MeanCovarianceRBM",
    "MeanProductOfT",
    "Potts",
    "ProbabilisticPCA",
    "SigmoidBeliefNet",
    "SparseCoding",
    "SpikeSlabRBM",
    "SpikeSlabSparseCoding",
]


def __dir__() -> list[str]:
    return __all__


class RBM(rbm.RBM):
    __doc__ = rbm.RBM.__doc__
    _host = HOST


class BoltzmannMachine(boltzmann.BoltzmannMachine):
    __doc__ = boltzmann.BoltzmannMachine.__doc__
    _host = HOST


class Ising(lattices.Ising):
    __doc__ = lattices.Ising.__doc__
    _host = HOST


class Potts(lattices.Potts):
    __doc__ = lattices.Potts.__doc__
    _host = HOST


class SparseCoding(sparse.SparseCoding):
    __doc__ = sparse.SparseCoding.__doc__
    _host = HOST


class SpikeSlabSparseCoding(sparse.SpikeSlabSparseCoding):
    __doc__ = sparse.SpikeSlabSparseCoding.__doc__
    _host = HOST


class ProbabilisticPCA(linear.ProbabilisticPCA):
    __doc__ = linear.ProbabilisticPCA.__doc__
    _host = HOST


class FactorAnalysis(linear.FactorAnalysis):
    __doc__ = linear.FactorAnalysis.__doc__
    _host = HOST


class ICA(linear.ICA):
    __doc__ = linear.ICA.__doc__
    _host = HOST


class SigmoidBeliefNet(belief.SigmoidBeliefNet):
    __doc__ = belief.SigmoidBeliefNet.__doc__
    _host = HOST


class DBM(dbm.DBM):
    __doc__ = dbm.DBM.__doc__
    _host = HOST


class DBN(belief.DBN):
    __doc__ = belief.DBN.__doc__
    _host = HOST


class ConvolutionalRBM(convolutional.ConvolutionalRBM):
    __doc__ = convolutional.ConvolutionalRBM.__doc__
    _host = HOST


class ConvolutionalDBN(convolutional.ConvolutionalDBN):
    __doc__ = convolutional.ConvolutionalDBN.__doc__
    _host = HOST


class ConvolutionalSparseCoding(convolutional.ConvolutionalSparseCoding):
    __doc__ = convolutional.ConvolutionalSparseCoding.__doc__
    _host = HOST


class Decoder(feedforward.Decoder):
    __doc__ = feedforward.Decoder.__doc__
    _host = HOST


class Classifier(feedforward.Classifier):
    __doc__ = feedforward.Classifier.__doc__
    _host = HOST


class GaussianRBM(rbm.GaussianRBM):
    __doc__ = rbm.GaussianRBM.__doc__
    _host = HOST


class SpikeSlabRBM(spike_slab.SpikeSlabRBM):
    __doc__ = spike_slab.SpikeSlabRBM.__doc__
    _host = HOST


class ConvolutionalSpikeSlabRBM(spike_slab.ConvolutionalSpikeSlabRBM):
    __doc__ = spike_slab.ConvolutionalSpikeSlabRBM.__doc__
    _host = HOST


class MeanCovarianceRBM(covariance.MeanCovarianceRBM):
    __doc__ = covariance.MeanCovarianceRBM.__doc__
    _host = HOST


class MeanProductOfT(covariance.MeanProductOfT):
    __doc__ = covariance.MeanProductOfT.__doc__
    _host = HOST
