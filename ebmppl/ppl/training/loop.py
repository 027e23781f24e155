"""Take a training run to its end, with a progress bar, checkpoints and a clean stop on Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from ebmppl.errors import FitInterrupted
from ebmppl.ppl.training.checkpoints import Checkpoints
from ebmppl.ppl.training.result import FitResult
from ebmppl.ppl.training.run import Run


def run_to_end(
    run: Run,
    folder: Checkpoints | None,
    callback: Callable[[int, FitResult], object] | None,
    progress_bar: bool,
) -> FitResult:
    options = {"desc": "fit", "unit": "step", "disable": not (progress_bar and run.processes.leads)}
    bar = tqdm(total=run.num_steps, initial=run.step, **options)
    with bar, _deferred_interrupt() as is_interrupted:
        for is_between_epochs in run.stages():
            bar.set_postfix(run.history.latest, refresh=False)
            bar.update(run.step - bar.n)
            if is_between_epochs and callback is not None:
                callback(run.epochs_done, run.result(run.params))
            own = is_interrupted(), bool(folder and folder.is_due(is_between_epochs))
            must_stop, is_due = map(any, zip(*run.processes.gathered(own), strict=True))
            if folder and (run.is_over or must_stop or is_due):
                folder.write(run)
            if must_stop:
                message = (
                    f"Stopped after step {run.step}. This error's .result holds the work done."
                )
                raise FitInterrupted(message, run.result(run.params))
    return run.finish()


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
