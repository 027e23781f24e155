"""Read a model for one call after another."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ebmppl.arrays import Key, detached, tree_map
from ebmppl.ppl import surveys
from ebmppl.ppl.assembly import Declaration, assemble
from ebmppl.ppl.binding import check_model
from ebmppl.ppl.checks import check_data, check_target, warn_if_untrained
from ebmppl.ppl.data import as_numpy
from ebmppl.ppl.host import Host, Model, Params, default_float
from ebmppl.ppl.recording import Recording
from ebmppl.ppl.roles import Roles, find_roles

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments for a model."""


class Reader:
    """Reads one model, and remembers what is slow to find out and doesn't change.

    With `has_data`, the observed sites are rows of data to be explained. Without, they are fixed.
    """

    def __init__(self, host: Host, model: Model, has_data: bool) -> None:
        check_model(model)
        self.host, self.model, self.has_data = host, model, has_data
        self._roles: dict[Hashable, Roles] = {}
        self._needs_integers = self._has_checked_rows = False

    def record(
        self,
        call: Call,
        params: Params | None = None,
        seed: int | Key | None = 0,
        use_store: bool = True,
    ) -> Recording:
        """Run the model. The fixed default seed gives an unbound param one value everywhere.

        Array arguments arrive as floats, which neither wrap around nor upset torch's matmul. Only
        if the model then fails, as it will if it indexes with one, do they keep their kind.
        """

        def attempt(as_floats: bool) -> Recording:
            args, kwargs = self.as_arrays(call, as_floats)
            with nullcontext() if seed is None else self.host.isolated(seed):
                return Recording(
                    self.host, self.model, args, kwargs, params or {}, {}, use_store
                ).run()

        try:
            return attempt(as_floats=True)
        except Exception as error:
            try:
                recording = attempt(as_floats=False)
            except Exception:
                raise error from error.__cause__
        self._needs_integers = True
        return recording

    def for_part(self, part: Model) -> Reader:
        """A reader, with no data, for a model that runs only some of this one's statements."""
        reader = Reader(self.host, part, has_data=False)
        reader._needs_integers = self._needs_integers
        return reader

    def roles(self, recording: Recording) -> Roles:
        signature = (
            len(recording.arrays),
            tuple((name, site.is_free) for name, site in recording.sites.items()),
            tuple(x[1:] for p in recording.pairings.values() for x in p.operands),
        )
        if signature not in self._roles:
            self._roles[signature] = find_roles(recording, self.has_data)
        return self._roles[signature]

    def assemble(self, recording: Recording) -> Declaration:
        return assemble(recording, self.roles(recording))

    def inspect(self, recording: Recording, first_row: int = 0) -> Declaration:
        """Assemble a recording for use outside `SVI`, checked and cut off from any gradient."""
        check_data(recording, first_row)
        declaration = self.assemble(recording)
        if declaration.row_weight != 1:
            raise ValueError(
                "The model subsamples its plate, which only the stock SVI can honour. Use "
                "ebm.data_plate, or a plate without subsampling; ebm.fit makes its own batches."
            )
        check_target(declaration.target)
        self.check_rows(declaration)
        return replace(declaration, batch=detached(declaration.batch))

    def check_rows(self, declaration: Declaration) -> None:
        if not self._has_checked_rows and surveys.is_surveyable(declaration.target):
            surveys.check_rows_apart(declaration, self.roles(declaration.recording))
            self._has_checked_rows = True

    def read(self, call: Call) -> Declaration:
        """Record and inspect a model that should have been trained by now."""
        declaration = self.inspect(self.record(call))
        warn_if_untrained(declaration.recording)
        if not surveys.is_surveyable(declaration.target):
            return declaration
        return declaration.with_target(surveys.reusable(surveys.with_guesses(declaration)))

    def converted(self, call: Call) -> Call:
        """The arguments as the host's arrays, in the dtypes that the model takes."""
        with self.host.hidden():
            recording = self.record(call)
        return recording.args, recording.kwargs

    def as_arrays(self, call: Call, as_floats: bool = True) -> Call:
        """The same without running the model, which must have been recorded before."""
        return tree_map(lambda x: self._converted(x, as_floats and not self._needs_integers), call)

    def _converted(self, x: Any, as_floats: bool) -> Any:
        ops = self.host.ops
        if not getattr(x, "ndim", 0):
            return x
        if not ops.is_array(x):
            x = as_numpy(x, "An argument of the model")
        if as_floats:
            return ops.asarray(x, default_float(self.host))
        x = ops.asarray(x)
        is_narrow = ops.xp.isdtype(x.dtype, "integral") and x.dtype.itemsize < 4
        return ops.asarray(x, ops.xp.asarray(0)) if is_narrow else x
