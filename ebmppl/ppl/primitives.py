"""The statements that ebmppl adds to a model function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape
from ebmppl.density.edges import Pattern
from ebmppl.density.operators import Operator, Reordered
from ebmppl.density.statistics import Statistic
from ebmppl.errors import warn
from ebmppl.ppl.codecs import Index
from ebmppl.ppl.convolution import Convolution
from ebmppl.ppl.edge_list import EdgeList
from ebmppl.ppl.host import Host, default_float
from ebmppl.ppl.recording import PAIRING, Operand, Pairing, Recording, View, active_recording


def couple(
    host: Host, name: str, x: Array, weight: Array | EdgeList | Convolution, y: Array
) -> None:
    """Add the factor x' · weight · y to the log density, and record its structure.

    It means the same as `factor(name, ((x @ weight) * y).sum(-1))`. Because the structure is
    recorded, a layer that enters the model only through couplings gets exact conditionals.

    Args:
        name: the name of the factor.
        x: the value of a site, shaped (..., m), or its `square` or `spike`. It may be any other
            array too: a covariate, or a function of sites, which are then not conjugate.
        weight: a matrix of shape (m, n), an `EdgeList` or a `Convolution`. It may be any function
            of params.
        y: as `x`, shaped (..., n). If it is the same site, a symmetric matrix counts each pair
            twice, and an edge list once.
    """
    recording, ops = active_recording(host), host.ops
    views = [recording.view(z) if recording else None for z in (x, y)]
    left, right = (
        Operand(ops.asarray(z), view.source, view.statistic)
        if view
        else Operand(ops.asarray(z), None)
        for z, view in zip((x, y), views, strict=True)
    )
    pairing, shape = _checked(host, name, left, weight, right, recording)
    if recording is not None:
        for view in filter(None, views):
            recording.note_coupled(view.source)
        # Only an operation resolves the weight of a module that `with_params` has rebound.
        pairing = _in_site_order(host, pairing._replace(weight=pairing.weight[...]), views)
        host.deferred_factor(name, shape, lambda: _product(host, pairing), {PAIRING: pairing})
        return
    if host.factors_are_ignored():
        warn(
            f"The coupling {name!r} is masked out, as it is under Predictive, so its layers are "
            "drawn independently of each other. To sample the model, use "
            "ebm.run_chains(ebm.BlockGibbs(model))."
        )
    weight = host.on_gradient(pairing.weight, lambda: _warn_of_missing_log_z(name))
    host.factor(name, _product(host, pairing._replace(weight=weight)))


def data_plate(host: Host, *arrays: Any) -> AbstractContextManager[Any]:
    """A plate over the rows of the first array that isn't None, and nothing when all are.

    So one model function serves both for a batch of data and for sampling without any, and its
    draws have no stray axis.
    """
    recording = active_recording(host)
    for array in arrays:
        if array is not None:
            shape = np.shape(array)
            if not shape or not shape[0]:
                raise ValueError(
                    f"data_plate needs an array with at least one row, but it has shape "
                    f"{tuple(shape)}: no rows. To sample without data, pass None."
                )
            if recording is not None:
                recording.has_data_plate = True
            return host.plate("data", shape[0])
    return nullcontext()


def reshape(host: Host, x: Array, shape: Shape) -> Array:
    """Reshape the value of a site so that `couple` still knows it for that site's.

    It means the same as `x.reshape(shape)`. Use it to flatten an image, or several one-hot
    groups: `ebm.reshape(v, (*v.shape[:-2], -1))`.
    """
    reshaped = host.ops.asarray(x).reshape(shape)
    recording = active_recording(host)
    if recording is not None and (view := recording.view(x)) is not None:
        recording.add_alias(reshaped, view)
    return reshaped


def transpose(host: Host, x: Array, axes: Sequence[int]) -> Array:
    """Permute the axes of a site's value so that `couple` still knows it for that site's.

    If there are fewer `axes` than `x` has, they permute its last ones, so that one call serves with
    rows and without: `ebm.transpose(v, (2, 0, 1))` puts an image's channels first.
    """
    array, recording = host.ops.asarray(x), active_recording(host)
    lead = array.ndim - len(axes)
    if lead < 0 or sorted(axis + len(axes) * (axis < 0) for axis in axes) != list(range(len(axes))):
        raise ValueError(
            f"axes must be a permutation of the last axes of x, of shape {tuple(array.shape)}, "
            f"but they are {tuple(axes)}."
        )
    whole = (*range(lead), *(lead + axis % len(axes) for axis in axes))
    permuted = host.ops.xp.permute_dims(array, whole)[...]
    if recording is not None and (view := recording.view(x)) is not None:
        about = recording.sites[view.source].about
        rows = len(about.batch_shape)
        if array.shape[:rows] == about.batch_shape and whole[:rows] == tuple(range(rows)):
            order = np.reshape(
                view.order or range(math.prod(about.event_shape)), array.shape[rows:]
            )
            order = order.transpose([axis - rows for axis in whole[rows:]])
            recording.add_alias(permuted, view._replace(order=tuple(order.ravel().tolist())))
    return permuted


def square(host: Host, x: Array) -> Array:
    """x², which `couple` still knows for a Normal site's: its neighbours then set its precision.

    So `couple("p", ebm.square(v), -phi / 2, h)` adds `phi @ h` to the precision of v, and both
    layers keep their exact conditionals.
    """
    return _statistic(host, x, Statistic.SQUARE)


def spike(host: Host, x: Array) -> Array:
    """1 where x is not 0 and else 0, which `couple` still knows for a `SpikeAndSlab` site's.

    It has the shape of `x`, so the spike of a pool stands once for each of its slabs.
    """
    return _statistic(host, x, Statistic.SPIKE)


def _statistic(host: Host, x: Array, statistic: Statistic) -> Array:
    result, recording = statistic.of(host.ops.asarray(x)), active_recording(host)
    if recording is not None and (view := recording.view(x)) is not None:
        declared = recording.sites[view.source].about.declared
        if declared and view.statistic is Statistic.VALUE and statistic.suits(declared.family):
            recording.add_alias(result, view._replace(statistic=statistic))
    return result


def _in_site_order(host: Host, pairing: Pairing, views: list[View | None]) -> Pairing:
    """The same factor, with any permutation moved from the operands to the weight."""
    ops, (left, weight, right, pattern) = host.ops, pairing
    if pattern and left.source and left.source == right.source and not isinstance(pattern, Pattern):
        weight, pattern = pattern.dense(weight), None  # which is how a layer is coupled to itself
    if not any(view and view.order for view in views):
        return Pairing(left, weight, right, pattern)
    sizes = [operand.value.shape[-1] for operand in pairing.operands]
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
    return Pairing(left, weight, right._replace(value=ops.take(right.value, columns)), pattern)


def _product(host: Host, pairing: Pairing) -> Array:
    ops, weight = host.ops, pairing.weight
    like = weight if ops.xp.isdtype(weight.dtype, "real floating") else default_float(host)
    x, y = (ops.asarray(operand.value, like) for operand in pairing.operands)
    weight = ops.asarray(weight, like)
    return ((x @ weight if pairing.pattern is None else pairing.pattern.times(weight, x)) * y).sum(
        -1
    )


def _checked(
    host: Host, name: str, left: Operand, weight: Any, right: Operand, recording: Recording | None
) -> tuple[Pairing, Shape]:
    """The arguments of `couple`, and the shape of its factor."""
    for _, source, _ in (left, right):
        if recording and source and isinstance(recording.sites[source].about.codec, Index):
            raise ValueError(
                f"The coupling {name!r} uses the site {source!r}, which is Categorical: its value "
                "is an index, and multiplying by one means nothing. Use ebm.OneHot."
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
    if isinstance(weight, EdgeList | Convolution):
        weight, pattern = weight._resolved(host.ops, (x[-1], y[-1]), found)
    elif (shape := tuple((weight := host.ops.asarray(weight)).shape)) != (x[-1], y[-1]):
        raise ValueError(
            f"{found}, so its weight must have the shape {(x[-1], y[-1])}, but it has {shape}. "
            "Check the sizes of the layers and the data, and whether the weight is transposed. "
            "It can't differ by row."
        )
    try:
        return Pairing(left, weight, right, pattern), np.broadcast_shapes(x[:-1], y[:-1])
    except ValueError:
        raise ValueError(
            f"{found}, whose leading axes don't match. Both need the same rows. To couple a layer "
            "that has several axes of units, flatten it with ebm.reshape."
        ) from None


def _warn_of_missing_log_z(name: str) -> None:
    warn(
        f"A gradient is being taken through the weight of the coupling {name!r}. The host's own "
        "ELBO and NUTS leave out log Z, which depends on that weight, so they run away. Learn it "
        "with ebm.fit, or with PersistentCD, ContrastiveDivergence or ExactLikelihood as the loss. "
        "For a posterior over it, use ebm.normalized(model) or ebm.Exchange(model)."
    )
