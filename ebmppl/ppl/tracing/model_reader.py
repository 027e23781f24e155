"""Read a model for one call after another."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ebmppl.arrays import Key, Shape, detached, tree_leaves, tree_map
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.data.columns import names_of
from ebmppl.ppl.data.conversion import Call, arguments, as_numpy, with_arguments
from ebmppl.ppl.data.sources import Dataset
from ebmppl.ppl.host.protocol import Host, Model, Params, check_model, default_float
from ebmppl.ppl.tracing import surveys
from ebmppl.ppl.tracing.assembly import TracedModel, assemble
from ebmppl.ppl.tracing.checks import check_data, check_target, warn_if_untrained
from ebmppl.ppl.tracing.pins import pinned_sites
from ebmppl.ppl.tracing.roles import Roles, find_roles
from ebmppl.ppl.tracing.trace import ModelTrace, ShapeError


class ModelReader(HasMovedFields):
    """The reader of one model, which remembers what is slow to find out and doesn't change.

    With `has_data`, the observed sites are rows of data to be explained. Without, they are fixed. A
    site that `inspect` has once seen with missing values or pinned units keeps a mask for them, so
    that a compiled step, which can't look at values, has one form for all batches.
    """

    def __init__(
        self, host: Host, model: Model, has_data: bool, allows_missing: bool = False
    ) -> None:
        check_model(model)
        self.host, self.model, self.has_data, self.allows_missing = (
            host,
            model,
            has_data,
            allows_missing,
        )
        self.incomplete: set[str] = set()
        self.pinned: set[str] | None = None
        self._image_shapes: set[Shape] = set()
        self._roles: dict[Hashable, Roles] = {}
        self.needs_integers = self._has_checked_rows = False

    def trace_call(
        self,
        call: Call,
        params: Params | None = None,
        seed: int | Key | None = 0,
        use_store: bool = True,
    ) -> ModelTrace:
        """Run the model, and return its trace.

        The fixed default seed gives an unbound param one value everywhere.

        Tables are put in the order of the columns that the params were learned from.
        """
        trace = self._fitted(call, params or {}, seed, use_store)
        given = arguments(call) if trace.columns else {}
        found = {k: names for k, x in given.items() if (names := names_of(x))}
        if (expected := trace.expected_columns(found)) == found:
            return trace
        tables = {k: Dataset.of(given[k]).in_order({0: expected[k]}, "data")[:] for k in found}
        call = with_arguments(call[0], tables), with_arguments(call[1], tables)
        return self._fitted(call, params or {}, seed, use_store)

    def _fitted(
        self, call: Call, params: Params, seed: int | Key | None, use_store: bool
    ) -> ModelTrace:
        """Run the model on arguments in the form that it takes.

        Arrays arrive as floats, which neither wrap around nor upset torch's matmul. They keep their
        own dtypes only for a model that refuses floats, as one does that indexes with an argument.
        Images are flattened once a site has reported that it needs that.
        """

        def run(call: Call) -> ModelTrace:
            with (
                nullcontext() if seed is None else self.host.isolated(seed),
                self.host.unvalidated() if self.allows_missing else nullcontext(),
            ):
                return ModelTrace(self.host, self.model, *call, params, {}, use_store).run()

        floats = self.as_arrays(call)
        try:
            return run(floats)
        except Exception as error:
            if isinstance(error, ShapeError) and error.flattens not in (None, *self._image_shapes):
                self._image_shapes.add(error.flattens or ())
                return self._fitted(call, params, seed, use_store)
            if _dtypes(own := self.as_arrays(call, as_floats=False)) == _dtypes(floats):
                raise
            try:
                trace = run(own)
            except Exception:  # then the dtypes were not the cause
                raise error from error.__cause__
        self.needs_integers = True
        return trace

    def for_part(self, part: Model) -> ModelReader:
        """A reader, with no data, for a model that runs only some of this one's statements."""
        reader = ModelReader(self.host, part, has_data=False)
        reader.needs_integers = self.needs_integers
        return reader

    def roles(self, trace: ModelTrace) -> Roles:
        """The roles of a trace's sites, which are found once for each structure of trace."""
        signature = (
            len(trace.arrays),
            tuple((name, site.is_free) for name, site in trace.sites.items()),
            tuple(x[1:] for c in trace.couplings.values() for x in c.operands),
        )
        if signature not in self._roles:
            self._roles[signature] = find_roles(trace, self.has_data)
        return self._roles[signature]

    def assemble(self, trace: ModelTrace) -> TracedModel:
        """Assemble a trace without checking its values, as a compiled step must."""
        if self.pinned is None:
            self.pinned = pinned_sites(trace)
        return assemble(trace, self.roles(trace), self.incomplete, self.pinned)

    def check(self, trace: ModelTrace, first_row: int = 0) -> None:
        """Refuse unfit data, and note the sites that need a mask."""
        self.incomplete |= check_data(trace, first_row, self.allows_missing)
        self.pinned = (self.pinned or set()) | pinned_sites(trace)

    def inspect(self, trace: ModelTrace, first_row: int = 0) -> TracedModel:
        """Assemble a trace for use outside `SVI`, checked and cut off from any gradient."""
        self.check(trace, first_row)
        traced = self.assemble(trace)
        if traced.row_weight != 1:
            raise ValueError(
                "The model subsamples its plate, which only the stock SVI can honour. Use "
                "ebm.data_plate, or a plate without subsampling; ebm.fit makes its own batches."
            )
        check_target(traced.target)
        self.check_rows(traced)
        return replace(traced, batch=detached(traced.batch))

    def check_rows(self, traced: TracedModel) -> None:
        """Refuse a remainder that ties rows together. It is tried once, when values allow."""
        if not self._has_checked_rows and surveys.is_surveyable(traced.target):
            surveys.check_rows_apart(traced, self.roles(traced.trace))
            self._has_checked_rows = True

    def read(self, call: Call) -> TracedModel:
        """Trace and inspect a model that should have been trained by now."""
        traced = self.inspect(self.trace_call(call))
        warn_if_untrained(traced.trace)
        if not surveys.is_surveyable(traced.target):
            return traced
        return traced.with_target(surveys.reusable(surveys.with_guesses(traced)))

    def converted(self, call: Call) -> Call:
        """The arguments as the host's arrays, in the dtypes that the model takes."""
        with self.host.hidden():
            trace = self.trace_call(call)
        return trace.args, trace.kwargs

    def as_arrays(self, call: Call, as_floats: bool = True) -> Call:
        """Convert the arguments without running the model, which must have been traced before."""
        return tree_map(lambda x: self._converted(x, as_floats and not self.needs_integers), call)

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


def _dtypes(call: Call) -> list[Any]:
    return [getattr(x, "dtype", None) for x in tree_leaves(call)]
