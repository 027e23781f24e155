"""Ready-made models on Pyro."""

from ebmppl.models import rbm
from ebmppl.pyro.host import HOST

__all__ = ["RBM"]


class RBM(rbm.RBM):
    __doc__ = rbm.RBM.__doc__
    host = HOST
