"""The statements that ebmppl adds to a model function."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape
from ebmppl.errors import warn
from ebmppl.ppl.host import Host, default_float
from ebmppl.ppl.recording import PAIRING, Operand, Pairing, Recording, active_recording


def couple(host: Host, name: str, x: Array, weight: Array, y: Array) -> None:
    """Add the factor x' · weight · y to the log density, and record its structure.

    It means the same as `factor(name, ((x @ weight) * y).sum(-1))`. Because the structure is
    recorded, a layer that enters the model only through couplings gets exact conditionals.

    Args:
        name: the name of the factor.
        x: the value of a site, shaped (..., m). It may also be an array that no site affects,
            such as a covariate.
        weight: a matrix of shape (m, n): a param, or any function of params.
        y: as `x`, shaped (..., n).
    """
    recording, ops = active_recording(host), host.ops
    weight = ops.asarray(weight)
    left, right = (
        Operand(ops.asarray(z), recording.source(z) if recording else None) for z in (x, y)
    )
    pairing = Pairing(left, weight, right)
    shape = _checked_shape(name, pairing, recording)
    if recording is not None:
        # Only an operation resolves the weight of a module that `with_params` has rebound.
        pairing = pairing._replace(weight=weight[...])
        host.deferred_factor(name, shape, lambda: _product(host, pairing), {PAIRING: pairing})
        return
    if host.factors_are_ignored():
        warn(
            f"The coupling {name!r} is masked out, as it is under Predictive, so its layers are "
            "drawn independently of each other. To sample the model, use "
            "ebm.run_chains(ebm.BlockGibbs(model))."
        )
    weight = host.on_gradient(weight, lambda: _warn_of_missing_log_z(name))
    host.factor(name, _product(host, pairing._replace(weight=weight)))


def data_plate(host: Host, *arrays: Any) -> AbstractContextManager[Any]:
    """A plate over the rows of the first array that isn't None, and nothing when all are.

    So one model function serves both for a batch of data and for sampling without any, and its
    draws have no stray axis.
    """
    active_recording(host)
    for array in arrays:
        if array is not None:
            shape = np.shape(array)
            if not shape or not shape[0]:
                raise ValueError(
                    f"data_plate needs an array with at least one row, but it has shape "
                    f"{tuple(shape)}: no rows. To sample without data, pass None."
                )
            return host.plate("data", shape[0])
    return nullcontext()


def reshape(host: Host, x: Array, shape: Shape) -> Array:
    """Reshape the value of a site so that `couple` still knows it for that site's.

    It means the same as `x.reshape(shape)`. Use it to flatten an image, or several one-hot
    groups: `ebm.reshape(v, (*v.shape[:-2], -1))`.
    """
    reshaped = host.ops.asarray(x).reshape(shape)
    recording = active_recording(host)
    if recording is not None and (source := recording.source(x)) is not None:
        recording.add_alias(reshaped, source)
    return reshaped


def _product(host: Host, pairing: Pairing) -> Array:
    ops, weight = host.ops, pairing.weight
    like = weight if ops.xp.isdtype(weight.dtype, "real floating") else default_float(host)
    x, y = (ops.asarray(operand.value, like) for operand in pairing.operands)
    return ((x @ ops.asarray(weight, like)) * y).sum(-1)


def _checked_shape(name: str, pairing: Pairing, recording: Recording | None) -> Shape:
    """The shape of the factor."""
    for operand in pairing.operands:
        if (
            recording
            and operand.source
            and "Categorical" in (label := recording.sites[operand.source].about.label)
            and "OneHot" not in label
        ):
            raise ValueError(
                f"The coupling {name!r} uses the site {operand.source!r}, which is {label}: its "
                "value is an index, and multiplying by one means nothing. Use ebm.OneHot."
            )
    x, y = (tuple(operand.value.shape) for operand in pairing.operands)
    weight = tuple(pairing.weight.shape)
    left, right = (repr(o.source) if o.source else "an operand" for o in pairing.operands)
    found = f"The coupling {name!r} joins {left}, of shape {x}, and {right}, of shape {y}"
    if not x or not y:
        raise ValueError(
            f"{found}, but each needs an axis of units. Give a single unit the shape (1,), with "
            ".to_event(1), and a weight of shape (1, n)."
        )
    if weight != (x[-1], y[-1]):
        raise ValueError(
            f"{found}, so its weight must have the shape {(x[-1], y[-1])}, but it has {weight}. "
            "Check the sizes of the layers and the data, and whether the weight is transposed."
        )
    try:
        return np.broadcast_shapes(x[:-1], y[:-1])
    except ValueError:
        raise ValueError(
            f"{found}, whose leading axes don't match. Both need the same rows. To couple a layer "
            "that has several axes of units, flatten it with ebm.reshape."
        ) from None


def _warn_of_missing_log_z(name: str) -> None:
    warn(
        f"A gradient is being taken through the weight of the coupling {name!r}. The host's own "
        "ELBO and NUTS leave out log Z, which depends on that weight, so they run away. Learn it "
        "with ebm.fit, or with PersistentCD, ContrastiveDivergence or ExactLikelihood as the loss."
    )
