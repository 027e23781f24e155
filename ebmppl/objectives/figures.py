"""The figures to watch in training. Each is in nats for each row, and higher is better."""

from __future__ import annotations

from ebmppl.arrays import Array, Key
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values, total
from ebmppl.objectives import gaps
from ebmppl.objectives.monitor import pseudo_log_likelihood
from ebmppl.posteriors.base import Guided, Inference, Summed


def figure_names(batch: Batch, inference: Inference, has_log_z: bool) -> list[str]:
    """From the most telling down. `has_log_z` says whether an exact log Z is worth its cost."""
    if batch.log_z is not None:
        return [inference.figure]
    is_completed = gaps.are_out_of_reach(batch, inference)
    if is_completed and isinstance(inference, Summed):
        return ["pseudo_log_likelihood"]
    if isinstance(inference, Summed) and not batch.known:
        return [inference.figure] * has_log_z + ["pseudo_log_likelihood"]
    if has_log_z and not is_completed:
        return [inference.figure]
    is_conjugate = batch.visible.keys().isdisjoint(batch.model.non_conjugate)
    return ["reconstruction" if is_conjugate else "log_mass"]


def figure(name: str, key: Key, batch: Batch, guide: Guided, budget: int) -> Array:
    batch, known = gaps.within_reach(batch, guide.inference), batch.known
    if name == "pseudo_log_likelihood":
        return pseudo_log_likelihood(key, batch, budget, known)
    if name == "reconstruction":
        return _reconstruction(batch, guide, known)
    score = guide.inference.score(key, batch, guide.weights)
    return score if name == "log_mass" else score - exact.log_mass(batch.core)


def _reconstruction(batch: Batch, guide: Guided, known: Values) -> Array:
    """The log-probability of each known unit, given the rest of the row and the codes."""
    values, terms = batch.visible | guide.inference.codes(batch, guide.weights).means, []
    for name in batch.visible:
        layer, x = batch.model.conditional(name, values), values[name]
        if (coupling := batch.model.self_coupling(name)) is not None:
            layer = layer.shifted(coupling.field_from(name, x))
        if name in known:  # a gap that is held fixed adds nothing
            layer = layer.clamped(x, ~known[name])
        terms.append(layer.score(x) - layer.log_normalizer())
    return total(terms)
