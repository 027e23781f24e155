"""What `fit` chooses when the caller doesn't."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ebmppl.arrays import tree_leaves
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.errors import warn
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import ChainFree, Objective
from ebmppl.objectives.contrastive import Contrastive
from ebmppl.objectives.contrastive_divergence import ContrastiveDivergence
from ebmppl.objectives.exact_likelihood import ExactLikelihood
from ebmppl.objectives.guide_only import GuideOnly
from ebmppl.objectives.persistent_cd import PersistentCD
from ebmppl.objectives.wake_sleep import WakeSleep
from ebmppl.posteriors.base import MAX_TRAINING_BITS
from ebmppl.ppl.atoms import dictionaries
from ebmppl.ppl.guide import Guide
from ebmppl.ppl.guides import AmortizedGuide, MAPGuide, MeanFieldGuide, first_that_applies
from ebmppl.ppl.host import Model, Optimizer
from ebmppl.ppl.losses import Loss
from ebmppl.ppl.preparation import Start

_EXACT_BUDGET = 2**18
"""The default objective is exact if log Z takes no more unit evaluations than this."""

_MAX_LINKED_BITS = 8
"""Each state of competing units costs a pass over their children."""

_MAX_SPREAD, _MANY_STEPS = 100, 10

_EPSILON, _DEEP_EPSILON, _DEEP_GAIN = 1e-8, 3e-3, 0.2
"""For weights between hidden units. Adam's full steps would grow one strong direction in them, from
a tiny gradient or from a jolt, and mean field then sticks along it whatever the data."""

_PLAIN_RATE, _SWAMPING_EPSILON = 0.1, 1e6
"""With this ε, and steps as many times larger, Adam is plain gradient descent."""


def default_guide(model: Model, start: Start, loss: Loss | None) -> Guide | None:
    """None where the hidden layers can be summed out."""
    declaration, batch = start.declaration, start.declaration.batch
    posterior = (batch.whole if batch.log_z is None else batch).posterior
    host, is_belief_net = declaration.recording.host, not all(x.is_normal for x in posterior.links)
    is_deep = is_belief_net and len(posterior.layers) > 1 and posterior.remainder is None
    network = AmortizedGuide._on(host)(model, "layerwise" if is_deep else None)
    if loss is not None and isinstance(loss._objective, WakeSleep):
        return network
    if loss is not None and isinstance(loss._objective, ChainFree):
        return None
    max_bits = _MAX_LINKED_BITS if posterior.links else MAX_TRAINING_BITS
    if exact.plan(posterior).num_states <= 2**max_bits:
        return None
    guides = [MeanFieldGuide._on(host)(model), network][:: -1 if is_belief_net else 1]
    # At a mode, a scale or a dictionary of free length would run off to the edge of its range.
    are_shapes_only = set(start.learned) <= {*dictionaries(declaration), *start.biases.values()}
    if are_shapes_only and any(layer.prior is not None for layer in posterior.layers):
        guides.insert(0, MAPGuide._on(host)(model))
    return first_that_applies(declaration, *guides)


def default_objective(start: Start, batch_size: int, has_guide: bool) -> Objective:
    """The exact log Z where it is cheap; otherwise PCD, or CD if rows differ."""
    batch = start.declaration.batch
    if not start.learned:
        return GuideOnly()
    copies = batch_size if batch.has_covariates else 1
    if copies * exact.cost(batch.core) <= _EXACT_BUDGET:
        return ExactLikelihood()
    if not batch.has_covariates:
        # Where hidden units set a precision, a sweep changes the chains' scale only a little.
        is_slow = not all(coupling.is_bilinear for coupling in batch.model.couplings)
        num_steps = _MANY_STEPS if is_slow or batch.known else 1
        return PersistentCD(BlockGibbs(), num_chains=100, num_steps=num_steps)
    posterior = batch.whole.posterior
    if not has_guide and (posterior.couplings or posterior.links or posterior.non_conjugate):
        return ExactLikelihood()
    return ContrastiveDivergence(BlockGibbs(), num_steps=10)


def default_learning_rate(num_units: int, num_steps: int) -> float:
    """Fitted to held-out likelihoods of RBMs with 100 to 1,300 units.

    Adam moves every weight by about the same amount, so a larger model's fields move faster.
    """
    return min(0.1, 0.7 * num_units ** (-2 / 3)) * min(1, (10_000 / num_steps) ** 0.25)


def default_optimizer(
    rule: Objective, start: Start, has_guide: bool, learning_rate: float | None, num_steps: int
) -> tuple[Optimizer, dict[str, float]]:
    """Adam, and for some params the share of its steps that they are to take.

    Persistent chains already lag the parameters. With momentum too, the two oscillate.
    """
    batch, recording = start.declaration.batch, start.declaration.recording
    _warn_if_unscaled(batch)

    def rate(names: Iterable[str]) -> float:
        """A network, in the model or the guide, has units too."""
        sides = [
            side for name in names for x in tree_leaves(start.params[name]) for side in x.shape
        ]
        return default_learning_rate(max(batch.model.size, 1, *sides), num_steps)

    is_enhanced = isinstance(rule, Contrastive) and rule.adjustments.enhanced_gradient
    usual = _PLAIN_RATE if is_enhanced else rate(recording.params)
    if isinstance(rule, PersistentCD):
        # Gaps follow the params at once, and the chains lag, so each update amplifies the last.
        usual *= _known_share(batch) ** (2 if rule.num_steps < _MANY_STEPS else 1)
    peak, encoder = learning_rate or usual, start.params.keys() - recording.params
    step_sizes = 0.5 * peak * (1 + np.cos(np.linspace(0, np.pi, num_steps, endpoint=False)))
    gains = (
        {}
        if learning_rate or rate(encoder) >= peak
        else dict.fromkeys(encoder, rate(encoder) / peak)
    )
    is_deep = has_guide and bool(start.learned and batch.whole.posterior.couplings)
    if is_deep:
        gains |= dict.fromkeys(_inner_weights(start), _DEEP_GAIN)
    momentum = 0.0 if isinstance(rule, PersistentCD) else 0.9
    epsilon = _DEEP_EPSILON if is_deep else _EPSILON
    if is_enhanced:
        # It moves each bias so as to offset its weights' moves. Scaling each entry would undo that.
        step_sizes, epsilon = step_sizes * _SWAMPING_EPSILON, _SWAMPING_EPSILON
    return recording.host.adam(step_sizes, momentum, epsilon), gains


def _known_share(batch: Batch) -> float:
    gaps = sum(int((~batch.model.ops.to_numpy(mask)).sum()) for mask in batch.known.values())
    return 1 - gaps / sum(math.prod(x.shape) for x in batch.visible.values())


def _inner_weights(start: Start) -> list[str]:
    """The params that are themselves weights between hidden units."""
    recording, hidden = (
        start.declaration.recording,
        {x.name for x in start.declaration.batch.hidden},
    )
    inner = [
        x.weight for x in recording.pairings.values() if {x.left.source, x.right.source} <= hidden
    ]
    free = {
        n: recording.params[n].value
        for n in start.learned
        if recording.params[n].constraint is None
    }
    return [n for n, x in free.items() if any(recording.host.same_array(x, w) for w in inner)]


def _warn_if_unscaled(batch: Batch) -> None:
    for link in batch.model.links:
        if link.is_normal and link.child in batch.visible:
            spread = float(batch.model.ops.to_numpy(batch.visible[link.child]).var(0).mean() ** 0.5)
            if 0 < spread < 1 / _MAX_SPREAD or spread > _MAX_SPREAD:
                warn(
                    f"The data for {link.child!r} have a standard deviation of {spread:.3g}, but "
                    "the default optimizer's steps suit one near 1. Standardize them."
                )
