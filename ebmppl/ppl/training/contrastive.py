"""The objectives that run chains, as a caller meets them."""

from __future__ import annotations

from ebmppl.errors import check_count, check_fraction, check_positive
from ebmppl.kernels.base import Kernel, PlainKernel
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.objectives import (
    contrastive_divergence,
    fast_persistent_cd,
    persistent_cd,
    replay_buffer,
)
from ebmppl.objectives.adjustments import Adjustments
from ebmppl.objectives.contrastive import Contrastive
from ebmppl.objectives.penalties import AnyPenalties
from ebmppl.posteriors.base import Inference
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.sampling.base import BoundKernel, check_kernel, inner_kernel
from ebmppl.ppl.sampling.mode_jumps import ModeJumps
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.training.centering import bias_params
from ebmppl.ppl.training.objectives import BoundObjective


class _Contrastive(BoundObjective):
    """An objective whose negative phase comes from the chains of a kernel."""

    core: Contrastive

    def _inner(self, kernel: BoundKernel) -> Kernel:
        fix = "; for fast weights, FastPersistentCD"
        return inner_kernel(self.host, kernel, type(self).__name__, fix, may_be_approximate=True)

    def check_applies(self, traced: TracedModel, guide: BoundGuide | None) -> Inference:
        inference = super().check_applies(traced, guide)
        if self.bound_kernel is not None:
            self.bound_kernel.check_applies(traced)
        if self.core.centers_itself and not _has_own_params(traced):
            raise ValueError(
                "enhanced_gradient moves weights and biases together, so it needs Bernoulli or "
                "one-hot layers and the couplings between them and nothing else, with each bias "
                "and each weight a param of its own. Leave it out: ebm.fit centers what it can."
            )
        return inference


def _has_own_params(traced: TracedModel) -> bool:
    """Whether a model is only indicator units and couplings, each bias and weight its own param."""
    trace, target = traced.trace, traced.target
    free = {n: x for n, x in trace.params.items() if x.constraint is None and not x.is_frozen}
    weights = {
        name
        for coupling in trace.couplings.values()
        for name, param in free.items()
        if coupling.pattern is None and trace.host.same_array(param.value, coupling.weight)
    }
    return (
        not (target.remainder or target.links or traced.batch.has_covariates)
        and all(layer.family.has_indicator_units for layer in target.layers)
        and len(set(bias_params(traced).values())) == len(target.layers)
        and len(weights) == len(trace.couplings) == sum(not c.is_self for c in target.couplings)
    )


class ContrastiveDivergence(_Contrastive):
    """CD-k (Hinton 2002): the gradient of F(v) − F(vₖ), where vₖ is k steps from the row v.

    It is biased for a small k, and it is the objective that suits covariates. Under `SVI`, the loss
    reports the negative pseudo-log-likelihood of the batch.

    Args:
        kernel: a kernel such as `BlockGibbs(model)`. It runs on the model being trained.
        num_steps: k.
        enhanced_gradient: whether to use the gradient of Cho, Raiko and Ilin (2011), which is the
            same whichever state of a unit is called 1. It takes the place of `fit`'s centering,
            and needs plain gradient steps, which `fit` then takes: Adam's would wreck it.
        sparsity_target: the share of the rows for which each hidden unit should be on.
        sparsity_weight: the weight of Σ KL(sparsity_target ‖ that share) in each row's loss.
        weight_decay: the weight of ½ Σ W² in each row's loss, over the couplings between layers.
        penalty: a `Penalty` for each of some params, or a function of a site's codes, by name.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        num_steps: int = 1,
        *,
        enhanced_gradient: bool = False,
        sparsity_target: float | None = None,
        sparsity_weight: float = 1.0,
        weight_decay: float = 0.0,
        penalty: AnyPenalties | None = None,
    ) -> None:
        settings = self._inner(kernel), check_count("num_steps", num_steps)
        if kernel.core.needs_tuning:
            raise ValueError(
                "ContrastiveDivergence starts new chains at every update, so they can't tune their "
                f"steps. Give {type(kernel).__name__} a step_size, or use PersistentCD."
            )
        extras = Adjustments(enhanced_gradient, sparsity_target, sparsity_weight, weight_decay)
        core = contrastive_divergence.ContrastiveDivergence(*settings, adjustments=extras)
        super().__init__(core, kernel, penalty)


class PersistentCD(_Contrastive):
    """PCD (Tieleman 2008): the gradient of F(v) − mean F(ṽ), over chains ṽ that are never reset.

    The chains start from rows of the data. Under `SVI`, they live in `objective.guide()`, and the
    loss reports the negative pseudo-log-likelihood of the batch.

    Args:
        kernel: a kernel such as `BlockGibbs(model)`. It runs on the model being trained. With
            `ModeJumps(model)`, which needs `fit`, the chains sweep and also jump as need be.
        num_chains: the number of persistent chains.
        num_steps: the steps that they take between updates.
        buffer_size: how many chains to keep in all, as a replay buffer (Du and Mordatch 2019).
            They then take turns, `num_chains` at a time.
        restart_rate: the probability that a chain starts again from noise when its turn comes, and
            from noise they then begin. That is uniform between the bounds of `Langevin`, and else
            each site's own distribution. It biases the model unless the chains mix quickly.
        enhanced_gradient, sparsity_target, sparsity_weight, weight_decay, penalty: as for
            `ContrastiveDivergence`.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        num_chains: int = 100,
        num_steps: int = 1,
        *,
        buffer_size: int | None = None,
        restart_rate: float = 0.0,
        enhanced_gradient: bool = False,
        sparsity_target: float | None = None,
        sparsity_weight: float = 1.0,
        weight_decay: float = 0.0,
        penalty: AnyPenalties | None = None,
    ) -> None:
        counts = check_count("num_chains", num_chains), check_count("num_steps", num_steps)
        extras = Adjustments(enhanced_gradient, sparsity_target, sparsity_weight, weight_decay)
        check_kernel(self.host, kernel)
        if isinstance(kernel, ModeJumps) and kernel.has_options:
            raise ValueError(
                "In training, fit gives ModeJumps its data and chooses its ladder. Leave both out."
            )
        jumps = isinstance(kernel, ModeJumps)
        inner = BlockGibbs() if jumps else self._inner(kernel)
        core = persistent_cd.PersistentCD(inner, *counts, adjustments=extras, jumps=jumps)
        if buffer_size is not None or restart_rate != 0:
            if jumps or not isinstance(inner, PlainKernel):
                raise ValueError(
                    f"Chains of {type(kernel).__name__} can't take turns or restart. Use "
                    "ebm.Langevin(model) or ebm.BlockGibbs(model)."
                )
            size = num_chains if buffer_size is None else buffer_size
            rate = 0.0 if restart_rate == 0 else check_fraction("restart_rate", restart_rate)
            buffer = check_count("buffer_size", size, minimum=num_chains), rate
            core = replay_buffer.ReplayBuffer(inner, *counts, *buffer, adjustments=extras)
        super().__init__(core, kernel, penalty)

    def check_for_svi(self, traced: TracedModel, guide: BoundGuide | None) -> Inference:
        if self.core.needs_jumps:
            raise ValueError(f"SVI can't run this kernel: {ModeJumps.why_not_composable}")
        return super().check_for_svi(traced, guide)


class FastPersistentCD(_Contrastive):
    """FPCD (Tieleman and Hinton 2009): `PersistentCD`, with fast weights that keep chains moving.

    The chains run under the model's weights plus θ, where θ ← decay · θ + step_size · gradient.
    That pushes them out of a mode even when the learning rate has become small. Only the negative
    phase sees θ, which averages 0 where the gradient does.

    Args:
        kernel, num_chains, num_steps: as for `PersistentCD`.
        step_size: how fast θ follows the gradient; by default 2.5 / units, and at most 0.05.
        decay: the share of θ that an update keeps.
        enhanced_gradient, sparsity_target, sparsity_weight, weight_decay, penalty: as for
            `ContrastiveDivergence`.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        num_chains: int = 100,
        num_steps: int = 1,
        *,
        step_size: float | None = None,
        decay: float = 0.95,
        enhanced_gradient: bool = False,
        sparsity_target: float | None = None,
        sparsity_weight: float = 1.0,
        weight_decay: float = 0.0,
        penalty: AnyPenalties | None = None,
    ) -> None:
        counts = check_count("num_chains", num_chains), check_count("num_steps", num_steps)
        step_size = None if step_size is None else check_positive("step_size", step_size)
        fast = step_size, check_fraction("decay", decay)
        extras = Adjustments(enhanced_gradient, sparsity_target, sparsity_weight, weight_decay)
        core = fast_persistent_cd.FastPersistentCD(
            self._inner(kernel), *counts, *fast, adjustments=extras
        )
        super().__init__(core, kernel, penalty)
