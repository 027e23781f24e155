"""What to advise when a kernel doesn't mix. Most kernels can be tempered, but not all."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

_BY_STATISTIC = {
    "acceptance_exchange": (
        "Raise num_warmup, in which the proposals tune themselves. If the model is small, run the "
        "host's NUTS on ebm.normalized(model). If it is symmetric, as under a swap of hidden "
        "units, break the symmetry in the prior."
    ),
    "beta": "Raise num_temperatures, num_warmup and num_samples.",
    "jump_rate": (
        "Raise the num_temperatures of ModeJumps, or use "
        "ebm.ParallelTempering(ebm.BlockGibbs(model))."
    ),
    "fast_weight": "Use ebm.ParallelTempering(ebm.BlockGibbs(model)).",
    "untested_rejection": "Use ebm.ParallelTempering(ebm.BlockGibbs(model)).",
    "acceptance_mala": "Raise thinning, or use ebm.ParallelTempering(ebm.BlockGibbs(model)).",
    "denoising_change": "Train the auto-encoder with more corruption, or raise jacobian_noise.",
}
"""The advice for each kernel that can't be wrapped, by a statistic that only it reports."""
_FOR_A_HOSTS_KERNEL = "Raise the warm-up, or reparametrize the model so that it has one mode."


def cure(draws: Any, statistics: Collection[str]) -> str:
    """The advice for the kernel that made `draws`, and that reported these `statistics`."""
    kernel = getattr(draws, "kernel", None) or getattr(draws, "sampler", None)
    if type(kernel).__module__.split(".")[0] in ("pyro", "numpyro"):
        return _FOR_A_HOSTS_KERNEL
    own = (advice for name, advice in _BY_STATISTIC.items() if name in statistics)
    return next(own, "Wrap the kernel: ebm.ParallelTempering(kernel).")
