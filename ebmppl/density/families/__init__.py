"""Unit families, one a file. Every file here is imported, so a new one needs no line elsewhere.

Code outside this folder asks a layer's family what it can do, and never which family it is. It
names one only to build something of that family: a Gaussian factor, say, or a ready-made model.
"""

import importlib
import pkgutil

from ebmppl.density.families.base import (
    BY_DISTRIBUTION,
    Family,
    Increment,
    Moments,
    plus,
)
from ebmppl.density.families.finite import Finite, Linear, choice

__all__ = [
    "BY_DISTRIBUTION",
    "Family",
    "Finite",
    "Increment",
    "Linear",
    "Moments",
    "choice",
    "plus",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
