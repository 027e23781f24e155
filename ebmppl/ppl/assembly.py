"""Turn a recording into a `Target`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ebmppl.arrays import Array, Shape, backend, tree_map
from ebmppl.density.target import Batch, Target, total
from ebmppl.density.terms import Coupling, Layer
from ebmppl.ppl.host import default_float
from ebmppl.ppl.layout import find_layout
from ebmppl.ppl.recording import Pairing, Recording, Site
from ebmppl.ppl.roles import Roles


@dataclass(frozen=True)
class Declaration:
    """What one call of a model declares."""

    recording: Recording
    batch: Batch
    rows: Shape
    row_weight: float
    prior: Array
    """The log-probability of the statements outside the plate, such as a penalty on a weight."""

    @property
    def target(self) -> Target:
        return self.batch.model


def assemble(recording: Recording, roles: Roles) -> Declaration:
    """The same density as the host's trace gives, term for term."""
    roles.check()
    rows, row_weight = find_layout(recording, roles)
    ops, zero = recording.host.ops, _zero(recording)
    layers: dict[str, Layer] = {}
    per_row, priors, couplings = [zero], [zero], []
    for name in roles.layers:
        layers[name], constant = _layer(recording.sites[name], len(rows), zero)
        per_row.append(constant)
    for site in recording.sites.values():
        if site.pairing and any(x.source in layers for x in site.pairing.operands):
            couplings += _couple(site.pairing, _strength(site, zero), layers, zero)
        elif site.name not in layers:
            term = _constant(site, zero)
            if rows and site.about.batch_shape[: len(rows)] == rows:
                per_row.append(term.reshape((*rows, -1)).sum(-1))
            else:
                (priors if rows else per_row).append(term.sum())

    target = Target(tuple(layers.values()), tuple(couplings), zero)
    has_covariates = roles.has_covariates or bool(target.batch_shape)
    offset = total(per_row + priors)
    if roles.visible and not has_covariates:
        offset = offset.reshape((-1,))[0]  # the plate only repeated it
    visible = {
        name: layers[name].flattened(ops.asarray(recording.sites[name].value, zero))
        for name in roles.visible
    }
    batch = Batch(replace(target, offset=offset), visible, has_covariates)
    return Declaration(recording, batch, rows, row_weight, total(priors))


def _zero(recording: Recording) -> Array:
    """A zero in the widest floating dtype of the biases and weights, and at least float32."""
    ops = recording.host.ops
    biases = [site.about.declared.bias for site in recording.sites.values() if site.about.declared]
    arrays = [ops.asarray(x) for x in biases] + [p.weight for p in recording.pairings.values()]
    floats = [
        x for x in arrays if ops.xp.isdtype(x.dtype, "real floating") and x.dtype.itemsize >= 4
    ]
    widest = (
        max(floats, key=lambda x: x.dtype.itemsize) if floats else default_float(recording.host)
    )
    return ops.asarray(0, widest)


def _strength(site: Site, like: Array) -> Array | None:
    strength = site.about.strength
    return None if strength is None else backend(like).asarray(strength, like)


def _flat(x: Array, shape: Shape, like: Array) -> Array:
    """Broadcast to (..., *shape) and flatten to (..., size), with no leading axis of length 1."""
    ops = backend(like)
    x = ops.asarray(x, like)
    if x.ndim == 1 and tuple(x.shape) == shape:
        return x
    leading = tuple(x.shape[: max(x.ndim - len(shape), 0)])
    x = ops.xp.broadcast_to(x, (*leading, *shape))
    while leading[:1] == (1,):
        leading = leading[1:]
    return x.reshape((*leading, -1))


def _layer(site: Site, num_row_axes: int, like: Array) -> tuple[Layer, Array]:
    """The site's layer, and the constant that normalizes its own distribution."""
    assert site.about.declared is not None
    xp, shape = backend(like).xp, site.shape[num_row_axes:]
    family, *parameters = site.about.declared
    natural = family.natural(*tree_map(lambda x: _flat(x, shape, like), parameters))
    constant = -family.log_normalizer(natural).sum(-1)
    if (strength := _strength(site, like)) is not None:
        natural, constant = (
            tree_map(lambda x: strength[..., None] * x, natural),
            strength * constant,
        )
    if site.partial is None:
        return Layer(site.name, family, shape, natural), constant
    partial = _flat(site.partial, shape, like)
    mask = ~xp.isnan(partial)
    return Layer(site.name, family, shape, natural, xp.where(mask, partial, 0.0), mask), constant


def _couple(
    pairing: Pairing, strength: Array | None, layers: dict[str, Layer], like: Array
) -> list[Coupling]:
    """The coupling of two layers; or none, with a fixed operand folded into the other's bias."""
    ops = backend(like)
    left, right = (x.source if x.source in layers else "" for x in pairing.operands)
    coupling = Coupling(left, right, ops.asarray(pairing.weight, like), strength)
    if left and right:
        return [coupling]
    fixed, name = (pairing.right, left) if left else (pairing.left, right)
    layers[name] = coupling.applied_to(layers[name], ops.asarray(fixed.value, like))
    return []


def _constant(site: Site, like: Array) -> Array:
    """The log-probability of a statement that no layer affects."""
    term, strength = (
        backend(like).asarray(site.distribution.log_prob(site.value), like),
        _strength(site, like),
    )
    return term if strength is None else strength * term
