"""The steps of `fit`, as pure functions of its state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ebmppl import native
from ebmppl.arrays import Array, Key, compiled, tree_map
from ebmppl.density import propriety
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target, Values
from ebmppl.objectives import missing_values
from ebmppl.objectives.code_penalties import code_penalty
from ebmppl.objectives.penalties import total_penalty
from ebmppl.posteriors.base import WeightedInference
from ebmppl.ppl.data.conversion import as_call
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.language.data_scale import COLUMN_SCALE
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.training import atoms
from ebmppl.ppl.training.batches import TrainingData
from ebmppl.ppl.training.centering import Offsets, centering_terms, mean_fields
from ebmppl.ppl.training.closed_form import find_form
from ebmppl.ppl.training.plan import TrainingPlan
from ebmppl.ppl.training.readings import Readings
from ebmppl.ppl.training.shrinkage import Shrinkage
from ebmppl.ppl.training.state import TrainingState

if TYPE_CHECKING:
    from ebmppl.ppl.training.native_steps import NativeSteps


class Training:
    """The steps for one model, guide, objective and optimizer, which are compiled once.

    The optimizer holds the params as they would be on standardized data, and each one in `gains`
    divided by its gain, which scales its steps. Each process has its own key, chains and usage,
    and they share the rest.
    """

    def __init__(self, reader: ModelReader, plan: TrainingPlan, data: TrainingData) -> None:
        start, processes = plan.start, data.batches.processes
        self.optimizer, self.start, self._processes = plan.optimizer, start, processes
        self.objective = plan.objective.for_each_of(processes.size)
        self._reader, self._guide, self._gains = reader, plan.guide, plan.gains
        self._free_bits = plan.free_bits
        self._plan, self._data, self._num_rows = plan, data, data.source.total_weight
        self._host, self._ops = reader.host, reader.host.ops
        self._one_row, self._two_rows = as_call(start.probe[:1]), start.probe[:2]
        first = start.traced
        frozen = {name for name, x in first.trace.params.items() if x.is_frozen}
        self._frozen = {name: x for name, x in start.params.items() if name in frozen}
        self._units, layers = plan.units, {*first.target.names, *start.visible_means}
        self._centering = centering_terms(first.trace, start.biases, layers)
        self._shrinkage = Shrinkage.of(
            plan.penalty, first.trace, start.params, plan.units, self._num_rows
        )
        self._upkeep = atoms.Upkeep(first)
        self.readings = readings = Readings(start)
        self.run = readings.jit(self._run, processes.jit)
        self._reviewed, self._core = readings.jit(self._review), readings.jit(self._current_core)
        self._residuals = readings.jit(
            lambda params: self._upkeep.residuals(*self.read(params, start.probe.arrays))
        )
        self._computed_fields = readings.replayed(self._fields_from_the_model)
        self._native_steps = readings.renewed(self._find_native_steps)

    @property
    def native_steps(self) -> NativeSteps | None:
        """A quicker stand-in for `run`, if there is one for the model as it is now."""
        return self._native_steps() if self.readings.is_steady else None

    def initial_state(self, key: Key) -> TrainingState:
        key, chain_key = self._ops.split(self._processes.own_key(key))
        params, traced = self.start.params, self.start.traced
        constraints = {name: p.constraint for name, p in traced.trace.params.items()}
        constraints |= {} if self._guide is None else self._guide.constraints
        held = self._units.centered({n: x for n, x in params.items() if n not in self._frozen})
        held = self._units.scaled(self._shrinkage.expanded(held))
        held |= {
            name: tree_map(lambda x, g=gain: x / g, held[name])
            for name, gain in self._gains.items()
        }
        optimizer = self.optimizer.init(held, {name: constraints.get(name) for name in held})
        batch = self.readings.identified(traced.batch)
        chains = self.objective.init(*self._for_objective(chain_key, batch, self._guided(params)))
        chains = self._units.chains(chains)
        means = {**self.start.visible_means, **self._hidden_means(batch, params)}
        offsets = self._processes.agreed(Offsets(means, self._mean_fields(params, means)))
        return self._ops.placed(
            TrainingState(key, optimizer, chains, offsets, self._upkeep.no_usage())
        )

    def review(self, state: TrainingState) -> tuple[TrainingState, Params, bool]:
        """Move the offsets to the current means, which leaves the model as it is.

        Returns the state, the model's parameters, and whether it can still be normalized.
        """
        offsets, params, is_proper = self._processes.agreed(self._reviewed(state))
        return state._replace(offsets=offsets), params, bool(is_proper)

    def core(self, state: TrainingState) -> Target:
        """The target that the chains run on, at the params in `state`."""
        return self._core(state.optimizer, state.offsets)

    def saved(self, state: TrainingState) -> dict[str, Any]:
        parts = {n: self._ops.saved(x) for n, x in state._asdict().items() if n != "optimizer"}
        return {
            "optimizer": self.optimizer.saved(state.optimizer),
            "workers": self._processes.gathered(parts),
        }

    def restored(self, like: TrainingState, saved: dict[str, Any]) -> TrainingState:
        fresh = like._asdict()
        optimizer = self.optimizer.restored(fresh.pop("optimizer"), saved["optimizer"])
        own = saved["workers"][self._processes.rank]
        parts = {name: self._ops.restored(x, own[name]) for name, x in fresh.items()}
        return self._ops.placed(TrainingState(optimizer=optimizer, **parts))

    def read(self, params: Params, rows: Any) -> tuple[Batch, WeightedInference]:
        """The batch for these rows and the guide's inference, both at `params`."""
        return self.readings.at(params, rows)[0], self._guided(params)

    def batch(self, params: Params) -> Batch:
        """The model at `params`, with the probe's rows."""
        return self.readings.at(params, self.start.probe.arrays)[0]

    def check_missing(self, params: Params) -> None:
        """Warn if training drew the missing values by chains that seem too short."""
        if self.start.traced.batch.known:
            batch, guide = self.read(params, self.start.probe.arrays)
            if missing_values.are_drawn(batch, self.objective, guide.inference):
                missing_values.warn_if_biased(batch)

    def reseeded(
        self, state: TrainingState, params: Params, rng: np.random.Generator
    ) -> TrainingState:
        """Replace the atoms that are 0, and those that have been idle since the last call."""
        ops, processes, optimizer = self._ops, self._processes, state.optimizer
        for name, usage in state.usage.items():
            usage = np.sum(processes.gathered(ops.to_numpy(usage)), axis=0)
            is_idle = processes.agreed(self._upkeep.idle(name, ops.to_numpy(params[name]), usage))
            if is_idle.any():
                residuals = processes.agreed(ops.to_numpy(self._residuals(params)[name]))
                columns = ops.to_numpy(params[COLUMN_SCALE]) if COLUMN_SCALE in params else 1
                rows = atoms.seeds(is_idle, residuals / columns, rng)
                new = ops.asarray(is_idle), ops.asarray(rows, params[name])
                optimizer = self.optimizer.with_rows(optimizer, name, *new)
        return state._replace(optimizer=optimizer, usage=self._upkeep.no_usage())

    def _guided(self, params: Params) -> WeightedInference:
        if self._guide is None:
            return WeightedInference(self.objective.unguided, {})
        core = self._free_bits or self._guide.core
        return WeightedInference(core, self._guide.weights_in(params))

    def _hidden_means(self, batch: Batch, params: Params) -> Values:
        return _mean_codes(batch, self._guided(params)) if self._centering else {}

    def _find_native_steps(self) -> NativeSteps | None:
        def read(held: Params) -> tuple[Batch, Array]:
            params, penalty = self._whole(held)
            traced = self.readings.traced(params, self._two_rows)
            penalty = penalty + total_penalty(self._shrinkage.smooth, params)
            return traced.batch, penalty - traced.prior

        like = {name: x for name, x in self.start.params.items() if name not in self._frozen}
        form = (
            None if self._processes.size > 1 else find_form(self._plan, self._centering, like, read)
        )
        if form is None or not native.is_enabled():
            return None
        from ebmppl.ppl.training.native_steps import NativeSteps

        return NativeSteps(self._plan, self._data, form)

    def _current_core(self, optimizer: Any, offsets: Offsets) -> Target:
        params = self._declared(self._whole(self.optimizer.params(optimizer))[0], offsets)
        return self.readings.at(params, self._two_rows)[0].core

    def _review(self, state: TrainingState) -> tuple[Offsets, Params, Array | bool]:
        held, old = self._whole(self.optimizer.params(state.optimizer))[0], state.offsets
        params = self._declared(held, old)
        batch = self.batch(params)
        means = {**old.means, **self._hidden_means(batch, params)}
        before, after = (self._mean_fields(held, x) for x in (old.means, means))
        shifts = {name: old.shifts[name] - before[name] + after[name] for name in after}
        return Offsets(means, shifts), params, propriety.is_proper(batch.model)

    def _run(
        self, state: TrainingState, batches: Any, weights: Array, first: Any, count: Any, pace: Any
    ) -> tuple[TrainingState, Array]:
        """Take a step on each of `count` batches from the `first` on, and return their losses."""
        xp = self._ops.xp
        positions = xp.cumulative_sum(xp.ones_like(weights[:, 0])) - 1

        def step(i: Any, carry: tuple[TrainingState, Array]) -> tuple[TrainingState, Array]:
            rows = tree_map(lambda x: x[first + i], batches)
            state, loss = self._step(carry[0], rows, weights[first + i], pace)
            return state, xp.where(positions == i, xp.astype(loss, weights.dtype), carry[1])

        return self._ops.loop(count, step, (state, xp.zeros_like(positions)))

    def _step(
        self, state: TrainingState, rows: Any, weights: Array, pace: Any
    ) -> tuple[TrainingState, Array]:
        key, rows_key, loss_key = self._ops.split(state.key, 3)
        inputs = self._data.in_a_step(rows_key, rows), weights, state.offsets, state.chains
        optimizer, value, (chains, codes) = self.optimizer.step(
            state.optimizer, self._loss, loss_key, inputs, self._processes, pace
        )
        usage = self._upkeep.used(state.usage, codes)
        return TrainingState(key, optimizer, chains, state.offsets, usage), value

    def _loss(self, key: Key, held: Params, inputs: Any) -> tuple[Array, tuple[Any, Values]]:
        rows, weights, offsets, chains = inputs
        held, sparse_penalty = self._whole(held)
        params = self._declared(held, offsets)
        (batch, prior), guide = self.readings.at(params, rows), self._guided(params)
        key, batch = self._for_objective(key, batch, guide)
        per_row, chains, codes = self.objective.step(key, batch, guide, chains)
        if self._plan.code_penalty:
            per_row = per_row + code_penalty(self._plan.code_penalty, batch, guide)
        shared = sparse_penalty + total_penalty(self._shrinkage.smooth, params) - prior
        # Every row weighs the same in both phases, whatever the size of its batch.
        return (weights * (per_row + shared / self._num_rows)).mean(), (chains, codes)

    def _for_objective(self, key: Key, batch: Batch, guide: WeightedInference) -> tuple[Key, Batch]:
        """A key and the batch, with its missing values drawn unless they are to be summed out."""
        if not missing_values.are_drawn(batch, self.objective, guide.inference):
            return key, batch
        key, missing_key = self._ops.split(key)
        return key, missing_values.completed(missing_key, batch)

    def _whole(self, held: Params) -> tuple[Params, Array | float]:
        """The optimizer's params in their own units, together with the frozen ones.

        The second result is the term for the penalties that give exact zeros.
        """
        held = held | {
            n: tree_map(lambda x, g=gain: g * x, held[n]) for n, gain in self._gains.items()
        }
        held, penalty = self._shrinkage.shrunk(self._units.unscaled(held))
        return self._frozen | self._units.uncentered(held), penalty

    def _declared(self, held: Params, offsets: Offsets) -> Params:
        """The model's parameters, from those that the optimizer holds."""
        fields = self._mean_fields(held, offsets.means)
        return {**held, **{n: held[n] + (offsets.shifts[n] - field) for n, field in fields.items()}}

    def _mean_fields(self, params: Params, means: Values) -> Params:
        if any(term.weight_param is None for term in self._centering):
            return self._computed_fields(params, means)
        return mean_fields(self._centering, params, means)

    def _fields_from_the_model(self, params: Params, means: Values) -> Params:
        """The mean fields, where only the model can compute the weights."""
        with self._host.unvalidated():
            trace = self._reader.trace_call(self._one_row, params)
            self._reader.roles(trace)
        return mean_fields(centering_terms(trace, self.start.biases, means), params, means)


@compiled()
def _mean_codes(batch: Batch, guide: WeightedInference) -> Values:
    batch = missing_values.within_reach(batch, guide.inference)
    return {
        name: x.mean(0) for name, x in guide.inference.codes(batch, guide.weights).means.items()
    }
