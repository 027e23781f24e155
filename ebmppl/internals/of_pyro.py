"""What ebmppl needs from Pyro and torch that they don't make public."""

from __future__ import annotations

import copy
import inspect
from types import FrameType
from typing import Any

VALIDATION_CHECK = "_is_all_true"
"""The name of the tensor method with which a distribution tests its arguments."""


def mask_of(masked: Any) -> Any:
    """The mask of a `MaskedDistribution`."""
    return masked._mask


def is_left_by_do(message: Any) -> bool:
    """Whether a message is the unused copy of a site that `do` leaves behind."""
    return "_intervener_id" in message


def is_deterministic(message: Any) -> bool:
    """Whether a sample message comes from `pyro.deterministic`."""
    return "_deterministic" in message["infer"]


def has_logits(distribution: Any) -> bool:
    """Whether a distribution holds logits already, and needn't compute them from `probs`."""
    return "logits" in vars(getattr(distribution, "_categorical", distribution))


def with_batch_shape(distribution: Any, batch_shape: Any) -> Any:
    """A shallow copy of a distribution, which claims another batch shape."""
    expanded = copy.copy(distribution)
    expanded._batch_shape = batch_shape
    return expanded


def is_under_svi() -> bool:
    """Whether `SVI` is on the call stack. No handler marks its `evaluate_loss`."""
    from pyro.infer import SVI

    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code not in (SVI.step.__code__, SVI.evaluate_loss.__code__):
        frame = frame.f_back
    return frame is not None


def call_of(mcmc: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments in the last run of an `MCMC`."""
    return mcmc._args, mcmc._kwargs


def chain_diagnostics(mcmc: Any) -> list[dict[str, Any]] | None:
    """What the kernel reported for each chain, or None before any run.

    The public `diagnostics` would first take an ESS of every unit.
    """
    return None if mcmc._samples is None else mcmc._diagnostics


def version_of(tensor: Any) -> int:
    """A count that rises whenever a tensor is written in place."""
    return tensor._version


def standard_gamma(concentration: Any, generator: Any) -> Any:
    """Gamma draws of rate 1. The public distribution takes no generator."""
    import torch

    return torch._standard_gamma(concentration, generator=generator)


def copy_all(into: list[Any], tensors: list[Any]) -> None:
    """Copy several tensors in one launch."""
    import torch

    torch._foreach_copy_(into, tensors)
