"""The mode of any continuous layers, by accelerated proximal gradient (Beck and Teboulle 2009).

Each row finds its own step size, and drops its momentum whenever that points downhill
(O'Donoghue and Candès 2015).
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ebmppl.arrays import Array, Shape, tree_map
from ebmppl.density.priors import ScaleMixture
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.posteriors.iteration import Budget, by_row, iterate


class _State(NamedTuple):
    values: Values
    ahead: Values
    """The point to which the momentum leads, where the next gradient is taken."""
    age: Array
    step: Array


def solve(
    target: Target, rows: Shape, budget: Budget, start: Values | None
) -> tuple[Values, Array]:
    """The mode of each row, and whether each ran out of steps before reaching it."""
    ops, xp = target.ops, target.ops.xp
    sharp = {x.name: x.prior for x in target.layers if x.prior is not None and x.prior.is_sharp}
    smooth = target.with_layers(replace(target[name], prior=None) for name in sharp)
    preconditioner = {layer.name: _curvature(target, layer) for layer in target.layers}
    zeros = {
        x.name: xp.broadcast_to(ops.asarray(0, target.offset), (*rows, x.size))
        for x in target.layers
    }

    def dot(a: Values, b: Values, power: int = 0) -> Array:
        return total((a[name] * b[name] * preconditioner[name] ** power).sum(-1) for name in a)

    def size(force: Values) -> Array:
        return dot(force, force, -1) ** 0.5

    def own_terms(values: Values) -> Array:
        return total(layer.score(values[layer.name]) for layer in smooth.layers)

    first_pull = size(ops.grad(smooth.log_density, zeros))
    floor = 30 * xp.finfo(first_pull.dtype).eps * first_pull

    def advance(_: None, state: _State, count: Any) -> tuple[_State, Array]:
        old, ahead, age, step = state
        strides = {name: step[..., None] / preconditioner[name] for name in ahead}
        gradient = ops.grad(smooth.log_density, ahead)
        moved = tree_map(lambda x, stride, g: x + stride * g, ahead, strides, gradient)
        new = {n: sharp[n].shrunk(x, strides[n]) if n in sharp else x for n, x in moved.items()}
        log_density, new_gradient = ops.value_and_grad(smooth.log_density, new)
        change, progress = _minus(new, ahead), _minus(new, old)
        # Unlike a test on the log densities, one on the gradients isn't swamped by rounding.
        fits = step * dot(_minus(gradient, new_gradient), change) <= 1.001 * dot(change, change, 1)
        fits = fits & xp.isfinite(log_density)
        age = xp.where(dot(change, progress, 1) < 0, 0.0, age + 1)
        momentum = (age / (age + 3))[..., None]
        onward = tree_map(lambda x, d: x + momentum * d, new, progress)
        kink = tree_map(lambda a, b, stride: (a - b) / stride, moved, new, strides)
        restraint = size(_minus(kink, ops.grad(own_terms, new)))
        limit = budget.tolerance * xp.where(restraint > 0, restraint, first_pull) + floor
        taken, refused = _State(new, onward, age, 1.05 * step), state._replace(step=0.5 * step)
        is_moving = (~fits | (size(_minus(new_gradient, kink)) > limit)) & xp.isfinite(first_pull)
        return by_row(fits, taken, refused), is_moving

    values, zero = zeros if start is None else start, xp.zeros_like(first_pull)
    state, is_unconverged = iterate(
        advance, None, _State(values, values, zero, zero + 1), rows, budget
    )
    return state.values, is_unconverged


def _minus(a: Values, b: Values) -> Values:
    return tree_map(lambda x, y: x - y, a, b)


def _curvature(target: Target, layer: Layer) -> Array:
    """Each unit's curvature under its declared terms, so that steps suit any scale of weights."""
    terms = [link.curvature(link.precision) for link in target.links_from(layer.name)]
    if (link := target.link_to(layer.name)) is not None:
        terms.append(link.precision)
    if isinstance(layer.prior, ScaleMixture) and not layer.prior.is_sharp:
        terms.append(layer.prior.base_precision)
    curvature = total([layer.natural.precision, *terms])
    if layer.prior is not None:
        curvature = layer.prior.shared_in_groups(curvature)
    return target.ops.xp.where(curvature > 0, curvature, 1.0)
