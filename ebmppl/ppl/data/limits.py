"""Refuse a result that can't fit in memory, before any work goes into it."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_room(num_bytes: int, what: str, fix: str) -> None:
    if num_bytes > (room := _memory()):
        raise ValueError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, but this machine has "
            f"{room / 1e9:,.1f} GB of memory. {fix}"
        )


def _memory() -> float:
    """The bytes of memory there are, or infinity where the system won't say, as on Windows."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
