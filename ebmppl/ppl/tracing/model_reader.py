"""Read a model for one call after another."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ebmppl.arrays import Key, Shape, detached, tree_leaves, tree_map
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.data.columns import names_of
from ebmppl.ppl.data.containers import labels_along
from ebmppl.ppl.data.conversion import (
    Argument,
    Call,
    arguments,
    as_native,
    as_numpy,
    in_order,
    is_array_like,
    is_native,
    row_orders,
    with_arguments,
)
from ebmppl.ppl.host.protocol import Host, Model, Params, StateWatch, check_model, default_float
from ebmppl.ppl.tracing import integers, networks, plain_code, surveys
from ebmppl.ppl.tracing.assembly import TracedModel, assemble
from ebmppl.ppl.tracing.checks import check_data, check_target, warn_if_untrained, warn_of_log_z
from ebmppl.ppl.tracing.energies import Scope
from ebmppl.ppl.tracing.inputs import Inputs
from ebmppl.ppl.tracing.pins import pinned_sites
from ebmppl.ppl.tracing.roles import Reading, Roles, find_roles
from ebmppl.ppl.tracing.trace import ModelTrace, ShapeError, WithRowAxis, run_with_any_row_axis
from ebmppl.ppl.tracing.uses import find_uses


class ModelReader(HasMovedFields):
    """The reader of one model, which remembers what is slow to find out and doesn't change.

    With `has_data`, the observed sites are rows of data to be explained. Without, they are fixed. A
    site that `inspect` has once seen with missing values or pinned units keeps a mask for them, so
    that a compiled step, which can't look at values, has one form for all batches.
    """

    large: Mapping[Argument, bool] = MappingProxyType({})
    """For each argument that has had integers too large for a float, whether they stay integers."""
    omits_missing = False
    """Whether missing units are removed from their rows' models, and not merely unobserved."""

    reads_plain_code = True
    """Whether to look for structure outside `couple`. A run that began without it must not."""
    has_fixed_arguments = has_fixed_observations = True
    """Whether these are the same at every step, and so may serve as indices. Data never are."""
    reading: Reading | None = None
    """What an earlier reader found, to be used as it is where values can't be looked at."""
    keeps_inputs = False
    """Whether each batch is to hold the model's arguments and params, as its `inputs`."""
    adds_row = False
    """Whether the model needs an axis of rows even where it gets no data."""
    head: tuple[Hashable, TracedModel, dict[str, int]] | None = None
    """A `DatasetReader`'s first block as it was last read, with what decided it, and its feeds."""
    checksums: Mapping[str, Hashable] | None = None
    """One for each param, if nothing else can change how the model reads on rows of one form."""
    _has_run = _has_checked_noise = False
    _stateful: StateWatch | None = None
    """The state that the first run changed, until it is known whether the model is run again."""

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
        fitted = self._fitted if self._has_run else self._first_fitted
        trace = fitted(call, params or {}, seed, use_store)
        if tables := _matched(trace, call):
            call = _replaced(call, tables)
            trace = self._fitted(call, params or {}, seed, use_store)
        if self._keeps_more_integers(trace, call):
            trace = self._fitted(call, params or {}, seed, use_store)
        return trace

    def _first_fitted(self, *args: Any) -> ModelTrace:
        """`_fitted`, with a watch on the state of the model's networks."""
        with self.host.watching_state() as watch:
            try:
                trace = self._fitted(*args)
            except (ValueError, RuntimeError) as error:  # as BatchNorm raises on one row
                if watch.changed() and not isinstance(error, ShapeError):
                    networks.refuse_state(watch, error)
                raise
        self._has_run, self._stateful = True, watch if watch.changed() else None
        return trace

    def _keeps_more_integers(self, trace: ModelTrace, call: Call) -> bool:
        """Decide on the arguments whose integers the floats in `trace` have newly rounded."""
        if self.needs_integers:
            return False
        new = {k: x for k, x in arguments(call).items() if k not in self.large}
        if found := integers.decided(trace, new):
            self.large = {**self.large, **found}
        return any(found.values())

    def _fitted(
        self, call: Call, params: Params, seed: int | Key | None, use_store: bool
    ) -> ModelTrace:
        """Run the model on arguments in the form that it takes.

        Arrays arrive as floats, which neither wrap around nor upset torch's matmul. They keep their
        own dtypes only for a model that refuses floats, as one does that indexes with an argument,
        or where a float would round them.
        Images are flattened once a site has reported that it needs that.
        """

        def run(call: Call) -> ModelTrace:
            with (
                nullcontext() if seed is None else self.host.isolated(seed),
                self.host.unvalidated() if self.allows_missing else nullcontext(),
            ):
                model = WithRowAxis(self.host, self.model) if self.adds_row else self.model
                trace = run_with_any_row_axis(
                    ModelTrace(self.host, model, *call, params, {}, use_store)
                )
            self.adds_row = trace.adds_row
            return trace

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
        reader.needs_integers, reader.large = self.needs_integers, dict(self.large)
        return reader

    def without_model(self) -> ModelReader:
        """A copy that knows what this one does, and holds no model until it is given one."""
        reader: Any = copy.copy(self)
        reader.model = None
        return reader

    def roles(self, trace: ModelTrace) -> Roles:
        """The roles of a trace's sites, which are found once for each structure of trace.

        The trace gets its `energies`.
        """
        signature = (
            len(trace.arrays),
            tuple((name, site.is_free) for name, site in trace.sites.items()),
            tuple(x[1:] for c in trace.declared_couplings.values() for x in c.operands),
        )
        if signature in self._roles and plain_code.attach(trace, self._roles[signature]):
            return self._roles[signature]
        uses = find_uses(trace, self.has_data)
        roles = find_roles(trace, uses)
        if self._stateful is not None and roles.dependents:
            networks.refuse_state(self._stateful)
        self._stateful = None
        if self.reads_plain_code and roles.dependents:
            reading = self.reading or plain_code.find_reading(trace, uses, roles, self._scope())
            if reading.coupled:
                trace.take_as_coupled(reading.coupled)
                uses = find_uses(trace, self.has_data)
            roles = find_roles(trace, uses, reading.energies) if reading.energies else roles
            roles.reading = reading
        if not plain_code.attach(trace, roles):
            raise ValueError("The model must do the same operations each time it runs.")
        self._roles[signature] = roles
        return roles

    def _scope(self) -> Scope:
        if self.has_data:
            return Scope((), 0)
        return Scope((), 0, self.has_fixed_arguments, self.has_fixed_observations)

    def assemble(self, trace: ModelTrace) -> TracedModel:
        """Assemble a trace without checking its values, as a compiled step must."""
        if self.pinned is None:
            self.pinned = pinned_sites(trace)
        traced = assemble(trace, self.roles(trace), self.incomplete, self.pinned)
        if self.keeps_inputs:
            batch = replace(traced.batch, inputs=Inputs.of(trace, traced.batch))
            traced = replace(traced, batch=batch)
        if self.omits_missing:
            return replace(traced, batch=traced.batch.without_missing())
        return traced

    def check(self, trace: ModelTrace, first_row: int = 0) -> None:
        """Refuse unfit data, and note the sites that need a mask."""
        self.incomplete |= check_data(trace, first_row, self.allows_missing)
        self.pinned = (self.pinned or set()) | pinned_sites(trace)

    def inspect(self, trace: ModelTrace, first_row: int = 0) -> TracedModel:
        """Assemble a trace for use outside `SVI`, checked and cut off from any gradient."""
        traced = self.checked(trace, first_row)
        return replace(traced, batch=detached(traced.batch))

    def checked(self, trace: ModelTrace, first_row: int = 0) -> TracedModel:
        """Assemble a trace for use outside `SVI`, and check it as far as its values can be read."""
        self.check(trace, first_row)
        traced = self.assemble(trace)
        if traced.row_weight != 1:
            raise ValueError(
                "The model subsamples its plate, which only the stock SVI can honour. Use "
                "ebm.data_plate, or a plate without subsampling; ebm.fit makes its own batches."
            )
        check_target(traced.target)
        self.check_rows(traced, has_fixed_seed=True)
        return traced

    def check_rows(self, traced: TracedModel, has_fixed_seed: bool = False) -> None:
        """Refuse terms that are random, or tie rows together. It is tried once, when values allow.

        Unless the model `has_fixed_seed`, only those statements that are run again need be fixed.
        """
        is_energy = traced.target.remainder is not None or bool(traced.trace.energies)
        is_due = not self._has_checked_noise and (is_energy or has_fixed_seed)
        if is_due and all(map(self.host.ops.is_concrete, tree_leaves(traced.batch))):
            networks.check_no_noise(traced.trace, is_energy)
            self._has_checked_noise = True
        if not self._has_checked_rows and surveys.is_surveyable(traced.target):
            surveys.check_rows_apart(traced, self.roles(traced.trace))
            self._has_checked_rows = True

    def read(self, call: Call) -> TracedModel:
        """Trace and inspect a model that should have been trained by now."""
        traced = self.inspect(self.trace_call(call))
        if surveys.is_surveyable(traced.target) and networks.depends_on_row_axis(traced.trace):
            self.adds_row, self._roles = True, {}
            traced = self.inspect(self.trace_call(call))
        warn_if_untrained(traced.trace)
        warn_of_log_z(self.roles(traced.trace).unnormalized)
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

        def converted(k: Argument, tree: Any) -> Any:
            is_float = as_floats and not (self.needs_integers or self.large.get(k))
            if is_array_like(tree):  # some sparse matrices are dicts too
                return self._converted(tree, k, is_float)
            return tree_map(lambda x: self._converted(x, k, is_float), tree)

        return _replaced(call, {k: converted(k, x) for k, x in arguments(call).items()})

    def _converted(self, x: Any, argument: Argument, as_floats: bool) -> Any:
        ops = self.host.ops
        if not is_array_like(x):
            return x
        if not is_native(ops, x):
            x = as_numpy(x, f"argument {argument!r} of the model", keeps_int64=True)
        if tuple(x.shape[1:]) in self._image_shapes:
            x = x.reshape((len(x), -1))
        x = ops.placed(x)
        if as_floats:
            return ops.asarray(x, default_float(self.host))
        x = as_native(ops, x)
        is_narrow = ops.xp.isdtype(x.dtype, "integral") and x.dtype.itemsize < 4
        return ops.asarray(x, ops.xp.asarray(0)) if is_narrow else x


def _matched(trace: ModelTrace, call: Call) -> dict[Argument, Any]:
    """The arguments whose labels call for another order of their columns or rows, in that order."""
    given, sites = {k: x for k, x in arguments(call).items() if is_array_like(x)}, trace.sites
    if not any(labels_along(x, axis) is not None for x in given.values() for axis in (-1, -2)):
        return {}
    labels = {k: trace.label(k) for k in given}
    axes = {k: sites[name].column_axis if name in sites else -1 for k, name in labels.items()}
    found = {k: names for k, x in given.items() if (names := names_of(x, axes[k]))}
    found = {
        k: x
        for k, x in found.items()
        if labels[k] in trace.columns or getattr(given[k], "ndim", 2) > 1
    }
    rows, expected = row_orders(given, "args"), trace.expected_columns(found)
    return {
        k: in_order(x, expected.get(k), "data", axes[k], keeps_int64=True)[rows.get(k, slice(None))]
        for k, x in given.items()
        if k in rows or expected.get(k) != found.get(k)
    }


def _replaced(call: Call, new: Mapping[Argument, Any]) -> Call:
    return with_arguments(call[0], new), with_arguments(call[1], new)


def _dtypes(call: Call) -> list[Any]:
    return [getattr(x, "dtype", None) for x in tree_leaves(call)]
