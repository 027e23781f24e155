"""Ready-made models on Pyro."""

from ebmppl.models import belief, boltzmann, lattices, linear, rbm, sparse
from ebmppl.pyro.host import HOST

__all__ = [
    "ICA",
    "RBM",
    "BoltzmannMachine",
    "FactorAnalysis",
    "Ising",
    "Potts",
    "ProbabilisticPCA",
    "SigmoidBeliefNet",
    "SparseCoding",
    "SpikeSlabSparseCoding",
]


class RBM(rbm.RBM):
    __doc__ = rbm.RBM.__doc__
    host = HOST


class BoltzmannMachine(boltzmann.BoltzmannMachine):
    __doc__ = boltzmann.BoltzmannMachine.__doc__
    host = HOST


class Ising(lattices.Ising):
    __doc__ = lattices.Ising.__doc__
    host = HOST


class Potts(lattices.Potts):
    __doc__ = lattices.Potts.__doc__
    host = HOST


class SparseCoding(sparse.SparseCoding):
    __doc__ = sparse.SparseCoding.__doc__
    host = HOST


class SpikeSlabSparseCoding(sparse.SpikeSlabSparseCoding):
    __doc__ = sparse.SpikeSlabSparseCoding.__doc__
    host = HOST


class ProbabilisticPCA(linear.ProbabilisticPCA):
    __doc__ = linear.ProbabilisticPCA.__doc__
    host = HOST


class FactorAnalysis(linear.FactorAnalysis):
    __doc__ = linear.FactorAnalysis.__doc__
    host = HOST


class ICA(linear.ICA):
    __doc__ = linear.ICA.__doc__
    host = HOST


class SigmoidBeliefNet(belief.SigmoidBeliefNet):
    __doc__ = belief.SigmoidBeliefNet.__doc__
    host = HOST
