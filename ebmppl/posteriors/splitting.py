"""The mode of one layer of sparse codes under Normal children, by over-relaxed ADMM.

Each step solves the quadratic part exactly, so unlike shrinkage it is not slowed by a dictionary
whose atoms overlap (Boyd, Parikh, Chu, Peleato and Eckstein 2011).
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ebmppl.arrays import Array, Shape, backend, tree_map
from ebmppl.density.target import Target, Values
from ebmppl.density.terms import Layer
from ebmppl.posteriors.iteration import Budget, iterate

_RELAXATION = 1.8
_STRIDE = 5
"""The number of steps between tests of convergence, each of which costs one more step."""


class _Rows(NamedTuple):
    """The ADMM problem for a batch of rows.

    Below, A is the whitened dictionary with its atoms at length 1, and A'A = V · diag(s) · V'.
    """

    layer: Layer
    data: Array
    """The whitened data, times V."""
    gains: Array
    """The gain along each column of V, 1 / (s + rho)."""
    step: Array
    """The proximal step size of each unit: 1 / rho, on the scale of its atom."""
    floor: Array
    """The least imbalance that rounding allows."""


def applies(target: Target) -> bool:
    """Whether the target is one sparse layer, with dense Normal children of shared precision."""
    layer, *others = target.layers
    is_alone = not (others or target.couplings) and target.remainder is None
    is_shared = all(link.is_normal and link.precision.ndim == 1 for link in target.links)
    is_sharp = layer.prior is not None and layer.prior.is_sharp
    is_dense = bool(target.links) and all(link.pattern is None for link in target.links)
    return is_alone and is_sharp and is_shared and is_dense


def solve(
    target: Target, rows: Shape, budget: Budget, start: Values | None
) -> tuple[Values, Array]:
    """The mode of each row, and whether each ran out of steps before reaching it."""
    (layer,), ops, xp = target.layers, target.ops, target.ops.xp
    assert layer.prior is not None
    atoms, data = _whitened(target, rows)
    lengths = xp.sqrt(layer.prior.shared_in_groups((atoms * atoms).sum(-1)))
    lengths = xp.where(lengths > 0, lengths, 1.0)
    spectrum, basis = _spectrum(atoms / lengths[:, None])
    forward, data = atoms @ basis, data @ basis
    backward = (forward / lengths[:, None] ** 2).mT

    # The best rho follows the ratio of the penalty to the row's correlations with the atoms. The
    # constants were fitted on image patches, over a fortyfold range of penalties.
    pull = xp.sqrt((data * data) @ spectrum)[..., None]
    penalty = (1 / (layer.prior.scale * lengths)).mean(-1)[..., None]
    rho = xp.clip(1.8 * (penalty * layer.size**0.5 / pull) ** 0.7, 1e-4, 5.0)
    rho = rho + (layer.natural.precision / lengths**2).mean(-1)[..., None]
    floor = 30 * xp.finfo(data.dtype).eps * pull[..., 0]
    problem = _Rows(layer, data, 1 / (spectrum + rho), 1 / (rho * lengths**2), floor)

    def advance(rows: _Rows, y: Array, count: Any) -> tuple[Array, Array]:
        def step(_: Any, y: Array) -> Array:
            z = _shrunk(rows, y)
            difference = z - y
            correction = ((rows.data - (z + difference) @ forward) * rows.gains) @ backward
            return y + _RELAXATION * (difference + correction)

        y = ops.loop(count, step, y)
        z = _shrunk(rows, y)
        restraint = (y - z) / (rows.step * lengths)
        imbalance = ((rows.data - z @ forward) @ backward) * lengths - restraint
        return y, _norm(imbalance) > budget.tolerance * _norm(restraint) + rows.floor

    z = xp.zeros_like(problem.step) if start is None else start[layer.name]
    pulled = z + ((data - z @ forward) @ backward) * (1 / rho)
    y = z + (pulled - _shrunk(problem, pulled))
    y, is_unconverged = iterate(advance, problem, y, rows, budget, _STRIDE, _narrowed)
    return {layer.name: _shrunk(problem, y)}, is_unconverged


def _whitened(target: Target, rows: Shape) -> tuple[Array, Array]:
    """The atoms and the data, over the units of all the children, at unit noise."""
    xp, atoms, data = target.ops.xp, [], []
    for link in target.links:
        root = link.precision**0.5
        atoms.append(link.weight * root)
        data.append(xp.broadcast_to((link.value - link.bias) * root, (*rows, len(root))))
    return xp.concat(atoms, axis=-1), xp.concat(data, axis=-1)


def _spectrum(atoms: Array) -> tuple[Array, Array]:
    """The squared singular values and the right singular vectors, from the smaller side."""
    xp = backend(atoms).xp
    atoms = xp.where(xp.isfinite(atoms), atoms, 0.0)  # torch would raise, where JAX gives NaN
    if len(atoms) < atoms.shape[-1]:
        span, triangle = xp.linalg.qr(atoms.mT)
        spectrum, basis = _spectrum(triangle.mT)
        return spectrum, span @ basis
    spectrum, basis = xp.linalg.eigh(atoms.mT @ atoms)
    return xp.clip(spectrum, min=0.0), basis


def _shrunk(rows: _Rows, y: Array) -> Array:
    """The proximal step of all the layer's own terms."""
    layer, step = rows.layer, rows.step
    assert layer.prior is not None
    if layer.is_bare:
        return layer.prior.shrunk(y, step)
    share = 1 / (1 + step * layer.natural.precision)
    return layer.prior.shrunk(share * (y + step * layer.natural.linear), share * step)


def _norm(x: Array) -> Array:
    return backend(x).xp.linalg.vector_norm(x, axis=-1)


def _narrowed(rows: _Rows, index: Array) -> _Rows:
    layer = tree_map(lambda x: x[index] if x.ndim > 1 and len(x) > 1 else x, rows.layer)
    return _Rows(layer, *(x[index] for x in rows[1:]))
