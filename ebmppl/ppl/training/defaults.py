"""What `fit` chooses when the caller doesn't."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ebmppl.arrays import tree_leaves
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.room import check_room
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives.base import Objective
from ebmppl.objectives.contrastive import Contrastive
from ebmppl.objectives.contrastive_divergence import ContrastiveDivergence
from ebmppl.objectives.exact_likelihood import ExactLikelihood
from ebmppl.objectives.guide_only import GuideOnly
from ebmppl.objectives.persistent_cd import MANY_STEPS, PersistentCD
from ebmppl.posteriors.base import MAX_TRAINING_BITS, Inference
from ebmppl.posteriors.free_bits import FreeBits, couplings_of
from ebmppl.posteriors.iteration import Budget
from ebmppl.posteriors.mean_field import MeanField
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.iterative import MAPGuide, MeanFieldGuide, first_that_applies
from ebmppl.ppl.guides.learned import AmortizedGuide
from ebmppl.ppl.host.protocol import Model, Optimizer
from ebmppl.ppl.training.atoms import dictionaries
from ebmppl.ppl.training.preparation import Start

_EXACT_BUDGET = 2**18
"""The default objective is exact if log Z takes no more unit evaluations than this."""

_MAX_LINKED_BITS = 8
"""The most bits summed under links, where each state costs a pass over the children."""

_EPSILON, _DEEP_EPSILON, _DEEP_GAIN = 1e-8, 3e-3, 0.2
"""Adam's usual ε, and its ε and share of a step where weights join hidden units.

Full steps would grow one strong direction in those weights, from a tiny gradient or from a jolt,
and mean field then sticks along it whatever the data.
"""

_ALLOWANCE, _DEEP_BUDGET = 3e-4, Budget(tolerance=0.05, max_steps=8)
"""The nats of mean field's gap that a hidden unit has for free, and how far it then iterates."""

_WIDE_EPSILON, _WIDE = 3e-3, 128
"""Adam's ε for a discrete model with more visible and more hidden units than this.

Full steps would give large weights to the units that are hardly ever on, such as an image's border.
Those make modes which can hold nearly all the mass, and which no chain here can jump to.
"""

_BLOCK_EPSILON = 0.1
"""Adam's ε where each pair of labels has a block of weights.

Most pairs of states are rare. Full steps would turn their noise into large weights, and so into
modes far from the data, which the chains never visit. This ε is above the noise in any pair's
gradient, so each step shrinks with its gradient.
"""

_LABEL_STEPS = 5
"""The sweeps between updates where labels are coupled in blocks, or through real-valued units.

Runs of like labels, such as gaps, then come and go slowly, and one sweep would lag behind them.
"""

_SCHEDULE_BYTES = 32
"""The memory for each step's size, while the schedule is computed and handed to the host."""

_PLAIN_RATE, _SWAMPING_EPSILON = 0.1, 1e6
"""The step size for plain gradient descent, and an ε that turns Adam into it.

The steps must then be as many times larger as that ε.
"""


def default_guide(
    model: Model, start: Start, objective: Objective | None, is_smooth: bool
) -> BoundGuide | None:
    """Choose a guide, or None where the hidden layers can be summed out.

    If `is_smooth`, its codes need a gradient, which those of an iteration lack.
    """
    traced, batch = start.traced, start.traced.batch
    posterior = (batch.whole if batch.log_z is None else batch).posterior
    host, is_belief_net = traced.trace.host, not all(x.is_normal for x in posterior.links)
    is_deep = is_belief_net and len(posterior.layers) > 1 and posterior.remainder is None
    network = AmortizedGuide.on(host)(model, "layerwise" if is_deep else None)
    if objective is not None and objective.default_guide != "if needed":
        return network if objective.default_guide == "network" else None
    max_bits = _MAX_LINKED_BITS if posterior.links else MAX_TRAINING_BITS
    if exact.plan(posterior).num_states <= 2**max_bits:
        return None
    if is_smooth and network.why_unsupported(traced) is None:
        return network
    guides = [MeanFieldGuide.on(host)(model), network][:: -1 if is_belief_net else 1]
    # At a mode, a scale or a dictionary of free length would run off to the edge of its range.
    are_shapes_only = set(start.learned) <= {*dictionaries(traced), *start.biases.values()}
    if are_shapes_only and any(layer.prior is not None for layer in posterior.layers):
        guides.insert(0, MAPGuide.on(host)(model))
    return first_that_applies(traced, *guides)


def default_free_bits(inference: Inference, start: Start) -> FreeBits | None:
    """What to train by, where the default guide's own bound would switch off weak units."""
    posterior = start.traced.batch.whole.posterior
    if isinstance(inference, MeanField) and start.learned and couplings_of(posterior):
        return FreeBits(inference.budget, _ALLOWANCE, _DEEP_BUDGET)
    return None


def default_objective(start: Start, batch_size: int, has_guide: bool, jumps: bool) -> Objective:
    """Choose the exact likelihood where log Z is cheap; otherwise PCD, or CD if rows differ."""
    batch = start.traced.batch
    if not start.learned:
        return GuideOnly()
    copies = batch_size if batch.has_covariates else 1
    if copies * exact.cost(batch.core) <= _EXACT_BUDGET:
        return ExactLikelihood()
    if not batch.has_covariates:
        # Where hidden units set a precision, a sweep changes the chains' scale only a little.
        is_slow = not all(coupling.is_bilinear for coupling in batch.model.couplings)
        usual = _LABEL_STEPS if jumps and (_has_blocks(batch) or _has_label_factors(batch)) else 1
        num_steps = MANY_STEPS if is_slow or batch.known else usual
        return PersistentCD(BlockGibbs(), num_chains=100, num_steps=num_steps, jumps=jumps)
    posterior = batch.whole.posterior
    if not has_guide and (posterior.couplings or posterior.links or posterior.non_conjugate):
        return ExactLikelihood()
    return ContrastiveDivergence(BlockGibbs(), num_steps=10)


def default_learning_rate(num_units: int, num_steps: int) -> float:
    """Adam's first step size, fitted to held-out likelihoods of RBMs with 100 to 1,300 units.

    Adam moves every weight by about the same amount, so a larger model's fields move faster.
    """
    return min(0.1, 0.7 * num_units ** (-2 / 3)) * min(1, (10_000 / num_steps) ** 0.25)


def default_optimizer(
    objective: Objective,
    start: Start,
    has_guide: bool,
    learning_rate: float | None,
    num_steps: int,
    jumps: bool,
) -> tuple[Optimizer, dict[str, float]]:
    """Build Adam, and give for some params the share of its steps that they are to take.

    `jumps` is False for a run that began under 0.1.0's defaults.
    """
    batch, trace = start.traced.batch, start.traced.trace
    check_room(
        _SCHEDULE_BYTES * num_steps,
        f"The step sizes for {num_steps:,} steps",
        "Lower num_epochs, or raise batch_size.",
    )

    def rate(names: Iterable[str]) -> float:
        """The learning rate for these params. A network, in model or guide, has units too."""
        sides = [
            side for name in names for x in tree_leaves(start.params[name]) for side in x.shape
        ]
        return default_learning_rate(max(batch.model.size, 1, *sides), num_steps)

    usual = (
        _PLAIN_RATE if objective.centers_itself else rate(trace.params.keys() & start.params.keys())
    )
    has_blocks = jumps and objective.is_persistent and _has_blocks(batch)
    if has_blocks and not objective.centers_itself:
        usual = rate([])  # the length of a list of blocks is no number of units
    usual *= objective.rate_factor(batch)
    peak, encoder = learning_rate or usual, start.params.keys() - trace.params
    step_sizes = 0.5 * peak * (1 + np.cos(np.linspace(0, np.pi, num_steps, endpoint=False)))
    gains = (
        {}
        if learning_rate or rate(encoder) >= peak
        else dict.fromkeys(encoder, rate(encoder) / peak)
    )
    is_deep = has_guide and bool(start.learned and batch.whole.posterior.couplings)
    if is_deep:
        gains |= dict.fromkeys(_inner_weights(start), _DEEP_GAIN)
    is_wide = jumps and isinstance(objective, Contrastive) and _is_wide(batch)
    epsilon = max(
        _EPSILON, _WIDE_EPSILON * is_wide, _DEEP_EPSILON * is_deep, _BLOCK_EPSILON * has_blocks
    )
    if objective.centers_itself:
        # It moves each bias so as to offset its weights' moves. Scaling each entry would undo that.
        step_sizes, epsilon = step_sizes * _SWAMPING_EPSILON, _SWAMPING_EPSILON
    return trace.host.adam(step_sizes, objective.momentum, epsilon), gains


def _is_wide(batch: Batch) -> bool:
    """Whether a model is of coupled discrete layers, with many units both visible and hidden."""
    core = batch.core
    if core.remainder is not None or not all(x.family.is_discrete for x in core.layers):
        return False
    visible = sum(x.num_groups for x in core.layers if x.name in batch.visible)
    return min(visible, sum(x.num_groups for x in core.layers) - visible) > _WIDE


def _has_blocks(batch: Batch) -> bool:
    """Whether a full matrix couples a layer of labels, or of other groups of units, to itself."""
    model = batch.model
    within = [x.left for x in model.couplings if x.is_self and x.pattern is None]
    return any(model[name].family.group_size > 1 for name in within)


def _has_label_factors(batch: Batch) -> bool:
    """Whether visible labels are coupled to real-valued hidden units."""
    model = batch.model
    labels = [name for name in batch.visible if model[name].family.group_size > 1]
    hidden = {other for name in labels for other in model.neighbours(name)} - set(batch.visible)
    return any(not model[name].family.is_discrete for name in hidden)


def _inner_weights(start: Start) -> list[str]:
    """The params that are themselves weights between hidden units."""
    trace, hidden = (
        start.traced.trace,
        {x.name for x in start.traced.batch.hidden},
    )
    inner = [
        x.weight for x in trace.couplings.values() if {x.left.source, x.right.source} <= hidden
    ]
    free = {n: trace.params[n].value for n in start.learned if trace.params[n].constraint is None}
    return [n for n, x in free.items() if any(trace.host.same_array(x, w) for w in inner)]
