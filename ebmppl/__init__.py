"""Energy-based models for Pyro and NumPyro.

Declare, train and sample with `ebmppl.numpyro` or `ebmppl.pyro`. This module holds what the two
share, and imports neither JAX nor torch.
"""

from ebmppl import datasets, plots
from ebmppl.diagnostics.comparison import compare_runs
from ebmppl.diagnostics.conversion import to_arviz
from ebmppl.diagnostics.fit_report import FitReport
from ebmppl.diagnostics.problems import Problem
from ebmppl.diagnostics.report import Report, diagnose
from ebmppl.diagnostics.thermodynamics import thermodynamics
from ebmppl.errors import DivergenceError, EbmpplWarning, FitInterrupted, Interrupted
from ebmppl.kernels.custom import Transition
from ebmppl.moved import answer_to_old_names
from ebmppl.partition.estimate import Estimate
from ebmppl.posteriors.ranking import Modes
from ebmppl.ppl.stacking.pretraining import Stack
from ebmppl.ppl.training.result import FitResult

answer_to_old_names()

__version__ = "0.2.0"

__all__ = [
    "DivergenceError",
    "EbmpplWarning",
    "Estimate",
    "FitInterrupted",
    "FitReport",
    "FitResult",
    "Interrupted",
    "Modes",
    "Problem",
    "Report",
    "Stack",
    "Transition",
    "compare_runs",
    "datasets",
    "diagnose",
    "plots",
    "thermodynamics",
    "to_arviz",
]


def __dir__() -> list[str]:
    return __all__
