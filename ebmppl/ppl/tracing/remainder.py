"""The remainder of a model's density, found by running the model again at other values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ebmppl.arrays import Array, Shape, tree_leaves, tree_map
from ebmppl.density.families import Increment
from ebmppl.density.remainder import Conditional, Remainder, Terms
from ebmppl.density.target import Values, total
from ebmppl.density.terms import Coupling, Layer
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.host.codecs import Index
from ebmppl.ppl.host.protocol import UntraceableError
from ebmppl.ppl.host.site_info import DeclaredUnits
from ebmppl.ppl.tracing import conditionals, site_terms
from ebmppl.ppl.tracing.roles import Roles
from ebmppl.ppl.tracing.trace import ModelTrace, Site

T = TypeVar("T")

_ARRAY = "\0array"
"""The placeholder for an argument that is among the remainder's inputs."""


def remainder_of(
    trace: ModelTrace, roles: Roles, layers: dict[str, Layer], rows: Shape, are_rows_alike: bool
) -> Remainder:
    """Build the remainder: the terms of the density that only running the model can give.

    If the rows are alike, one stands for all, so that chains need not match the batch.
    """
    ops = trace.host.ops
    arrays = [x for x in tree_leaves((trace.args, trace.kwargs)) if ops.is_array(x)]
    one_row = are_rows_alike and bool(rows)
    function = RemainderFn(
        trace, roles, layers, (1,) * len(rows) if one_row else rows, one_row, arrays
    )
    arrays = [x[:1] if one_row and x.ndim else x for x in arrays]
    inputs = tree_map(ops.asarray, trace.values_of_params), arrays
    sites = tuple(roles.non_conjugate)
    coupled = tuple(name for name in roles.children if name not in roles.dependents)
    rest = Remainder(
        function, sites, roles.children, coupled, () if one_row else rows, inputs, {}, {}
    )
    if (reading := roles.reading) is not None:
        rest = replace(rest, conditionals=tuple(reading.conditionals), gates=reading.gates)
        # A conditional is read from all the statements on its layer, so none can be left out.
        rest = replace(rest, sinks=() if reading.conditionals else roles.sinks)
    has_other_terms = not set(roles.dependents) <= {*roles.leaves, *rest.sinks}
    return replace(rest, leaves=roles.leaves, has_other_terms=has_other_terms)


class RemainderFn(HasMovedFields):
    """The function of a `Remainder`, which runs the model again at the chains' values.

    A model needn't broadcast, so it is mapped over the chains.
    """

    skipped: tuple[str, ...] = ()
    """The statements whose terms are left out."""

    def __init__(
        self,
        trace: ModelTrace,
        roles: Roles,
        layers: dict[str, Layer],
        rows: Shape,
        one_row: bool,
        arrays: list[Array],
    ) -> None:
        self.identity: Hashable = object()
        self._host, self.model_fn, self._roles = trace.host, trace.model, roles
        self._rows, self._batch_rows = rows, () if one_row else rows
        readable = [*roles.non_conjugate, *roles.children]
        self._shapes = {name: layers[name].shape for name in readable}
        self._codecs = {
            name: None if name in (*roles.priors, *roles.unlisted) else trace.sites[name].info.codec
            for name in readable
        }
        self._outline = _outline(trace)
        self._call = tree_map(
            lambda x: _ARRAY if self._host.ops.is_array(x) else x,
            (trace.args, trace.kwargs),
        )
        # A model may use an argument where it could have used the site that observes it.
        self._observers = {
            i: name
            for i, x in enumerate(arrays)
            for name in readable
            if trace.sites[name].given is x
        }
        self._countable = [n for n in roles.non_conjugate if layers[n].family.has_integer_draws]
        self.needs_integers = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemainderFn) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def without(self, names: tuple[str, ...]) -> RemainderFn:
        """The function of the other statements' terms."""
        other = copy.copy(self)
        other.identity, other.skipped = (self.identity, names), (*self.skipped, *names)
        return other

    def __call__(self, inputs: Any, values: Values) -> Terms:
        batch, (offset, increments) = self._mapped(functools.partial(self._terms, inputs), values)
        increments = tree_map(lambda x: x.reshape((*batch, x.shape[-1])), increments)
        return Terms(offset.reshape(batch), increments)

    def conditional(self, inputs: Any, values: Values, names: tuple[str, ...]) -> Conditional:
        """See `Remainder.conditional`."""
        xp, rows, like = self._host.ops.xp, self._rows, values[names[-1]]
        outline: list[Coupling] = []  # torch maps only arrays

        def terms(values: Values) -> tuple[Any, list[Array]]:
            trace = self._trace_at(inputs, values)
            *increments, coupling = conditionals.terms(
                trace, self._roles, names, rows, values[names[-1]]
            )
            outline[:] = [] if coupling is None else [coupling]
            whole = tree_map(lambda x: xp.broadcast_to(x, (*rows, like.shape[-1])), increments)
            return whole, [x.weight for x in outline]

        batch, (increments, weights) = self._mapped(terms, values)
        own, increment = tree_map(lambda x: x.reshape((*batch, x.shape[-1])), increments)
        if not outline:
            return Conditional(own, increment, None)
        shape = (*batch[: len(batch) - len(rows)], *(1,) * len(rows), *weights[0].shape[1:])
        return Conditional(own, increment, replace(outline[0], weight=weights[0].reshape(shape)))

    def _mapped(self, fn: Callable[[Values], T], values: Values) -> tuple[Shape, T]:
        """The batch shape of `values`, and `fn` of each chain's, stacked along one axis."""
        ops = self._host.ops
        batch = np.broadcast_shapes(
            self._batch_rows, *(tuple(x.shape[:-1]) for x in values.values())
        )
        count = math.prod(batch) // math.prod(self._rows)
        stacked = {
            name: ops.xp.broadcast_to(x, (*batch, x.shape[-1])).reshape(
                (count, *self._rows, *self._shapes[name])
            )
            for name, x in values.items()
        }
        try:
            with self._host.hidden(), self._host.isolated(0), self._host.unvalidated():
                return batch, ops.vmap(fn)(stacked)
        except RuntimeError as error:
            if "vmap" not in str(error):  # JAX has refused such a model before it comes to this
                raise
            raise UntraceableError.beyond("torch") from error

    def _terms(self, inputs: Any, values: Values) -> tuple[Array, dict[str, dict[str, Array]]]:
        """The offset and the increments, at one chain's values."""
        like, rows, ops = next(iter(values.values())), self._rows, self._host.ops
        sites = self._trace_at(inputs, values).sites
        offsets: list[Array] = []
        increments: dict[str, dict[str, Array]] = {}
        for name, x in values.items():
            codec = self._codecs[name]
            if codec is not None and (term := codec.log_jacobian(x)) is not None:
                offsets.append(term.reshape((*rows, -1)).sum(-1))
        for name in self._roles.dependents:
            is_leaf = name in self._roles.leaves and name in self._roles.unlisted
            if name in self.skipped or (is_leaf and name not in values):
                continue  # it has been summed out
            offset, additions = self._site_terms(sites[name], values, like)
            offsets += [] if offset is None else [offset]
            for child, own in additions.items():
                if child in values:
                    family = sites[child].info.family
                    assert family is not None
                    natural = family.blank(0.0)._replace(**own)
                    offsets.append(family.tilt(natural, values[child].reshape((*rows, -1))).sum(-1))
                else:
                    sums = increments.setdefault(child, {})
                    sums |= {k: sums[k] + x if k in sums else x for k, x in own.items()}
        return (
            ops.xp.broadcast_to(total([ops.asarray(0, like), *offsets]), rows),
            tree_map(lambda x: ops.xp.broadcast_to(x, (*rows, x.shape[-1])), increments),
        )

    def _site_terms(
        self, site: Site, values: Values, like: Array
    ) -> tuple[Array | None, dict[str, Increment]]:
        """The offset that one statement adds, if any, and its increments to each layer."""
        declared = site.info.declared if site.name in self._roles.layers else None
        if declared is not None and not _is_scored_by_its_host(declared, values.get(site.name)):
            own, constant = site_terms.natural(site, self._rows, like)
            return constant, {site.name: own._asdict()}
        if (child := self._roles.fields.get(site.name)) is not None:
            assert site.coupling is not None
            is_on_left = site.coupling.left.source == child
            return None, {child: site_terms.field(site, is_on_left, like)}
        return site_terms.log_prob(site, like).reshape((*self._rows, -1)).sum(-1), {}

    def _trace_at(self, inputs: Any, values: Values) -> ModelTrace:
        """Trace the model at one chain's values.

        Binary sites are floats, which have a gradient, unless the model fails on those.
        """
        if not self.needs_integers:
            try:
                return self._attempt(inputs, values)
            except (TypeError, IndexError, ValueError):
                if not self._countable:
                    raise
                self.needs_integers = True
        xp = self._host.ops.xp
        integers = {name: xp.astype(values[name], xp.int32) for name in self._countable}
        return self._attempt(inputs, values | integers)

    def _attempt(self, inputs: Any, values: Values) -> ModelTrace:
        params, arrays = inputs
        values = {
            n: x if (c := self._codecs[n]) is None else c.to_site(x) for n, x in values.items()
        }
        filled = (self._observed(i, x, values) for i, x in enumerate(arrays))
        args, kwargs = tree_map(lambda x: next(filled) if x is _ARRAY else x, self._call)
        trace = ModelTrace(self._host, self.model_fn, args, kwargs, params, values).run()
        trace.take_as_coupled(() if self._roles.reading is None else self._roles.reading.coupled)
        if _outline(trace) != self._outline:
            raise ValueError(
                "A model with sites that aren't conjugate is run again at every step, out of reach "
                "of the handlers around this call, and it then declared something else. Apply "
                "handlers to the model itself, as in condition(model, ...)."
            )
        return trace

    def _observed(self, place: int, argument: Array, values: Values) -> Array:
        """An argument, or the value of any site that observes it. Labels keep its dtype."""
        if (name := self._observers.get(place, "")) not in values:
            return argument
        is_index = isinstance(self._codecs[name], Index)
        return self._host.ops.asarray(values[name], argument) if is_index else values[name]


def _outline(trace: ModelTrace) -> list[tuple[str, bool, bool]]:
    """The structure of a trace, which every later run of the model must repeat."""
    return [(n, s.is_free, s.info.strength is None) for n, s in trace.sites.items()]


def _is_scored_by_its_host(declared: DeclaredUnits, value: Array | None) -> bool:
    """Whether to take a fixed site's term from its own `log_prob`, and not from its natural form.

    Far from 0, a family with a scale loses precision in natural form. But `log_prob` would hold any
    base measure, which the site's layer counts already.
    """
    if value is None or not declared.others:
        return False
    return declared.family.log_base_measure(value) is None
