"""One run of a model function, with every statement in it written down."""

from __future__ import annotations

import math
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Shape, tree_leaves, tree_map
from ebmppl.density.operators import Operator
from ebmppl.density.statistics import Statistic
from ebmppl.errors import quoted
from ebmppl.ppl.data.columns import Names, are_strings, warn_if_shuffled
from ebmppl.ppl.data.conversion import Argument, arguments, in_order, is_array_like, is_native
from ebmppl.ppl.host.placement import follow_device, placed_param, settle_device
from ebmppl.ppl.host.protocol import FROZEN, Host, Message, Model, Params, Wrapper
from ebmppl.ppl.host.site_info import SiteInfo
from ebmppl.ppl.structure.energy import Energy

COUPLING = "ebmppl_coupling"
"""The `infer` key under which `couple` passes its structure."""
PARTIAL = "ebmppl_partial"
"""The `infer` key under which `clamp` passes values that have missing entries."""

_HOSTS = {"pyro": "Pyro", "numpyro": "NumPyro"}
_ACTIVE: ContextVar[ModelTrace | None] = ContextVar("ebmppl_trace", default=None)


class ShapeError(ValueError):
    """The error for rows of the wrong shape."""

    found: Shape = ()
    """The shape of the values."""
    flattens: Shape | None = None
    """The shape of their rows, if flat rows would do."""
    columns: Names | None = None
    """The labels of the site's columns, if the model knows them."""

    def for_rows(self, count: int) -> str:
        """The message for all `count` rows of the data, of which the site got only the first."""
        whole = (count, *self.found[1:])
        return str(self).replace(f"a batch of shape {self.found}", f"data of shape {whole}")


class Operand(NamedTuple):
    """One side of a `couple` call."""

    value: Array
    source: str | None
    """The site whose value this is, or None if it was computed or came from elsewhere."""
    statistic: Statistic = Statistic.VALUE


class View(NamedTuple):
    """The relation of an array to a site: its value or a statistic of it, perhaps permuted."""

    source: str
    order: tuple[int, ...] | None = None
    """For each of its units, that unit's place in the site; None if they are in the same order."""
    statistic: Statistic = Statistic.VALUE
    is_one_hot: bool = False
    """Whether the array is the one-hot form of a site whose values are labels."""


class CouplingArgs(NamedTuple):
    """The arguments of a `couple` call."""

    left: Operand
    weight: Array
    right: Operand
    pattern: Operator | None
    """The structure of an edge list or a convolution, and None for a dense matrix."""

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.left, self.right


class Param(NamedTuple):
    """A `param` statement. It `is_bound` unless it still has its initial value."""

    value: Any
    constraint: Any | None
    is_bound: bool
    is_frozen: bool


@dataclass(frozen=True, eq=False)
class Site:
    """A sample statement or a factor."""

    name: str
    info: SiteInfo
    distribution: Any
    value: Array
    given: Any | None
    """What `obs=`, `condition` or `substitute` supplied, as an array; None for a free site."""
    partial: Array | None
    coupling: CouplingArgs | None
    parent: str | None
    """The site whose value a linear distribution takes for its codes."""

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def is_free(self) -> bool:
        return self.given is None

    @property
    def column_axis(self) -> int:
        """The axis of its values that a model's column names label: the first of the event's."""
        return _column_axis(self.info)


@dataclass(eq=False)
class ModelTrace:
    """A call of a model, and what it declared. `run` fills it in.

    `param_values` and `site_values` overrule whatever else would set those params and sites.
    The statements named in `ignored` are left to the handlers further out.
    """

    host: Host
    model: Model
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    param_values: Mapping[str, Any] = field(default_factory=dict)
    site_values: Mapping[str, Array] = field(default_factory=dict)
    use_store: bool = True
    ignored: Collection[str] = ()

    sites: dict[str, Site] = field(default_factory=dict, init=False)
    params: dict[str, Param] = field(default_factory=dict, init=False)
    messages: dict[str, Message] = field(default_factory=dict, init=False)
    has_data_plate: bool = field(default=False, init=False)
    is_one_copy: bool = field(default=False, init=False)
    """Whether the sites are to be read whole, with no axis of rows, and held unconstrained."""
    in_lone_row: frozenset[str] = field(default=frozenset(), init=False)
    """The statements inside a `data_plate` that got no data, and so made no plate."""
    columns: dict[str, Names] = field(default_factory=dict, init=False)
    """The labels of the columns that the model knows, by `label`."""
    energies: Mapping[str, Energy] | None = field(default=None, init=False)
    """The statements that have been read as fields and couplings, once a reader has done so."""
    coupled: tuple[str, ...] = field(default=(), init=False)
    """The sites that owe their family to a coupling among the `energies`."""
    adds_row: bool = field(default=False, init=False)
    """Whether the model is handed each site of `in_lone_row` as a batch of one row."""
    asked_for_key: bool = field(default=False, init=False)
    """Whether the model took a random key, other than for a param's initial value."""
    _is_in_lone_row: bool = field(default=False, init=False)
    _aliases: list[tuple[Any, View]] = field(default_factory=list, init=False)
    _defaults: dict[str, tuple[Any, bool]] = field(default_factory=dict, init=False)

    def run(self) -> ModelTrace:
        """Call the model, write down its statements, and return this trace."""
        token = _ACTIVE.set(self)
        try:
            with self.host.allowing_pins(), self.host.intercept(self._before, self._after):
                self.model(*self.args, **self.kwargs)
        except Exception as error:
            modules = {
                f.f_globals.get("__name__") for f, _ in traceback.walk_tb(error.__traceback__)
            }
            for other in _HOSTS.keys() - {self.host.name}:
                if not self.sites and modules & {f"{other}.primitives"}:
                    raise _wrong_host(self.host.name, other) from error
            raise
        finally:
            _ACTIVE.reset(token)
        settle_device()
        if not self.sites:
            raise TypeError(
                f"The model made no {self.host.name}.sample statement. If it is written with the "
                "other host's primitives, use the other of ebmppl.pyro and ebmppl.numpyro."
            )
        return self

    def again(
        self, args: Any, kwargs: Any, params: Mapping[str, Any], values: Mapping[str, Array]
    ) -> ModelTrace:
        """Run the same model on other arguments, params and values of sites."""
        trace = ModelTrace(self.host, self.model, args, kwargs, params, values).run()
        trace.take_as_coupled(self.coupled)
        return trace

    def at(self, values: Mapping[str, Array]) -> ModelTrace:
        """Run the same call with these values of some sites, unseen by the handlers further out.

        An argument that a site observes takes that site's value too.
        """
        given = {
            id(x.given): values[n] for n, x in self.sites.items() if n in values and not x.is_free
        }
        call = tree_map(
            lambda x: self.host.ops.asarray(given[id(x)], x) if id(x) in given else x,
            (self.args, self.kwargs),
        )
        with self.host.hidden(), self.host.isolated(0), self.host.unvalidated():
            return self.again(call[0], call[1], self.values_of_params, values)

    @property
    def deterministics(self) -> dict[str, Array]:
        messages = self.messages.items()
        return {name: x["value"] for name, x in messages if self.host.is_deterministic(x)}

    def take_as_coupled(self, names: tuple[str, ...]) -> None:
        """Note that plain code couples these sites, as `note_coupled` does for `couple`."""
        self.coupled, self.sites = names, dict(self.sites)
        for name in self.sites.keys() & names:
            self.note_coupled(name)

    @property
    def arrays(self) -> list[Array]:
        """The arrays among the model's arguments."""
        leaves = tree_leaves((self.args, self.kwargs))
        return [x for x in leaves if getattr(x, "ndim", 0) > 0]

    @property
    def values_of_params(self) -> Params:
        return {name: param.value for name, param in self.params.items()}

    @property
    def failed_without_rows(self) -> bool:
        """Whether the run stopped after a site, inside a `data_plate` that got no data."""
        return self._is_in_lone_row and bool(self.sites)

    @property
    def left_behind(self) -> list[str]:
        """The params that a network still holds as it did when `fit` trained a copy of them."""
        unbound = {name: x.value for name, x in self.params.items() if name in self._defaults}
        return [n for n, x in unbound.items() if self.host.was_left_behind(self.messages[n], x)]

    @property
    def declared_couplings(self) -> dict[str, CouplingArgs]:
        """The arguments of each `couple` statement."""
        return {name: site.coupling for name, site in self.sites.items() if site.coupling}

    @property
    def couplings(self) -> dict[str, CouplingArgs]:
        """The couplings, with those of the `energies` as `couple` would have been given them."""
        energies = self.energies or {}
        found = {n: x for n, x in self.declared_couplings.items() if n not in energies}
        for name, energy in energies.items():
            for i, x in enumerate(energy.couplings):
                ends = zip((x.left, x.right), x.statistics, strict=True)
                left, right = (Operand(self.sites[end].value, end, s) for end, s in ends)
                found[f"{name} ({i})" if i else name] = CouplingArgs(
                    left, x.weight, right, x.pattern
                )
        return found

    def label(self, argument: Argument) -> str:
        """The site that observes an argument, or else a name for it as a covariate."""
        array = arguments((self.args, self.kwargs)).get(argument)
        sites = [n for n, site in self.sites.items() if array is not None and site.given is array]
        return sites[0] if sites else f"argument {argument}"

    def expected_columns(self, found: Mapping[Argument, Names]) -> dict[Argument, Names]:
        """The columns that the params were learned from, for each argument in `found`.

        A covariate may come by position or by keyword, so it is known by its names too.
        """
        return {k: self._expected(self.label(k), names) for k, names in found.items()}

    def _expected(self, label: str, found: Names) -> Names:
        if label in self.columns:
            return self.columns[label]
        for other, names in self.columns.items():
            is_comparable = are_strings(found) or not {label, other} & self.sites.keys()
            if is_comparable and set(names) == set(found):
                return names
        if any(param.is_bound for param in self.params.values()):
            warn_if_shuffled(found, f"the data for {label!r}")
        return found

    @contextmanager
    def lone_row(self) -> Iterator[None]:
        """A context that notes the statements within it, in `in_lone_row`."""
        earlier, self._is_in_lone_row = set(self.sites), True
        yield
        self._is_in_lone_row = False
        self.in_lone_row |= self.sites.keys() - earlier

    def add_alias(self, value: Any, view: View) -> None:
        """Note that the array `value` stands for a site."""
        self._aliases.append((value, view))

    def note_coupled(self, name: str) -> None:
        """Note that `couple` takes a site, which gives it any family that needs a coupling."""
        site = self.sites[name]
        if site.info.coupled is not None:
            self.sites[name] = replace(site, info=site.info.once_coupled())

    def view(self, value: Any) -> View | None:
        """The site that `value` stands for. An array keeps its identity, so none is guessed."""
        views = {view.source: view for alias, view in self._aliases if alias is value}
        if len(views) > 1:
            raise ValueError(
                f"One array is observed at the sites {quoted(sorted(views))}, so it is unclear "
                "which of them is meant. Use the value that `sample` returns."
            )
        return next(iter(views.values()), None)

    def _view_of_layer(self, name: str) -> View:
        """The view of a site that has its layer's units, in their order."""
        return View(name, is_one_hot=self.sites[name].info.is_index)

    @property
    def _pads(self) -> bool:
        return self.adds_row and self._is_in_lone_row and not self.has_data_plate

    def _described(self, message: Message) -> SiteInfo:
        """A statement's distribution, without any axis of rows that this trace gave its inputs."""
        info = self.host.describe(message, self.messages)
        return replace(info, batch_shape=()) if self._pads and info.batch_shape == (1,) else info

    def _before(self, message: Message) -> None:
        self.asked_for_key |= message["type"] == "prng_key"
        if (name := message.get("name")) in self.ignored:
            return
        if message["type"] in ("param", FROZEN, "mutable") and name in self.param_values:
            message["value"] = self.param_values[name]
        elif message["value"] is not None:
            return
        elif message["type"] == "param":
            if self._defaults.get(name, (None,))[0] is None:
                had_asked = self.asked_for_key
                value, is_trained = self.host.initial_value(message, self.use_store)
                self.asked_for_key = had_asked
                self._defaults[name] = placed_param(self.host, value), is_trained
            message["value"] = self._defaults[name][0]
        elif message["type"] == "sample" and self.host.is_site(message):
            info = self._described(message)
            message["value"] = self.host.stand_in(info) if info.family or info.coupled else None
            self._defaults[name] = (message["value"], False)

    def _after(self, message: Message) -> None:
        if (name := message.get("name")) in self.ignored:
            return
        if message["type"] in ("param", FROZEN):
            self._add_param(name, message)
        elif message["type"] == "sample" and self.host.is_site(message):
            self._add_site(name, message)
        if name is not None:
            self.messages[name] = message

    def _add_param(self, name: str, message: Message) -> None:
        value = self.param_values.get(name, message["value"])
        message["value"] = self.host.as_declared(message, value)
        default, is_trained = self._defaults.get(name, (None, False))
        if message["value"] is not None and name not in self.params:
            is_bound, value = is_trained or value is not default, self.host.plain(value)
            follow_device(self.host, value)
            constraint, is_frozen = self.host.constraint(message), message["type"] == FROZEN
            self.params[name] = Param(value, constraint, is_bound, is_frozen)

    def _add_site(self, name: str, message: Message) -> None:
        if name in self.sites:
            raise ValueError(f"The model uses the site name {name!r} twice. Rename one.")
        info, given = self._described(message), message["value"]
        codes = None if info.predictor is None else self.view(info.predictor.codes)
        parent = codes.source if codes and codes == self._view_of_layer(codes.source) else None
        if name in self._defaults and not message["is_observed"]:
            stand_in = self._defaults[name][0]
            given = None if stand_in is None or stand_in is given else given
        if given is None and info.codec is None:  # free counts can only be held as their family
            info = info.once_coupled()
        if given is not None and not info.is_factor and _is_wrapped(self.host, given):
            self.add_alias(given, View(name))
            what, names = f"The values for site {name!r}", self.columns.get(name)
            message["value"] = given = in_order(given, names, what, _column_axis(info))
        if not info.is_factor:
            message["value"] = self.host.site_value(
                self.site_values.get(name, message["value"]), info
            )
            self.add_alias(message["value"], View(name))
        infer = message["infer"]
        site = Site(
            name,
            info,
            message["fn"],
            message["value"],
            given,
            infer.get(PARTIAL),
            infer.get(COUPLING),
            parent,
        )
        if self._pads:
            site = self._padded(site, message)
        self.sites[name] = site
        follow_device(self.host, (info.declared, site.coupling and site.coupling.weight))
        if given is not None and not info.is_factor:
            self.add_alias(given, View(name))
            self._check_width(site, tuple(site.value.shape))
        if site.partial is not None:
            self._check_width(site, tuple(site.partial.shape))

    def _padded(self, site: Site, message: Message) -> Site:
        """Give the model a site's value with an axis of rows, and return the site with none."""
        if site.coupling is not None:
            left, right = (
                x._replace(value=x.value[0]) if x.value.shape[:-1] == (1,) else x
                for x in site.coupling.operands
            )
            return replace(site, coupling=site.coupling._replace(left=left, right=right))
        if site.info.is_factor:
            return site
        value = site.value[0] if tuple(site.value.shape) == (1, *site.shape) else site.value
        message["value"] = value[None]
        self.add_alias(message["value"], View(site.name))
        return replace(site, value=value)

    def _check_width(self, site: Site, shape: Shape) -> None:
        """Refuse misshapen values here, before the host broadcasts them or the model trips."""
        event, family = site.info.event_shape, site.info.family
        if event and shape[-len(event) :] != event:
            is_grouped = bool(family and family.is_discrete and family.event_dim)
            error = ShapeError(
                f"Site {site.name!r} needs rows of shape {event}, but it got a batch of shape "
                f"{shape}. Reshape them to (rows, {', '.join(map(str, event))}), or change the "
                "size of the layer."
                + " Encode labels one-hot."
                * (is_grouped and not site.info.is_index)
            )
            error.found, error.columns = shape, self.columns.get(site.name)
            error.flattens = shape[1:] if event == (math.prod(shape[1:]),) else None
            raise error
        if event and shape == event and site.info.batch_shape == shape[:1]:
            alike = [x for x in self.arrays if len(x) == shape[0]]
            if len(alike) == 1 and alike[0] is site.given:
                raise ValueError(
                    f"Site {site.name!r} got values of shape {shape}, with no row axis, so the "
                    f"plate took its {shape[0]} units for rows. For one row, pass values[None], "
                    "or table.iloc[[i]]."
                )


@dataclass(frozen=True, eq=False)
class WithRowAxis(Wrapper):
    """A model whose networks need an axis of rows, even when it is called with no data."""

    host: Host
    model: Model
    keeps_the_density = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (trace := active_trace(self.host)) is not None:
            trace.adds_row = True
        return self.model(*args, **kwargs)


def run_with_any_row_axis(trace: ModelTrace) -> ModelTrace:
    """Run a trace. If the model fails on sites that have no rows, run it again with one row."""
    try:
        return trace.run()
    except Exception as error:
        if trace.adds_row or not trace.failed_without_rows:
            raise
        try:
            return replace(trace, model=WithRowAxis(trace.host, trace.model)).run()
        except Exception:  # then that was not the cause
            raise error from error.__cause__


def _column_axis(info: SiteInfo) -> int:
    return -max(len(info.event_shape), 1)


def _is_wrapped(host: Host, x: Any) -> bool:
    """Whether an observed value, which may not have come as an argument, is yet to be converted."""
    if type(x) is np.ndarray:
        return x.dtype.kind not in "biuf"
    if isinstance(x, list | tuple):
        return all(map(host.ops.is_concrete, tree_leaves(x)))
    return not is_native(host.ops, x) and is_array_like(x)


def active_trace(host: Host) -> ModelTrace | None:
    """The trace that is running the calling model, if there is one."""
    trace = _ACTIVE.get()
    if trace is not None and trace.host.name != host.name:
        raise _wrong_host(trace.host.name, host.name)
    return trace


def _wrong_host(reader: str, writer: str) -> TypeError:
    return TypeError(
        f"This model is written with {_HOSTS[writer]}'s primitives, but it was given to "
        f"ebmppl.{reader}. Use ebmppl.{writer} throughout."
    )
