"""What `fit` keeps in its checkpoint, and how it tells its own from another run's."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from ebmppl.arrays import Key, ProcessGroup, to_numpy, tree_leaves
from ebmppl.errors import quoted, warn
from ebmppl.ppl.data.columns import are_strings
from ebmppl.ppl.data.conversion import as_call
from ebmppl.ppl.data.sources import Source
from ebmppl.ppl.host.protocol import Host, Params
from ebmppl.ppl.language.checkpoint_folder import CheckpointFolder, first_difference, seed_setting
from ebmppl.ppl.language.identity import Identity
from ebmppl.ppl.language.saving import bound_params, described
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training.batches import TrainingData
from ebmppl.ppl.training.preparation import Start
from ebmppl.ppl.training.run import Run
from ebmppl.storage import VERSION, Digest, digest, rounded

_UNSET_IN_OLDER_RUNS = dict.fromkeys(
    ["penalty", "penalty on codes", "order of rows", "missing units"]
)


class Checkpoints:
    """The checkpoints of a run. Nothing is written unless what is there belongs to this run."""

    def __init__(
        self, host: Host, folder: CheckpointFolder, processes: ProcessGroup, seed: Any
    ) -> None:
        self._host, self._folder, self._found = host, folder, folder.found
        self.is_due = folder.is_due
        if self._found is not None and "run" not in self._found:
            self._refuse("fit didn't write it")
        processes.check_same(checkpoint=self._found and self._found["run"]["step"])
        self._first_version = VERSION if self._found is None else self._found.get("began_in", 1)
        self._settings = {"host": host.name, "workers": processes.size}
        self._compare(self._settings)
        # Version 1 knew only Python's own integers, and has None for any other seed.
        is_old = self._found is not None and "began_in" not in self._found
        known = seed_setting(host.ops, None if is_old and not isinstance(seed, int) else seed)
        self._seed, self._old_seed = processes.agreed((seed_setting(host.ops, seed), known))

    @property
    def predates_jumps(self) -> bool:
        """Whether the run began under 0.1.0's defaults, under which it then goes on."""
        return self._first_version == 1

    def first_key(self, key: Key) -> Key:
        """The key of the run's first start, so that `fit` prepares the run the same way again."""
        if self._found is not None:
            key = self._host.ops.restored(key, self._found["first_key"])
        self._first_key = self._host.ops.saved(key)
        return key

    def resume(
        self,
        run: Run,
        reader: ModelReader,
        start: Start,
        data: TrainingData,
        settings: dict[str, Any],
        guide: Any,
    ) -> None:
        """Restore `run` from the checkpoint if there is one, and refuse one from another run.

        `settings` are those that a run can't change midway.
        """
        self._identity, self._columns = Identity.of(reader.model, guide), start.columns
        self._settings |= {"columns": described({}, start.columns, None)["columns"], **settings}
        self._settings |= {"data": _rows_digest(data.source), "seed": self._old_seed}
        self._settings["held-out rows"] = data.valid and _rows_digest(data.valid)
        if self._first_version == 1:  # it kept only the labels that are strings
            columns = start.columns.items()
            self._settings["columns"] = {k: x for k, x in columns if are_strings(x)}
        self._compare(self._settings)
        self._settings["seed"] = self._seed
        self._start = _start_of(reader, start)
        if (found := self._found) is None:
            return
        self._check_model(found)
        self._check_start(found)
        # The rows that are scored differ from one start to the next unless the data are steady.
        score = run.score(found["params"])
        is_close = math.isclose(score, found["score"], rel_tol=1e-3, abs_tol=1e-3)
        if data.source.is_steady and not is_close:
            self._refuse(
                f"its params scored {found['score']:.4g} a row on its own model and data, but "
                f"score {score:.4g} on these"
            )
        run.restore(self._host.ops.placed(found["params"]), found["run"])

    def write(self, run: Run) -> None:
        """Write the run's progress. Every process must call this."""
        known: dict[str, Any] = {
            "settings": self._settings,
            "start": self._start,
            "first_key": self._first_key,
        }
        known["began_in"] = self._first_version
        self._folder.write(
            run.step,
            lambda: (
                described(run.params, self._columns, self._identity)
                | {"score": run.score(run.params), "run": run.saved(), **known}
            ),
        )

    def _compare(self, settings: dict[str, Any]) -> None:
        stored = self._found and _UNSET_IN_OLDER_RUNS | self._found["settings"]
        if stored and (why := first_difference(stored, settings)):
            self._refuse(why)

    def _check_model(self, found: dict[str, Any]) -> None:
        """Refuse another ready-made model. A function may have been renamed, so its score tells."""
        stored = found.get("model") and Identity(**found["model"])
        if stored and stored.settings is not None and stored.contradicts(self._identity):
            self._refuse(f"it has the model {stored}, and this run has {self._identity}")

    def _check_start(self, found: dict[str, Any]) -> None:
        """Refuse other bound params than the run began or ended with, and warn of declared ones.

        Those may be a network's, which come out differently whenever a script is run.
        """
        own, self._start = self._start, found.get("start", self._start)
        latest = {name: digest(found["params"].get(name)) for name in own["bound"]}
        if latest and own["bound"] == latest:
            return
        if own["bound"] != self._start["bound"]:
            self._refuse("it started from other params than this run's model has bound")
        stored = self._start["declared"]
        if other := [n for n, x in own["declared"].items() if not np.allclose(x, stored[n], 1e-4)]:
            warn(
                f"The run in {self._folder.file} started from other values of {quoted(other)} than "
                "the model now declares. It goes on from where it was. To start afresh, give "
                "another folder; if those values are random, seed them."
            )

    def _refuse(self, why: str) -> NoReturn:
        raise ValueError(
            f"{self._folder.file} is not this run's checkpoint: {why}. It is left as it is. Give "
            "another folder; to start from its params, use ebm.with_params(model, ebm.load(...))."
        )


def _start_of(reader: ModelReader, start: Start) -> dict[str, Any]:
    """What identifies the values that the caller gave the model's params.

    Declared ones may have been computed, and rounded differently on another machine.
    """
    bound = bound_params(reader.model)
    trace = reader.trace_call(as_call(start.probe[:2]), use_store=False)
    values: Params = trace.values_of_params
    return {
        "bound": {name: digest(x) for name, x in values.items() if name in bound},
        "declared": {name: _sizes(x) for name, x in values.items() if name not in bound},
    }


def _sizes(param: Any) -> list[float]:
    """The mean of a param's positive and of its negative parts."""
    x = np.concatenate([np.ravel(to_numpy(leaf)) for leaf in tree_leaves(param)] + [[0.0]])
    return [float(x.clip(min=0).mean()), float(x.clip(max=0).mean())]


def _rows_digest(source: Source) -> Digest | None:
    """What identifies all of the rows: in their order if they keep one, and None if they change."""

    def row_sums(blocks: Iterable[tuple[int, Any]]) -> Iterable[np.ndarray]:
        for _, block in blocks:
            rows = np.hstack([rounded(x).reshape(len(x), -1) for x in tree_leaves(block)])
            yield np.array([zlib.crc32(row) for row in np.ascontiguousarray(rows)])

    def one_pass() -> Digest:
        sums = np.concatenate(list(row_sums(source.blocks())))
        return digest((sums if source.is_steady else np.sort(sums)).view(np.uint16))

    first = one_pass()
    return first if source.is_steady or first == one_pass() else None
