"""Normal layers that are coupled to each other, taken as one multivariate Normal."""

from __future__ import annotations

import numpy as np

from ebmppl.arrays import Array
from ebmppl.density.families import HALF_LOG_TWO_PI
from ebmppl.density.target import Target, total
from ebmppl.density.terms import Layer


def coupled_normals(target: Target) -> tuple[Layer, ...]:
    """The Normal layers that have a Normal neighbour."""
    normal = {layer.name for layer in target.layers if layer.natural.precision is not None}
    return tuple(
        x for x in target.layers if x.name in normal and target.neighbours(x.name) & normal
    )


def is_proper(target: Target) -> Array | bool:
    """Whether the joint precision of the coupled Normal layers is positive definite.

    Nothing can be said of a layer that the remainder touches, so those are passed over.
    """
    rest = target.remainder
    opaque = () if rest is None else (*rest.sites, *rest.children)
    layers = tuple(x for x in coupled_normals(target) if x.name not in opaque)
    return target.ops.xp.isfinite(_precision_factor(target, layers)).all() if layers else True


def _precision_factor(target: Target, layers: tuple[Layer, ...]) -> Array:
    """The Cholesky factor of the free units' joint precision; NaN if the model is improper.

    A clamped unit gets a row and column of the identity, so that the shape stays fixed.
    """
    rows = [_joined(target, [_block(target, a, b) for b in layers], -1, 2) for a in layers]
    return target.ops.cholesky(_joined(target, rows, -2, 2))


def log_normalizer(target: Target, layers: tuple[Layer, ...]) -> Array:
    """Integrate over `layers`, whose only neighbours are each other.

    For the linear parameter a and precision Λ = LL' this is |L⁻¹a|²/2 − log|L| + n log √(2π).
    """
    xp = target.ops.xp
    clamped = {x.name: x.value for x in layers if x.value is not None}
    terms, linears = [], []
    for layer in layers:
        linear = target.with_fields(layer, clamped).natural.linear
        linears.append(linear * _free(target, layer))
        terms.append(HALF_LOG_TWO_PI * _free(target, layer).sum(-1))
        if layer.name in clamped:  # half of each coupling between clamped units, from either end
            halved = layer.shifted(0.5 * (linear - layer.natural.linear))
            terms.append(halved.score(clamped[layer.name]))
    factor = _precision_factor(target, layers)
    whitened = _joined(target, linears, -1, 1)[..., None, :] @ xp.linalg.inv(factor).mT
    log_determinant = xp.log(xp.linalg.diagonal(factor)).sum(-1)
    return 0.5 * (whitened * whitened)[..., 0, :].sum(-1) - log_determinant + total(terms)


def _free(target: Target, layer: Layer) -> Array:
    """1 for each free unit and 0 for each clamped one."""
    return target.ops.asarray(
        np.ones(layer.size) if layer.mask is None else ~layer.mask, target.offset
    )


def _block(target: Target, a: Layer, b: Layer) -> Array:
    ops = target.ops
    block = ops.asarray(np.zeros((a.size, b.size)), target.offset)
    for coupling in target.couplings:
        if {coupling.left, coupling.right} == {a.name, b.name}:
            strength = 1 if coupling.strength is None else coupling.strength[..., None, None]
            block = block - strength * coupling.matrix_from(a.name)
    free = _free(target, a)
    block = block * free[..., :, None] * _free(target, b)[..., None, :]
    if a is not b:
        return block
    diagonal = free * a.natural.precision + (1 - free)
    return block + diagonal[..., None] * ops.asarray(np.eye(a.size), target.offset)


def _joined(target: Target, parts: list[Array], axis: int, core_ndim: int) -> Array:
    """Concatenate along one of the last `core_ndim` axes, broadcasting the axes before them."""
    xp = target.ops.xp
    batch = np.broadcast_shapes(*(tuple(part.shape[:-core_ndim]) for part in parts))
    full = [xp.broadcast_to(part, (*batch, *part.shape[-core_ndim:])) for part in parts]
    return xp.concat(full, axis=axis)
