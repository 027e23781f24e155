"""What a kernel needs in order to run in the worker processes of Pyro's `MCMC`.

Pyro seeds each worker from `torch.initial_seed()`, which is the same at every run, so a second
run would repeat the first draw for draw. Here the parent's generator supplies a fresh number
whenever a kernel is handed to a worker.
"""

from __future__ import annotations

import multiprocessing
import os
import weakref
from typing import Any

import torch

from ebmppl.arrays import Key, torch_backend
from ebmppl.moved import HasMovedFields

_SEEDS: weakref.WeakSet[WorkerSeed] = weakref.WeakSet()


class WorkerSeed(HasMovedFields):
    """A source of keys that differ from run to run, even in Pyro's worker processes."""

    def __init__(self) -> None:
        self._home, self.salt = os.getpid(), 0
        _SEEDS.add(self)

    def enter_run(self) -> Key:
        """The key for a run in this process."""
        if os.getpid() == self._home:
            return torch_backend.key(None)
        # After a fork, a matmul would wait forever on the parent's thread pool.
        torch.set_num_threads(1)
        return torch_backend.key(_draw() ^ self.salt)

    def __getstate__(self) -> dict[str, Any]:
        is_for_worker = multiprocessing.context.get_spawning_popen() is not None
        return {"_home": self._home, "salt": _draw()} if is_for_worker else {"salt": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_home": os.getpid(), **state})
        _SEEDS.add(self)


def _draw() -> int:
    return int(torch.randint(2**62, ()))


def _salt_before_fork() -> None:
    if seeds := list(_SEEDS):
        salt = _draw()
        for seed in seeds:
            seed.salt = salt


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_salt_before_fork)
