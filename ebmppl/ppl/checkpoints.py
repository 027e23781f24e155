"""The folder in which `fit` keeps its progress, and its answer to Ctrl-C."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ebmppl import storage
from ebmppl.arrays import Key
from ebmppl.errors import warn
from ebmppl.ppl.epochs import Run
from ebmppl.ppl.host import Host
from ebmppl.ppl.saving import CHECKPOINT

_MAX_SHARE = 0.05
"""Of the time, for writing. Short epochs are skipped to keep to it."""
_MAX_SECONDS = 300
"""Between two writes, within a long epoch."""


class Checkpoints:
    """Reads the folder at once. Nothing is written unless what is there belongs to this run."""

    def __init__(self, host: Host, folder: str | os.PathLike[str]) -> None:
        self._host, self._file = host, Path(folder).expanduser() / CHECKPOINT
        if self._file.parent.is_file():
            raise ValueError(f"checkpoint must be a folder, but {folder} is a file.")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._found = storage.read(self._file, host.ops.exactly) if self._file.exists() else None
        if self._found is not None and "run" not in self._found:
            self._refuse("it holds params alone, from ebm.save")
        self._compare({"host": host.name})
        self._written_at, self._cost = time.perf_counter(), 0.0

    def first_key(self, key: Key) -> Key:
        """That of the run's first start, so that all that `fit` settles beforehand is the same."""
        if self._found is not None:
            key = self._host.ops.restored(key, self._found["first_key"])
        self._first_key = self._host.ops.saved(key)
        return key

    def resume(self, run: Run, settings: dict[str, Any]) -> None:
        """`settings` are those that a run can't change midway."""
        self._settings = {"host": self._host.name, **settings}
        self._compare(settings)
        if (found := self._found) is not None:
            score = run.score(found["params"])
            if not math.isclose(score, found["score"], rel_tol=1e-3, abs_tol=1e-3):
                self._refuse(
                    f"its params scored {found['score']:.4g} a row on its own model and data, but "
                    f"score {score:.4g} on these"
                )
            run.restore(found["params"], found["run"])
        for stale in self._file.parent.glob(f".{CHECKPOINT}.*{storage.PARTIAL_SUFFIX}"):
            stale.unlink()

    def is_due(self, is_between_epochs: bool) -> bool:
        wait = self._cost / _MAX_SHARE if is_between_epochs else _MAX_SECONDS
        return time.perf_counter() - self._written_at >= wait

    def write(self, run: Run) -> None:
        started = time.perf_counter()
        content = {"params": run.params, "score": run.score(run.params), "run": run.saved()}
        try:
            storage.write(
                self._file, content | {"settings": self._settings, "first_key": self._first_key}
            )
        except OSError as error:
            warn(
                f"The checkpoint for step {run.step} could not be written: {error}. Any earlier "
                "one is whole, and training goes on."
            )
        self._written_at = time.perf_counter()
        self._cost = self._written_at - started

    def _compare(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items() if self._found is not None else ():
            assert self._found is not None
            if (theirs := self._found["settings"].get(name)) != value:
                self._refuse(f"it has the {name} {theirs}, and this run has {value}")

    def _refuse(self, why: str) -> None:
        raise ValueError(
            f"{self._file} is not this run's checkpoint: {why}. It is left as it is. Give another "
            "folder; to start from its params, use ebm.with_params(model, ebm.load(...))."
        )


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether Ctrl-C was pressed. Only a second press raises at once.

    On Pyro a step changes its state in place, so one that was cut off couldn't be saved.
    """
    presses: list[int] = []

    def note(number: int, frame: Any) -> None:
        if presses:
            raise KeyboardInterrupt
        presses.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(presses)
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
