"""Wrappers that fix a model's parameters, or the values of its sites."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ebmppl.arrays import Array, tree_leaves, tree_map
from ebmppl.errors import quoted, warn
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.data.columns import (
    Names,
    is_default,
    labelled,
    labels_of,
    names_of,
    order_for,
    warn_if_shuffled,
)
from ebmppl.ppl.data.conversion import as_numpy, is_native, row_orders
from ebmppl.ppl.host.placement import beside, placed_param
from ebmppl.ppl.host.protocol import (
    FROZEN,
    Host,
    Message,
    Model,
    Params,
    Wrapper,
    check_model,
    default_float,
)
from ebmppl.ppl.host.reprs import shown
from ebmppl.ppl.language.identity import warn_if_of_another_model
from ebmppl.ppl.language.primitives import data_plate
from ebmppl.ppl.tracing.trace import (
    PARTIAL,
    ModelTrace,
    Site,
    active_trace,
    run_with_any_row_axis,
)

HELD: ContextVar[Callable[[str], bool]] = ContextVar("ebmppl_held", default=lambda name: False)
"""Whether a `freeze` further out will hide a param, which must then stay clear of `SVI`."""
_COLUMNS: ContextVar[Mapping[str, Names]] = ContextVar(
    "ebmppl_columns", default=MappingProxyType({})
)
"""The labels that a `with_params` further out brings, for a `clamp` that no trace is reading."""


class Bindable(ABC):
    """A callable, such as a guide, that has params of its own beside those of a model."""

    @abstractmethod
    def with_own_params(self, params: Params) -> Self:
        """A copy with these values bound, both to its own params and to its model's."""


def with_params(host: Host, model: Model, params: Mapping[str, Any]) -> Any:
    """Bind values to a model's `param` statements, the weights of its networks included.

    The result is a model like any other, and training starts from the bound values. Params that
    were learned from a table bring the names of its columns. The values are copied, except for
    torch tensors that require gradients. A name that is neither the model's nor a guide's brings a
    warning when the model runs.

    Args:
        model: a model function, or a guide, whose model is then bound too.
        params: arrays by param name, in their constrained form. Params left out keep their
            declared values. A Series or a table is matched to the model's columns by its labels.
    """
    check_model(model)
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a dict of arrays by name, but it is a {type(params).__name__}. From "
            "ebm.fit or NumPyro's SVI, pass result.params."
        )

    arrays = as_params(host, params, _known_columns(model, params))
    if isinstance(model, Bindable):
        return model.with_own_params(arrays)
    warn_if_of_another_model(model, params)
    return _WithParams(host, model, arrays)


def with_learned(host: Host, model: Model, params: Params) -> Model:
    """`with_params` for the values that training gave this very model, so that none is unknown."""
    return _WithParams(host, model, as_params(host, params), are_its_own=True)


def clamp(host: Host, model: Model, values: Mapping[str, Any]) -> Model:
    """Hold the finite entries of some sites fixed, and leave their NaN entries free.

    Args:
        model: a model function.
        values: an array for each site to clamp. One with a leading row axis gives an independent
            copy of the model for each row. A site without NaNs is wholly clamped, as by the
            host's `condition`, and is then left out of the draws. A table, a Series or a dict is
            matched by its labels to a model that knows its columns.
    """
    check_model(model)
    if not isinstance(values, Mapping):
        raise TypeError(
            f"values must be a dict of arrays by site name, not a {type(values).__name__}."
        )
    arrays = {name: as_numpy(x, f"The values for site {name!r}") for name, x in values.items()}
    with_rows = {name: x for name, x in values.items() if arrays[name].ndim > 1}
    arrays |= {name: arrays[name][order] for name, order in row_orders(with_rows, "values").items()}
    incomplete = frozenset(name for name, x in arrays.items() if np.isnan(x).any())
    columns = {name: names for name, x in values.items() if (names := names_of(x))}
    groups = {name: names for name, x in values.items() if (names := names_of(x, -2))}
    arrays = {name: host.ops.asarray(x.copy(), default_float(host)) for name, x in arrays.items()}
    return _Clamped(host, model, arrays, incomplete, columns, groups)


def as_params(host: Host, params: Mapping[str, Any], known: Collection[Names] = ()) -> Params:
    """Copy a caller's params into the host's float arrays, and keep any column names.

    An axis that is labelled with one of the `known` sets of columns is put in that set's order.
    """

    def converted(value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(x, float | int) for x in tree_leaves(value)):
            value = np.asarray(value)  # nested numbers, as opposed to a network's list of arrays
        return tree_map(lambda x: _as_floats(host, x, known), host.plain(value))

    return labelled({name: converted(value) for name, value in params.items()}, labels_of(params))


def _known_columns(model: Any, params: Mapping[str, Any]) -> list[Names]:
    """The labels that come with `params`, and with those that `model` has bound already."""
    inner = _known_columns(model.model, model.bound_params) if isinstance(model, Wrapper) else []
    return [*labels_of(params).values(), *inner]


def _matched(x: Any, known: Collection[Names]) -> np.ndarray:
    """A copy of a param's value, with any axis that has `known` labels in their order."""
    array = as_numpy(x, "A parameter").copy()
    for axis in (-2, -1):
        found = names_of(x, axis)
        if found and len(found) == array.shape[axis] and not is_default(found):
            names = next((names for names in known if set(names) == set(found)), found)
            array = array.take(order_for(names, found, "a parameter"), axis)
    return array


def _as_floats(host: Host, x: Any, known: Collection[Names]) -> Array:
    if not is_native(host.ops, x):
        x = _matched(x, known)
    elif not getattr(x, "requires_grad", True):  # else an optimizer may be training it in place
        x = x.clone()
    array = host.ops.asarray(x)
    is_float = host.ops.xp.isdtype(array.dtype, "real floating")
    return array if is_float else host.ops.asarray(array, default_float(host))


@dataclass(frozen=True, eq=False)
class _WithParams(Wrapper):
    """The model that `with_params` returns."""

    host: Host
    model: Model
    params: Params
    are_its_own: bool = False
    keeps_the_density = True

    @property
    def bound_params(self) -> Params:
        return self.params

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return beside(self.host, self.params, lambda: self._run(args, kwargs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_traced := (trace := active_trace(self.host)) is not None:
            trace.columns = labels_of(self.params) | trace.columns
        met: set[str] = set()
        unbound: set[str] = set()

        def bind(message: Message) -> None:
            if message["type"] not in ("param", FROZEN):
                return
            met.add(name := message["name"])
            if name in self.params:
                self._check_shape(name, message)
                value = placed_param(self.host, self.params[name])
                message["value"] = self.host.as_declared(message, value)
                if message["type"] == "param" and not (is_traced or HELD.get()(name)):
                    message["value"] = self.host.bound_value(message, value)
            elif message["value"] is None:
                unbound.add(name)

        token = _COLUMNS.set({**labels_of(self.params), **_COLUMNS.get()})
        try:
            with self.host.intercept(bind, lambda message: None):
                result = self.model(*args, **kwargs)
        finally:
            _COLUMNS.reset(token)
        if not self.are_its_own and (unknown := self.params.keys() - met):
            self._check_spare(unknown, met, is_whole=bool(met) and not unbound)
        return result

    def _check_spare(self, unknown: set[str], met: set[str], is_whole: bool) -> None:
        """Values that the model never asked for are refused only if it lacks others."""
        if is_whole:  # then they may be for a branch that didn't run
            unknown = {name for name in unknown if not _is_a_guides(name, met)}
        message = (
            f"with_params got values for {quoted(sorted(unknown))}, but the model's params "
            f"are {quoted(sorted(met))}. Correct the names; to fix a site, use ebm.clamp."
        )
        if not is_whole:
            raise ValueError(message)
        if unknown:
            warn(f"{message} Those values are ignored: check that the rest belong to this model.")

    def _check_shape(self, name: str, message: Message) -> None:
        declared, bound = (
            self.host.declared_shape(message),
            getattr(self.params[name], "shape", None),
        )
        if declared is not None and bound is not None and tuple(bound) != declared:
            raise ValueError(
                f"The param {name!r} is declared with shape {declared}, but with_params got a "
                f"value of shape {tuple(bound)}. Check that the values belong to this model."
            )

    def __repr__(self) -> str:
        return f"with_params({shown(self.model)}, [{quoted(self.params)}])"


def _is_a_guides(name: str, model_params: set[str]) -> bool:
    """Whether a param has a name like "encoder.bias0", "encoder$params" or "h_auto_loc"."""
    owner, *rest = re.split(r"[.$]", name)
    is_apart = bool(rest) and owner not in {re.split(r"[.$]", x)[0] for x in model_params}
    return is_apart or "_auto_" in f"_{name}"


@dataclass(frozen=True, eq=False)
class _Clamped(Wrapper, HasMovedFields):
    """The model that `clamp` returns. The `incomplete` sites have NaN among their values."""

    host: Host
    model: Model
    values: dict[str, Array]
    incomplete: frozenset[str]
    columns: dict[str, Names]
    groups: dict[str, Names] | None = None
    """The labels along the last axis but one, on which a one-hot site has its groups."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = active_trace(self.host)
        with self.host.hidden(), self.host.isolated(0):
            trace = run_with_any_row_axis(ModelTrace(self.host, self.model, args, kwargs))
        expected = {**trace.columns, **(_COLUMNS.get() if outer is None else outer.columns)}
        own = self._in_order(expected, trace.sites)
        with own.in_force(trace.sites):
            return self.model(*args, **kwargs)

    @contextmanager
    def in_force(self, sites: dict[str, Site]) -> Iterator[None]:
        """A context that clamps the statements made inside it, for a model with these sites."""
        with self._rows(sites), self.host.intercept(self._before, self._after):
            yield

    def _in_order(self, expected: dict[str, Names], sites: dict[str, Site]) -> _Clamped:
        """A copy whose values have their columns in the `expected` order."""
        values = self.host.ops.placed(dict(self.values))
        for name in values.keys() & sites.keys():
            axis, what = sites[name].column_axis, f"the values for {name!r}"
            found = {-1: self.columns, -2: self.groups or {}}.get(axis, {}).get(name)
            if found and name in expected:
                order = order_for(expected[name], found, what)
                values = values | {name: self.host.ops.take(values[name], order, axis)}
            elif found:
                warn_if_shuffled(found, what)
        return replace(self, values=values)

    def _rows(self, sites: dict[str, Site]) -> AbstractContextManager[Any]:
        """A plate over the rows of the values, unless the model has one already."""
        names = [name for name, site in sites.items() if not site.info.is_factor]
        if unknown := self.values.keys() - set(names):
            raise ValueError(
                f"clamp got values for {quoted(sorted(unknown))}, but the model's sites are "
                f"{quoted(names)}. Correct the names."
            )
        for name, value in self.values.items():
            if not sites[name].info.batch_shape and value.ndim == len(sites[name].shape) + 1:
                return data_plate(self.host, value)
        return nullcontext()

    def _before(self, message: Message) -> None:
        if message["type"] != "sample" or (name := message["name"]) not in self.values:
            return
        if name in self.incomplete:
            message.update(value=None, is_observed=False)
            message["infer"] = {**message["infer"], PARTIAL: self.values[name]}
        else:
            value, ops = self.values[name], self.host.ops
            if active_trace(self.host) is None and self.host.describe(message, {}).is_index:
                value = ops.xp.astype(value, ops.xp.int32)
            message.update(value=value, is_observed=True)

    def _after(self, message: Message) -> None:
        """Under the host's own handlers, overwrite the clamped entries of a draw."""
        is_ours = message["type"] == "sample" and message["name"] in self.incomplete
        if is_ours and active_trace(self.host) is None:
            xp, value = self.host.ops.xp, self.values[message["name"]]
            filled = xp.where(xp.isnan(value), message["value"], value)
            is_index = self.host.describe(message, {}).is_index
            message["value"] = xp.astype(filled, message["value"].dtype) if is_index else filled

    def __repr__(self) -> str:
        return f"clamp({shown(self.model)}, [{quoted(self.values)}])"
