"""The guides that iterate on each row, and the choice of one when the caller makes none."""

from __future__ import annotations

from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target
from ebmppl.errors import check_count, check_positive
from ebmppl.posteriors import mean_field, modes
from ebmppl.posteriors.iteration import Budget
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.protocol import Model
from ebmppl.ppl.tracing.assembly import TracedModel

_MAX_ROW_BITS, _MAX_INCOMPLETE_BITS = 16, 12
_TOLERANCE, MAX_STEPS = 1e-3, 2000


def is_cheap_to_sum(batch: Batch, posterior: Target) -> bool:
    """Whether a posterior has few enough states to be summed when no exact sum is asked for.

    The limit is lower with missing values, where each state costs a pass over the whole row.
    """
    return exact.plan(posterior).num_states <= 2 ** (
        _MAX_INCOMPLETE_BITS if batch.known else _MAX_ROW_BITS
    )


class MAPGuide(BoundGuide):
    """The mode of the posterior over continuous codes: h = argmin −log p(x, h), for each row.

    The penalty is the model's declared prior. Under a Laplace, `GroupLaplace` or Exponential one,
    the codes have exact zeros. One layer of such codes under `LinearNormal` is solved by an active
    set or by ADMM, Normal codes directly, and anything else by accelerated proximal gradient. Under
    a prior that isn't log-concave, such as Student's t, the mode is a local one.

    Args:
        model: a model function.
        locality: μ for local coordinate coding (Yu, Zhang and Gong 2009). It adds the penalty
            μ Σⱼ |hⱼ| · |x − atom j|² / noise scale², so that each row is coded by the atoms near
            it, and the atoms learn to lie among the rows.
        tolerance: a row is done when the forces on its codes balance to within this share of the
            prior's own force. Each unit's force is measured on the scale of its atom.
        max_steps: the most steps for any row. `encode` warns if that is too few.
    """

    def __init__(
        self,
        model: Model,
        *,
        locality: float = 0.0,
        tolerance: float = _TOLERANCE,
        max_steps: int = MAX_STEPS,
    ) -> None:
        budget, is_plain = checked_budget(tolerance, max_steps), locality == 0
        local = None if is_plain else modes.LocalMode(budget, check_positive("locality", locality))
        super().__init__(model, local or modes.Mode(budget))


class MeanFieldGuide(BoundGuide):
    """The factorized posterior that maximizes a closed-form lower bound, for each row.

    Discrete units are independent, and each spike stays with its slab (Goodfellow, Courville and
    Bengio 2012). Normal or sparse codes under `LinearNormal` get one joint Normal, whose
    covariance is fixed by the dictionary and the prior's scale. That is exact for a Gaussian model
    with one hidden layer, and loose for codes far out in a prior's tail. No step lowers the bound.
    It is the ELBO, except that a sparse prior or a `LinearBernoulli` child makes it lower still.

    Args:
        model: a model function.
        tolerance: a row is done when a full update would move no mean by more than this; for a
            real unit, by this share of its size and spread.
        max_steps: the most sweeps for any row. `encode` warns if that is too few.
    """

    def __init__(
        self, model: Model, *, tolerance: float = _TOLERANCE, max_steps: int = MAX_STEPS
    ) -> None:
        super().__init__(model, mean_field.MeanField(checked_budget(tolerance, max_steps)))


def first_that_applies(traced: TracedModel, *guides: BoundGuide) -> BoundGuide | None:
    return next((guide for guide in guides if guide.why_unsupported(traced) is None), None)


def iterative_guide(model: Model, traced: TracedModel) -> BoundGuide | None:
    """The guide that `encode` defaults to: modes for sparse codes, and otherwise means.

    It is None where an exact sum is cheap, or where neither guide applies.
    """
    batch = traced.batch
    if is_cheap_to_sum(batch, batch.unobserved(batch.leaves)):
        return None
    host = traced.trace.host
    modes, means = MAPGuide.on(host)(model), MeanFieldGuide.on(host)(model)
    is_sparse = any(layer.prior is not None for layer in batch.hidden)
    return first_that_applies(traced, *[modes] * is_sparse, means)


def checked_budget(tolerance: float, max_steps: int) -> Budget:
    return Budget(check_positive("tolerance", tolerance), check_count("max_steps", max_steps))
