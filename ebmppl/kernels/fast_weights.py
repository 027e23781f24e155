"""The rates-FPCD sampler (Breuleux, Bengio and Vincent 2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ebmppl.arrays import Key, tree_map
from ebmppl.density.batch import Batch
from ebmppl.density.exact import log_mass
from ebmppl.density.shift import Shift
from ebmppl.density.target import Target, Values
from ebmppl.kernels.base import Info, Kernel, KernelState, Tune, batch_shape_of


class FastWeightsState(NamedTuple):
    """The state of `FastWeights`: the inner kernel's state, and each chain's fast weights."""

    inner: KernelState
    """The inner kernel's state, with an axis of one row after the chains', as a `Shift` needs."""
    fast: Shift
    rates: Shift
    """The moments of the data, with the hidden layers at their posterior."""

    @property
    def values(self) -> Values:
        return {name: x[..., 0, :] for name, x in self.inner.values.items()}


@dataclass(frozen=True)
class FastWeights(Kernel[FastWeightsState, Batch | None]):
    """Step under the weights plus a chain's own fast weights, which unlearn where it has been."""

    kernel: Kernel
    step_size: float
    decay: float

    is_invariant = can_be_a_block = False

    def init(self, target: Target, values: Values, data: Batch | None) -> FastWeightsState:
        assert data is not None
        visible = data.visible
        rates = Shift.zero(target).moments(target, lambda t: log_mass(t.given(visible)).mean())
        inner = self.kernel.init(target, tree_map(lambda x: x[..., None, :], values), None)
        return FastWeightsState(inner, Shift.zero(target, batch_shape_of(values)), rates)

    def step(
        self, key: Key, target: Target, state: FastWeightsState, tune: Tune
    ) -> tuple[FastWeightsState, Info]:
        chains = batch_shape_of(state.values)
        inner, _ = self.kernel.step(key, state.fast.applied_to(target), state.inner, tune)
        seen = state.fast.moments(target, lambda t: t.log_density(inner.values))
        fast = state.fast.pushed(state.rates.pushed(seen, -1), self.step_size, self.decay)
        new = FastWeightsState(inner, fast, state.rates)
        return new, {"lp": target.log_density(new.values), "fast_weight": fast.largest(chains)}
