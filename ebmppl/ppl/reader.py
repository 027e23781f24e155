"""Read a model for one call after another."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ebmppl.arrays import Key, Shape, detached, tree_map
from ebmppl.ppl import surveys
from ebmppl.ppl.assembly import Declaration, assemble
from ebmppl.ppl.binding import check_model
from ebmppl.ppl.checks import check_data, check_target, warn_if_untrained
from ebmppl.ppl.columns import names_of
from ebmppl.ppl.data import Call, arguments, as_numpy, with_arguments
from ebmppl.ppl.host import Host, Model, Params, default_float
from ebmppl.ppl.pins import pinned_sites
from ebmppl.ppl.recording import Recording, ShapeError
from ebmppl.ppl.roles import Roles, find_roles
from ebmppl.ppl.sources import Dataset


class Reader:
    """Reads one model, and remembers what is slow to find out and doesn't change.

    With `has_data`, the observed sites are rows of data to be explained. Without, they are fixed.
    A site that `inspect` has once seen with gaps or pinned units keeps a mask for them, so that a
    compiled step, which can't look at values, has one form for all batches.
    """

    def __init__(self, host: Host, model: Model, has_data: bool, allows_gaps: bool = False) -> None:
        check_model(model)
        self.host, self.model, self.has_data, self.allows_gaps = host, model, has_data, allows_gaps
        self.gappy: set[str] = set()
        self.pinned: set[str] | None = None
        self._image_shapes: set[Shape] = set()
        self._roles: dict[Hashable, Roles] = {}
        self._needs_integers = self._has_checked_rows = False
        self._is_unvalidated = allows_gaps

    def record(
        self,
        call: Call,
        params: Params | None = None,
        seed: int | Key | None = 0,
        use_store: bool = True,
    ) -> Recording:
        """Run the model. The fixed default seed gives an unbound param one value everywhere.

        Tables are put in the order of the columns that the params were learned from.
        """
        recording = self._fitted(call, params or {}, seed, use_store)
        given = arguments(call) if recording.columns else {}
        found = {k: names for k, x in given.items() if (names := names_of(x))}
        if (expected := recording.expected_columns(found)) == found:
            return recording
        tables = {k: Dataset.of(given[k]).in_order({0: expected[k]}, "data")[:] for k in found}
        call = with_arguments(call[0], tables), with_arguments(call[1], tables)
        return self._fitted(call, params or {}, seed, use_store)

    def _fitted(
        self, call: Call, params: Params, seed: int | Key | None, use_store: bool
    ) -> Recording:
        """Array arguments arrive as floats, which neither wrap around nor upset torch's matmul.

        Only if the model then fails, as it will if it indexes with one, do they keep their kind.
        Images are flattened for a site that needs it.
        """

        def attempt(as_floats: bool) -> Recording:
            args, kwargs = self.as_arrays(call, as_floats)
            with (
                nullcontext() if seed is None else self.host.isolated(seed),
                self.host.unvalidated() if self._is_unvalidated else nullcontext(),
            ):
                return Recording(self.host, self.model, args, kwargs, params, {}, use_store).run()

        try:
            return attempt(as_floats=True)
        except Exception as error:
            if isinstance(error, ShapeError) and error.flattens not in (None, *self._image_shapes):
                self._image_shapes.add(error.flattens or ())
                return self._fitted(call, params, seed, use_store)
            if "invalid logits" in str(error) and not self._is_unvalidated:
                self._is_unvalidated = True  # NumPyro refuses infinite ones, as well as NaN
                if pinned_sites(recording := self._fitted(call, params, seed, use_store)):
                    return recording
                self._is_unvalidated = False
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
        if self.pinned is None:
            self.pinned = pinned_sites(recording)
        return assemble(recording, self.roles(recording), self.gappy, self.pinned)

    def check(self, recording: Recording, first_row: int = 0) -> None:
        """Refuse unfit data, and note the sites that need a mask."""
        self.gappy |= check_data(recording, first_row, self.allows_gaps)
        self.pinned = (self.pinned or set()) | pinned_sites(recording)

    def inspect(self, recording: Recording, first_row: int = 0) -> Declaration:
        """Assemble a recording for use outside `SVI`, checked and cut off from any gradient."""
        self.check(recording, first_row)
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
        if tuple(x.shape[1:]) in self._image_shapes:
            x = x.reshape((len(x), -1))
        x = ops.placed(x)
        if as_floats:
            return ops.asarray(x, default_float(self.host))
        x = ops.asarray(x)
        is_narrow = ops.xp.isdtype(x.dtype, "integral") and x.dtype.itemsize < 4
        return ops.asarray(x, ops.xp.asarray(0)) if is_narrow else x
