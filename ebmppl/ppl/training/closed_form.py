"""Find whether a run's gradient has a closed form: that of an RBM under persistent CD.

The model must come down to two layers of 0/1 units, whose matrix and biases are the params as the
optimizer holds them. How it was written makes no difference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, to_numpy, tree_leaves, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.families.finite import Binary
from ebmppl.density.terms import Layer
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.adjustments import Adjustments
from ebmppl.objectives.persistent_cd import PersistentCD
from ebmppl.ppl.host.protocol import Adam, Host, Params, UntraceableError
from ebmppl.ppl.training.centering import CenteringTerm
from ebmppl.ppl.training.plan import TrainingPlan

_FAR = 1e4
"""A size of params that lies beyond any clipping."""

Read = Callable[[Params], tuple[Batch, Array]]
"""From the optimizer's params, uncentered, to a batch and the part of the loss that no row has."""


class Form(NamedTuple):
    """How the params make up the model. Wherever there are two of a thing, the visible is first."""

    layers: tuple[str, str]
    matrix: str
    is_transposed: bool
    """Whether the param `matrix` has a row for each hidden unit."""
    biases: tuple[str | None, ...]
    constants: tuple[np.ndarray, ...]
    """The part of each layer's bias that is no param."""


def find_form(
    plan: TrainingPlan, centering: list[CenteringTerm], held: Params, read: Read
) -> Form | None:
    """The model's form, or None if the closed form wouldn't be the step that the plan asks for."""
    if not (_suits(plan) and _is_bipartite(batch := read(held)[0])):
        return None
    if (form := _form(plan.start.reader.host, batch, held, read)) is None:
        return None
    plain = {(form.biases[i], form.layers[1 - i]) for i in (0, 1)}
    is_plain = (
        (x.bias, x.other) in plain and x.bias_gain == 1 and not x.by_products for x in centering
    )
    return form if all(is_plain) else None


def _suits(plan: TrainingPlan) -> bool:
    """Whether the run's method is the one that the closed form takes, on rows as they are given."""
    objective, trace, batch = plan.objective, plan.start.traced.trace, plan.start.traced.batch
    return (
        plan.follows_units  # a run that 0.1.0 began keeps its random numbers
        and type(objective) is PersistentCD
        and (objective.kernel, objective.adjustments) == (BlockGibbs(), Adjustments())
        and isinstance(plan.optimizer, Adam)
        and plan.optimizer.momentum == 0
        and plan.guide is None
        and not plan.code_penalty
        and _is_bipartite(batch)
        and all(trace.params[name].constraint is None for name in plan.start.learned)
        and len(trace.arrays) == 1
        and all(trace.sites[name].given is trace.arrays[0] for name in batch.visible)
    )


def _is_bipartite(batch: Batch) -> bool:
    model, ops = batch.model, batch.model.ops
    is_plain = not (model.remainder or model.links or batch.known or batch.has_covariates)
    return (
        is_plain
        and (len(model.layers), len(batch.visible), len(model.couplings)) == (2, 1, 1)
        and all(map(_has_plain_bits, model.layers))
        and all(c.is_bilinear and not c.is_self for c in model.couplings)
        and all(c.strength is None and c.pattern is None for c in model.couplings)
        and all(x.dtype == ops.xp.float32 for x in tree_leaves(model))
        and ops.is_within_reach(model.offset)
    )


def _has_plain_bits(layer: Layer) -> bool:
    family = layer.family
    is_binary = isinstance(family, Binary) and family.states.tolist() == [[0], [1]]
    return (
        is_binary and layer.mask is None and family.log_base_measure(layer.natural.linear) is None
    )


def _form(host: Host, batch: Batch, held: Params, read: Read) -> Form | None:
    """Find the one param that each part depends on, and see that the part is just that param."""
    (visible,), (hidden,) = batch.visible, (x.name for x in batch.hidden)
    if not all(host.ops.is_array(x) and x.dtype == host.ops.xp.float32 for x in held.values()):
        return None

    def parts(held: Params) -> dict[str, Array]:
        batch, shared = read(held)
        biases = {n: batch.model[x].natural.linear for n, x in [("b", visible), ("c", hidden)]}
        return {"W": batch.model.couplings[0].matrix_from(visible), "shared": shared, **biases}

    try:
        sources = host.dependencies(lambda x: {n: [y] for n, y in parts(x).items()}, held)
    except UntraceableError:
        return None
    names = {part: name for part, own in sources.items() for name in own}
    is_one_each = sorted(x for own in sources.values() for x in own) == sorted(names.values())
    if not is_one_each or sorted(names.values()) != sorted(held) or "shared" in names:
        return None
    if "W" not in names or held[names["W"]].ndim != 2:
        return None
    probes = _probes(host, parts, held)
    constants = probes[0][1]
    for is_transposed in (False, True):
        if all(_is_identity(names, is_transposed, constants, *x) for x in probes):
            biases = names.get("b"), names.get("c")
            own = constants["b"], constants["c"]
            return Form((visible, hidden), names["W"], is_transposed, biases, own)
    return None


def _probes(host: Host, parts: Callable[[Params], Params], like: Params) -> list[Any]:
    """For params of 0, of a usual size and far off: those, the parts, and a gradient through them.

    The gradient is that of half the parts' sum of squares.
    """
    ops, rng = host.ops, np.random.default_rng(0)

    def half_square(held: Params) -> Array:
        return sum((x * x).sum() for x in parts(held).values()) / 2

    probe = ops.jit_shared(lambda held: (held, parts(held), ops.grad(half_square, held)))
    noise = {name: rng.standard_normal(tuple(x.shape), np.float32) for name, x in like.items()}
    points = ({n: ops.asarray(size * x) for n, x in noise.items()} for size in (0, 1, _FAR, -_FAR))
    return [tree_map(to_numpy, probe(x)) for x in points]


def _is_identity(
    names: dict[str, str], is_transposed: bool, constants: Any, held: Any, parts: Any, gradient: Any
) -> bool:
    """Whether each part is its param, plus a constant for a bias, and passes its gradient on."""

    def is_same(x: np.ndarray, part: str, constant: Any) -> bool:
        x = (x.T if is_transposed else x) if part == "W" else x.ravel()
        return x.shape == parts[part].shape and np.allclose(x + constant, parts[part], 1e-6, 1e-6)

    return all(
        is_same(held[name], part, 0 if part == "W" else constants[part])
        and is_same(gradient[name], part, 0)
        for part, name in names.items()
    )
