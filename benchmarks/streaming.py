"""Time and peak memory at ten times the rows, for data that are read a part at a time."""

from __future__ import annotations

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import common
import numpy as np

WIDTH, BLOCK, SIZES = 784, 1000, (30_000, 300_000)


@dataclass(frozen=True)
class Batches:
    num_rows: int

    def __iter__(self) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        for _ in range(self.num_rows // BLOCK):
            yield (rng.random((BLOCK, WIDTH), np.float32) < 0.2).astype(np.float32)


def heap_megabytes() -> float:
    """The size of this process's heap in MB, on Linux.

    The pages of a mapped file are left out, since the system drops them at will.
    """
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000


def job(host: str, data: Batches | Path) -> tuple[float, ...]:
    """Measure the seconds of each call, and the peak of the heap. Run it in a fresh process."""
    ebm, peak, times = common.host(host), [0.0], [0.0]
    rows = np.load(data, mmap_mode="r") if isinstance(data, Path) else data

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], heap_megabytes())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    times[0] = time.perf_counter()
    model = ebm.fit(ebm.models.RBM(WIDTH, 8), rows, num_epochs=1, progress_bar=False).model
    for score in (ebm.encode, ebm.log_likelihood):
        times.append(time.perf_counter())
        score(model, rows)
    return *np.diff([*times, time.perf_counter()]), peak[0]


def table(folder: Path) -> Iterator[tuple[object, ...]]:
    for size in SIZES:
        file = folder / f"{size}.npy"
        rows = np.lib.format.open_memmap(file, "w+", np.float32, (size, WIDTH))
        for i, block in enumerate(Batches(size)):
            rows[i * BLOCK : (i + 1) * BLOCK] = block
        rows.flush()
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for host in common.HOSTS:
            for kind in ("memory map", "iterable"):
                for size in SIZES:
                    data = Batches(size) if kind == "iterable" else folder / f"{size}.npy"
                    *seconds, peak = pool.submit(job, host, data).result()
                    yield host, kind, f"{size:,}", *(f"{x:.1f}" for x in seconds), f"{peak:.0f}"


def main() -> None:
    common.parser(__doc__, needs_data=False).parse_args()
    header = ["Host", "Data", "Rows", "`fit`, s", "`encode`, s", "`log_likelihood`, s", "Peak, MB"]
    with tempfile.TemporaryDirectory() as folder:
        common.print_table(header, table(Path(folder)))


if __name__ == "__main__":
    main()
