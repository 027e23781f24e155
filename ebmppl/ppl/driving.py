"""Take a training run to its end, with a progress bar, checkpoints, and an ear for Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from ebmppl.ppl.checkpoints import Checkpoints
from ebmppl.ppl.epochs import Run


def drive(
    run: Run, folder: Checkpoints | None, after_epoch: Callable[[], object], progress_bar: bool
) -> bool:
    """Returns whether Ctrl-C stopped it."""
    options = {"desc": "fit", "unit": "step", "disable": not (progress_bar and run.team.leads)}
    bar = tqdm(total=run.num_steps, initial=run.step, **options)
    with bar, _deferred_interrupt() as is_interrupted:
        for is_between_epochs in run.stages():
            bar.set_postfix(run.history.latest, refresh=False)
            bar.update(run.step - bar.n)
            if is_between_epochs:
                after_epoch()
            own = is_interrupted(), bool(folder and folder.is_due(is_between_epochs))
            must_stop, is_due = map(any, zip(*run.team.gathered(own), strict=True))
            if folder and (run.is_over or must_stop or is_due):
                folder.write(run)
            if must_stop:
                return True
    return False


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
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
