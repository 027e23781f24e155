"""Ready-made models on NumPyro."""

from ebmppl.models import rbm
from ebmppl.numpyro.host import HOST

__all__ = ["RBM"]


class RBM(rbm.RBM):
    __doc__ = rbm.RBM.__doc__
    host = HOST
