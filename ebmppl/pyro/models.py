"""Ready-made models on Pyro."""

from ebmppl.models import boltzmann, lattices, rbm
from ebmppl.pyro.host import HOST

__all__ = ["RBM", "BoltzmannMachine", "Ising", "Potts"]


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
