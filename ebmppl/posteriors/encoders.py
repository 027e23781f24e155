"""A caller's network as an encoder that gives one value for a layer of codes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ebmppl.arrays import Array, Key, Shape
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network, visible_inputs

T = TypeVar("T")


class _Form(NamedTuple):
    """A way to hand a network its rows, and to read its result."""

    inputs: list[Array]
    shapes: list[Shape]
    """The shapes that a row of the result may have, besides a flat one."""
    is_channels_last: bool = False


def first_weights(network: Network, key: Key, batch: Batch) -> Weights:
    """A network's first weights, refused unless they give codes of the right shape."""

    def checked(form: _Form) -> Weights:
        weights = network.init(key, form.inputs, batch.hidden[0].size)
        _codes(network, weights, batch, form)
        return weights

    return _in_the_first_form(checked, network, batch)


def codes(network: Network, weights: Weights, batch: Batch) -> Values:
    """The network's codes for the rows."""
    found = _in_the_first_form(lambda x: _codes(network, weights, batch, x), network, batch)
    return {batch.hidden[0].name: found}


def _codes(network: Network, weights: Weights, batch: Batch, form: _Form) -> Array:
    result, size, count = network(weights, form.inputs), batch.hidden[0].size, len(form.inputs[0])
    shape = tuple(getattr(result, "shape", ()))
    if shape not in [(count, *x) for x in (*form.shapes, (size,))]:
        raise ValueError(
            f"The encoder must return {size} codes for each of {count} rows, in one array of shape "
            f"{(count, *form.shapes[0])}, but its result has the shape {shape}."
        )
    if form.is_channels_last and result.ndim > 2:
        result = batch.model.ops.moveaxis(result, -1, 1)
    return result.reshape((*batch.rows, size))


def _in_the_first_form(use: Callable[[_Form], T], network: Network, batch: Batch) -> T:
    """Use the rows as their site holds them or, if that fails under a convolution, as images."""
    (layer,), inputs = batch.hidden, visible_inputs(batch)
    stencils: list[Any] = [x.pattern for x in batch.model.links_from(layer.name) if x.pattern]
    try:
        return use(_Form(inputs, [layer.shape]))
    except Exception as error:
        if not stencils or len(inputs) > 1 or stencils[0].input_pool_size > 1:
            raise
        as_rows = f"On flat rows, of shape {tuple(inputs[0].shape)}, it failed too: {error}"
    images, maps = inputs[0].reshape((-1, *stencils[0].image_shape)), stencils[0].grid
    if network.is_channels_last:
        images, maps = batch.model.ops.moveaxis(images, 1, -1), (*maps[1:], maps[0])
    try:
        return use(_Form([images], [maps], network.is_channels_last))
    except Exception as error:
        error.add_note(f"The encoder got images of shape {tuple(images.shape)}. {as_rows}")
        raise
