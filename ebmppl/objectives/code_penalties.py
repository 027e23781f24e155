"""Penalties on the codes of a batch, which a caller writes as functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from ebmppl.arrays import Array
from ebmppl.density.batch import Batch
from ebmppl.errors import quoted
from ebmppl.posteriors.base import Inference, WeightedInference

CodePenalties: TypeAlias = Mapping[str, Callable[..., Array]]
"""For each of some hidden sites, a function of its codes and of the model's arguments."""


def check_code_penalties(penalties: CodePenalties, batch: Batch, inference: Inference) -> None:
    """Refuse penalties that name no hidden site, or whose gradient would reach nothing."""
    hidden = [layer.name for layer in batch.hidden]
    if unknown := [name for name in penalties if name not in hidden]:
        raise ValueError(
            f"penalty has a function for {quoted(unknown)}, but the hidden sites are "
            f"{quoted(hidden)}. A function is for the codes of a site, and an ebm.Penalty for a "
            "param."
        )
    if penalties and not inference.has_smooth_codes:
        raise ValueError(
            "A penalty on codes needs their gradient, but this guide finds them by iterating. Give "
            "a guide that finds them in one pass, such as ebm.AmortizedGuide(model), with no "
            "refinements. Or make the penalty a factor in the model."
        )


def code_penalty(penalties: CodePenalties, batch: Batch, guide: WeightedInference) -> Array | float:
    """The term that the penalties add to each row's loss."""
    if not penalties:
        return 0.0
    codes, (args, kwargs) = (
        guide.inference.smooth_codes(batch, guide.weights),
        batch.inputs.call(batch),
    )
    terms = []
    for name, penalty in penalties.items():
        term = penalty(batch.model[name].unflattened(codes[name]), *args, **kwargs)
        if not batch.model.ops.is_array(term) or tuple(term.shape) not in ((), batch.rows):
            found = f"the shape {tuple(term.shape)}" if hasattr(term, "shape") else repr(term)
            raise ValueError(
                f"The penalty on {name!r} must give one of the host's arrays, with a number for "
                f"each of {batch.rows[0]} rows or one for them all, but its result has {found}. "
                "Sum over the units, and take the mean over any pairs of rows."
            )
        if getattr(codes[name], "requires_grad", False) and not term.requires_grad:
            raise ValueError(
                f"The penalty on {name!r} has no gradient, so it would change nothing. Compute it "
                "with torch alone, with no detach and no NumPy."
            )
        terms.append(term)
    return sum(terms, 0.0)
