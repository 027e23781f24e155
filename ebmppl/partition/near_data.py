"""Importance sampling from a mixture of conditionals, one for each of some rows of data.

Annealing can lose a mode for good, but the data know where most modes are. With a few dozen hidden
units the mixture covers those well. With many it covers next to nothing, and log Z comes out low.
"""

from __future__ import annotations

import math

from ebmppl.arrays import Array, Key, backend, compiled
from ebmppl.density.exact import log_mass
from ebmppl.density.graph import summable
from ebmppl.density.target import Target, Values, total
from ebmppl.kernels.base import advance, batch_shape_of, start
from ebmppl.kernels.sweeps import BlockGibbs

_NUM_SWEEPS = 5


def applies(target: Target, visible: Values) -> bool:
    """Whether the model is discrete, with its visible layers on one side and the rest opposite."""
    is_plain = target.remainder is None and not target.links
    is_bipartite = all((c.left in visible) != (c.right in visible) for c in target.couplings)
    is_discrete = all(x.family.is_discrete and x.mask is None for x in target.layers)
    return bool(visible) and is_plain and is_bipartite and is_discrete


@compiled()
def weighted_draws(key: Key, target: Target, visible: Values) -> tuple[Values, Array]:
    """Draw the layers that `summable` leaves, once for each row, with each draw's log weight."""
    ops, rows = backend(key), batch_shape_of(visible)
    start_key, sweep_key, draw_key, hidden_key = ops.split(key, 4)
    chains = start(start_key, target, BlockGibbs(), rows, visible)
    values = advance(sweep_key, target, BlockGibbs(), chains, _NUM_SWEEPS, tune=False)[1].values
    components = target.given({n: x for n, x in values.items() if n not in visible})
    draws = components.sample(draw_key, rows)
    scores = total(
        draws[x.name] @ ops.xp.broadcast_to(x.natural.linear, (*rows, x.size)).mT
        - x.log_normalizer()
        for x in components.layers
    )
    bases = [x.family.log_base_measure(draws[x.name]) for x in components.layers]
    scores = total([scores, *(x.sum(-1)[..., None] for x in bases if x is not None)])
    posterior = target.given(draws)
    log_weights = log_mass(posterior) - ops.logsumexp(scores, -1) + math.log(rows[0])
    joint, summed = draws | posterior.sample(hidden_key, rows), summable(target)
    return {name: x for name, x in joint.items() if name not in summed}, log_weights
