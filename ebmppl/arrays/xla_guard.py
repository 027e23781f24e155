"""Keep clear of a miscompilation in jaxlib 0.10.2.

On the CPU, that release fuses a broadcast with a sum into a YNNPACK kernel that, for some sizes,
silently gives wrong numbers. The `numpyro` extra excludes it; this covers other installs.
"""

from __future__ import annotations

import os

import jaxlib.version

from ebmppl.errors import warn
from ebmppl.internals import of_numpyro

_OPTION = "--xla_cpu_experimental_ynn_fusion_type"


def avoid_wrong_sums() -> None:
    """Switch off the faulty fusion under jaxlib 0.10.2, or warn if it is too late to."""
    flags = os.environ.get("XLA_FLAGS", "")
    if jaxlib.version.__version__ != "0.10.2" or _OPTION in flags:
        return
    if of_numpyro.has_jax_started():
        warn(
            "jaxlib 0.10.2 computes some sums wrongly on the CPU, and JAX has already started, so "
            "the fault can't be switched off. Install another version of JAX, or import "
            "ebmppl.numpyro before making any array."
        )
    else:
        os.environ["XLA_FLAGS"] = f"{flags} {_OPTION}=-reduce".strip()
