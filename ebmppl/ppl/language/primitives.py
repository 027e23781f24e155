"""The statements that ebmppl adds to a model function."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Shape
from ebmppl.density.edges import Pattern
from ebmppl.density.operators import Operator, Reordered
from ebmppl.density.pair_blocks import PairBlocks
from ebmppl.density.statistics import Statistic
from ebmppl.errors import check_count
from ebmppl.ppl.host.codecs import Index
from ebmppl.ppl.host.protocol import DATA_PLATE, Hook, Host, Message, default_float
from ebmppl.ppl.language import misuse
from ebmppl.ppl.language.convolution import Convolution
from ebmppl.ppl.language.edge_list import EdgeList, name_units
from ebmppl.ppl.language.graphs import is_graph
from ebmppl.ppl.tracing.trace import COUPLING, CouplingArgs, ModelTrace, Operand, View, active_trace


class Structured(NamedTuple):
    """A weight for `couple`, from a ready-made model that has checked its shapes."""

    weights: Array
    pattern: Operator


def couple(host: Host, name: str, x: Array, weight: Any, y: Array) -> None:
    """Add the factor x' · weight · y to the log density, and record its structure.

    It means the same as `factor(name, ((x @ weight) * y).sum(-1))`. Because the structure is
    recorded, a layer that enters the model only through couplings gets exact conditionals.

    Args:
        name: the name of the factor.
        x: the value of a site, shaped (..., m), or its `square`, `spike` or `one_hot`. It may be
            any other array too: a covariate, or a function of sites, which are then not conjugate.
        weight: a matrix of shape (m, n), an `EdgeList` or a `Convolution`, which may be any
            function of params. Or a SciPy sparse matrix, which means what the dense one does. Or a
            dict of weights by pair or a networkx graph, which mean what their `EdgeList` does.
        y: as `x`, shaped (..., n). If it is the same site, a symmetric matrix counts each pair
            twice, and an edge list once.
    """
    trace, ops = active_trace(host), host.ops
    views = [trace.view(z) if trace else None for z in (x, y)]
    left, right = (
        Operand(ops.asarray(z), view.source, view.statistic)
        if view
        else Operand(ops.asarray(z), None)
        for z, view in zip((x, y), views, strict=True)
    )
    weight = EdgeList.of(weight) if is_graph(weight) else weight
    coupling, shape = _checked(host, name, left, weight, right, trace, views)
    rows = _in_its_plate(host, shape)

    def term(coupling: CouplingArgs) -> Array:
        return _product(host, coupling).reshape(rows)

    if trace is not None:
        for view in filter(None, views):
            trace.note_coupled(view.source)
        # Only an operation resolves the weight of a module that `with_params` has rebound.
        coupling = _in_site_order(host, coupling._replace(weight=coupling.weight[...]), views)
        host.deferred_factor(name, rows, lambda: term(coupling), {COUPLING: coupling})
        return
    weight = misuse.watched(host, f"coupling {name!r}", coupling.weight)
    with misuse.unwatched():
        host.factor(name, term(coupling._replace(weight=weight)))


def _in_its_plate(host: Host, rows: Shape) -> Shape:
    """The shape of a factor with these rows, in a plate that leaves the last axes to units."""
    dim, size = max(host.plates_in_force().items(), default=(-1, 0))
    return (*rows, *(1,) * (-1 - dim)) if rows == (size,) else rows


def data_plate(host: Host, *arrays: Any, dim: int | None = None) -> AbstractContextManager[Any]:
    """A plate over the rows of the first array that isn't None, and nothing when all are.

    So one model function serves both for a batch of data and for sampling without any, and its
    draws have no stray axis. For plates of units inside it, in place of `to_event`, give the
    axis of the rows as `dim`: -2 if each layer has one axis of units.
    """
    trace = active_trace(host)
    for array in arrays:
        if array is not None:
            shape = np.shape(array)
            if not shape or not shape[0]:
                raise ValueError(
                    f"data_plate needs an array with at least one row, but it has shape "
                    f"{tuple(shape)}: no rows. To sample without data, pass None."
                )
            plate = host.plate(DATA_PLATE[host.name], shape[0], dim)
            if trace is None:
                return _WatchedPlate(host, plate, misuse.EnergyWatch(host, has_rows=True))
            trace.has_data_plate = True
            return _WatchedPlate(host, plate, functools.partial(_check_rows, host, plate, shape[0]))
    if trace is None:
        return host.intercept(misuse.EnergyWatch(host, has_rows=False), lambda _: None)
    return trace.lone_row()


class _WatchedPlate:
    """The host's plate of rows, with a function that sees each message before the plate does."""

    def __init__(self, host: Host, plate: Any, watch: Hook) -> None:
        self._host, self._plate, self._watch = host, plate, watch

    def __enter__(self) -> Any:
        rows = self._plate.__enter__()
        self._handler = self._host.intercept(self._watch, lambda _: None)
        self._handler.__enter__()
        return rows

    def __exit__(self, *error: Any) -> None:
        self._handler.__exit__(*error)
        self._plate.__exit__(*error)
        if error[0] is None and isinstance(self._watch, misuse.EnergyWatch):
            self._watch.finish()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plate, name)


def _check_rows(host: Host, plate: Any, count: int, message: Message) -> None:
    """Name a site whose units the plate would take for rows."""
    if message["type"] != "sample" or message.get("done") or not host.is_site(message):
        return
    shape, axis = tuple(getattr(message["fn"], "batch_shape", ())), plate.dim
    if count > 1 and len(shape) >= -axis and shape[axis] not in (1, count):
        raise ValueError(
            f"Site {message['name']!r} has the batch shape {shape}, but the plate has "
            f"{count} rows. If that axis counts its units, give it .to_event(1)."
        )


def reshape(host: Host, x: Array, shape: Shape) -> Array:
    """Reshape the value of a site so that `couple` still knows it for that site's.

    It means the same as `x.reshape(shape)`. Use it to flatten an image, or several one-hot
    groups: `ebm.reshape(v, (*v.shape[:-2], -1))`.
    """
    reshaped = host.ops.asarray(x).reshape(shape)
    trace = active_trace(host)
    if trace is not None and (view := trace.view(x)) is not None:
        trace.add_alias(reshaped, view)
    return reshaped


def transpose(host: Host, x: Array, axes: Sequence[int]) -> Array:
    """Permute the axes of a site's value so that `couple` still knows it for that site's.

    If there are fewer `axes` than `x` has, they permute its last ones, so that one call serves with
    rows and without: `ebm.transpose(v, (2, 0, 1))` puts an image's channels first.
    """
    array, trace = host.ops.asarray(x), active_trace(host)
    lead = array.ndim - len(axes)
    if lead < 0 or sorted(axis + len(axes) * (axis < 0) for axis in axes) != list(range(len(axes))):
        raise ValueError(
            f"axes must be a permutation of the last axes of x, of shape {tuple(array.shape)}, "
            f"but they are {tuple(axes)}."
        )
    whole = (*range(lead), *(lead + axis % len(axes) for axis in axes))
    permuted = host.ops.xp.permute_dims(array, whole)[...]
    if trace is not None and (view := trace.view(x)) is not None:
        info = trace.sites[view.source].info
        rows = len(info.batch_shape)
        units = info.unit_shape if view.is_one_hot else info.event_shape
        if array.shape[:rows] == info.batch_shape and whole[:rows] == tuple(range(rows)):
            order = np.reshape(view.order or range(math.prod(units)), array.shape[rows:])
            order = order.transpose([axis - rows for axis in whole[rows:]])
            trace.add_alias(permuted, view._replace(order=tuple(order.ravel().tolist())))
    return permuted


def one_hot(host: Host, x: Array, num_states: int) -> Array:
    """The labels `x` as one-hot vectors, which `couple` still knows for a `Categorical` site's.

    The result is shaped (*x.shape, num_states). To couple a site of several labels, flatten it:
    `ebm.reshape(ebm.one_hot(z, q), (*z.shape[:-1], -1))`.
    """
    index, trace = Index(check_count("num_states", num_states)), active_trace(host)
    result = index.from_site(host.ops.asarray(x, default_float(host)))
    view = None if trace is None else trace.view(x)
    if trace is None or view is None or view.is_one_hot:
        return result
    codec = trace.sites[view.source].info.codec
    if isinstance(codec, Index):
        if codec != index:
            raise ValueError(
                f"Site {view.source!r} has {codec.num_classes} classes, but one_hot got "
                f"num_states={num_states}. Make them the same."
            )
        places = np.add.outer(np.multiply(view.order or (), num_states), range(num_states))
        order = tuple(places.ravel().tolist()) or None
        trace.add_alias(result, View(view.source, order, is_one_hot=True))
    return result


def square(host: Host, x: Array) -> Array:
    """The square of x, which `couple` still knows for a Normal site's.

    The site's neighbours then set its precision.

    So `couple("p", ebm.square(v), -phi / 2, h)` adds `phi @ h` to the precision of v, and both
    layers keep their exact conditionals.
    """
    return _statistic(host, x, Statistic.SQUARE)


def spike(host: Host, x: Array) -> Array:
    """The indicator of x ≠ 0, which `couple` still knows for a `SpikeAndSlab` site's.

    It has the shape of `x`, so the spike of a pool stands once for each of its slabs.
    """
    return _statistic(host, x, Statistic.SPIKE)


def _statistic(host: Host, x: Array, statistic: Statistic) -> Array:
    """Compute a statistic of x, and tell the trace if x is a site whose family has it."""
    result, trace = statistic.of(host.ops.asarray(x)), active_trace(host)
    if trace is not None and (view := trace.view(x)) is not None:
        declared = trace.sites[view.source].info.declared
        if (
            declared
            and view.statistic is Statistic.VALUE
            and statistic in declared.family.statistics
        ):
            trace.add_alias(result, view._replace(statistic=statistic))
    return result


def _in_site_order(host: Host, coupling: CouplingArgs, views: list[View | None]) -> CouplingArgs:
    """An equal coupling, with any permutation moved from the operands to the weight."""
    ops, (left, weight, right, pattern) = host.ops, coupling
    is_self = left.source and left.source == right.source
    if pattern and is_self and not isinstance(pattern, Pattern | PairBlocks):
        weight, pattern = pattern.dense(weight), None  # which is how a layer is coupled to itself
    if not any(view and view.order for view in views):
        return CouplingArgs(left, weight, right, pattern)
    sizes = [operand.value.shape[-1] for operand in coupling.operands]
    orders = [
        view.order if view and view.order else tuple(range(n))
        for view, n in zip(views, sizes, strict=True)
    ]
    if [len(order) for order in orders] != sizes:
        raise ValueError("Flatten a transposed site with ebm.reshape before coupling it.")
    rows, columns = map(np.argsort, orders)
    if pattern is None:
        weight = ops.take(ops.take(weight, rows, 0), columns)
    elif isinstance(pattern, Pattern):
        ends = np.take(orders[0], pattern.rows), np.take(orders[1], pattern.columns)
        pattern = Pattern(*ends, pattern.shape)
    else:
        pattern = Reordered(pattern, *orders)
    left = left._replace(value=ops.take(left.value, rows))
    return CouplingArgs(left, weight, right._replace(value=ops.take(right.value, columns)), pattern)


def _product(host: Host, coupling: CouplingArgs) -> Array:
    """The value of a coupling's factor, x' · weight · y."""
    ops, weight = host.ops, coupling.weight
    like = weight if ops.xp.isdtype(weight.dtype, "real floating") else default_float(host)
    x, y = (ops.asarray(operand.value, like) for operand in coupling.operands)
    weight = ops.asarray(weight, like)
    with ops.precisely():
        field = x @ weight if coupling.pattern is None else coupling.pattern.times(weight, x)
    return (field * y).sum(-1)


def _checked(
    host: Host,
    name: str,
    left: Operand,
    weight: Any,
    right: Operand,
    trace: ModelTrace | None,
    views: list[View | None],
) -> tuple[CouplingArgs, Shape]:
    """Check the arguments of `couple`, and return them with the shape of its factor."""
    for view in views:
        if trace and view and trace.sites[view.source].info.is_index and not view.is_one_hot:
            raise ValueError(
                f"The coupling {name!r} uses the site {view.source!r}, which is Categorical: its "
                "value is an index, and multiplying by one means nothing. Use ebm.OneHot, or "
                "couple ebm.one_hot(z, num_states)."
            )
    x, y = tuple(left.value.shape), tuple(right.value.shape)
    first, second = (repr(o.source) if o.source else "an operand" for o in (left, right))
    found = f"The coupling {name!r} joins {first}, of shape {x}, and {second}, of shape {y}"
    if not x or not y:
        raise ValueError(
            f"{found}, but each needs an axis of units. Give a single unit the shape (1,), with "
            ".to_event(1), and a weight of shape (1, n)."
        )
    pattern: Operator | None = None
    if isinstance(weight, EdgeList):
        is_self = _is_one_layer(left, right)
        weight, pattern, names = weight.resolved(host.ops, (x[-1], y[-1]), found, is_self)
        for view, own in zip(views, names, strict=True):
            if trace and view and own and _is_plain_vector(trace, view):
                name_units(trace, view.source, own)
    elif isinstance(weight, Structured):
        weight, pattern = host.ops.asarray(weight.weights), weight.pattern
    elif isinstance(weight, Convolution):
        weight, pattern = weight.resolved(host.ops, (x[-1], y[-1]), found)
    elif (shape := tuple((weight := host.ops.asarray(weight)).shape)) != (x[-1], y[-1]):
        raise ValueError(
            f"{found}, so its weight must have the shape {(x[-1], y[-1])}, but it has {shape}. "
            "Check the sizes of the layers and the data, and whether the weight is transposed. "
            "It can't differ by row."
        )
    try:
        return CouplingArgs(left, weight, right, pattern), np.broadcast_shapes(x[:-1], y[:-1])
    except ValueError:
        raise ValueError(
            f"{found}, whose leading axes don't match. Both need the same rows. To couple a layer "
            "that has several axes of units, flatten it with ebm.reshape."
        ) from None


def _is_one_layer(left: Operand, right: Operand) -> bool | None:
    """Whether both operands are the same values, or None if neither is known for a site's."""
    if left.value is right.value:
        return True
    return left[1:] == right[1:] if left.source or right.source else None


def _is_plain_vector(trace: ModelTrace, view: View) -> bool:
    return not view.order and len(trace.sites[view.source].info.unit_shape) == 1
