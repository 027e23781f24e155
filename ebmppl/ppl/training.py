"""The steps of `fit`, as pure functions of its state."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ebmppl.arrays import Array, Key, Team, compiled, tree_map
from ebmppl.density import propriety
from ebmppl.density.batch import Batch
from ebmppl.density.target import Values
from ebmppl.objectives import gaps
from ebmppl.objectives.base import Objective
from ebmppl.posteriors.base import Guided
from ebmppl.ppl import atoms
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.centering import Offsets, find_pulls, mean_fields
from ebmppl.ppl.data import as_call
from ebmppl.ppl.guide import Guide
from ebmppl.ppl.host import Optimizer, Params, Preprocess
from ebmppl.ppl.preparation import Start
from ebmppl.ppl.reader import Reader


class State(NamedTuple):
    key: Key
    optimizer: Any
    chains: Any
    offsets: Offsets
    usage: Values
    """The squared codes of each dictionary's atoms, summed since they were last looked at."""


class Training:
    """One model, guide, objective and optimizer. Its steps are compiled once.

    The optimizer holds each param in `gains` divided by that figure, which scales its steps. Each
    worker of the team has its own key, chains and usage, and they share the rest.
    """

    def __init__(
        self,
        reader: Reader,
        guide: Guide | None,
        objective: Objective,
        optimizer: Optimizer,
        preprocess: Preprocess | None,
        num_rows: float,
        start: Start,
        gains: dict[str, float],
        team: Team,
    ) -> None:
        self.optimizer, self.start, self._team = optimizer, start, team
        self._reader, self._guide, self.objective = reader, guide, objective
        self._preprocess, self._num_rows, self._gains = preprocess, num_rows, gains
        self._host, self._ops = reader.host, reader.host.ops
        self._one_row = as_call(start.probe[:1])
        first = start.declaration
        self._frozen = {
            n: start.params[n] for n, x in first.recording.params.items() if x.is_frozen
        }
        self._pulls = find_pulls(first.recording, start.biases, first.target.names)
        self._upkeep = atoms.Upkeep(first)
        self.run, self._reviewed = team.jit(self._run), self._ops.jit(self._review)
        self._residuals = self._ops.jit(
            lambda params: self._upkeep.residuals(*self.read(params, start.probe.arrays))
        )

    def initial_state(self, key: Key) -> State:
        key, chain_key = self._ops.split(self._team.own_key(key))
        params, declaration = self.start.params, self.start.declaration
        constraints = {name: p.constraint for name, p in declaration.recording.params.items()}
        held = {name: x for name, x in params.items() if name not in self._frozen}
        held |= {name: held[name] / gain for name, gain in self._gains.items()}
        optimizer = self.optimizer.init(held, {name: constraints.get(name) for name in held})
        chains = self.objective.init(
            *self._for_objective(chain_key, declaration.batch, self._guided(params))
        )
        means = {**self.start.visible_means, **self._hidden_means(declaration.batch, params)}
        offsets = self._team.agreed(Offsets(means, self._mean_fields(params, means)))
        return self._ops.placed(State(key, optimizer, chains, offsets, self._upkeep.no_usage()))

    def review(self, state: State) -> tuple[State, Params, bool]:
        """Move the offsets to the current means, which leaves the model as it is.

        Returns the state, the model's parameters, and whether it can still be normalized.
        """
        offsets, params, is_proper = self._team.agreed(self._reviewed(state))
        return state._replace(offsets=offsets), params, bool(is_proper)

    def saved(self, state: State) -> dict[str, Any]:
        parts = {n: self._ops.saved(x) for n, x in state._asdict().items() if n != "optimizer"}
        return {
            "optimizer": self.optimizer.saved(state.optimizer),
            "workers": self._team.gathered(parts),
        }

    def restored(self, like: State, saved: dict[str, Any]) -> State:
        fresh = like._asdict()
        optimizer = self.optimizer.restored(fresh.pop("optimizer"), saved["optimizer"])
        own = saved["workers"][self._team.rank]
        parts = {name: self._ops.restored(x, own[name]) for name, x in fresh.items()}
        return self._ops.placed(State(optimizer=optimizer, **parts))

    def read(self, params: Params, rows: Any) -> tuple[Batch, Guided]:
        return self._declare(params, rows).batch, self._guided(params)

    def check_gaps(self, params: Params) -> None:
        if self.start.declaration.batch.known:
            batch, guide = self.read(params, self.start.probe.arrays)
            if gaps.are_drawn(batch, self.objective, guide.inference):
                gaps.warn_if_biased(batch)

    def reseeded(self, state: State, params: Params, rng: np.random.Generator) -> State:
        """Replace the atoms that are 0, and those that have been idle since the last call."""
        ops, team, optimizer = self._ops, self._team, state.optimizer
        for name, usage in state.usage.items():
            usage = np.sum(team.gathered(ops.to_numpy(usage)), axis=0)
            is_idle = team.agreed(self._upkeep.idle(name, ops.to_numpy(params[name]), usage))
            if is_idle.any():
                residuals = team.agreed(ops.to_numpy(self._residuals(params)[name]))
                rows = atoms.seeds(is_idle, residuals, rng)
                new = ops.asarray(is_idle), ops.asarray(rows, params[name])
                optimizer = self.optimizer.with_rows(optimizer, name, *new)
        return state._replace(optimizer=optimizer, usage=self._upkeep.no_usage())

    def _guided(self, params: Params) -> Guided:
        if self._guide is None:
            return Guided(self.objective.unguided, {})
        return Guided(self._guide._inference, self._guide._weights(params))

    def _hidden_means(self, batch: Batch, params: Params) -> Values:
        return _mean_codes(batch, self._guided(params)) if self._pulls else {}

    def _review(self, state: State) -> tuple[Offsets, Params, Array | bool]:
        held, old = self._whole(self.optimizer.params(state.optimizer)), state.offsets
        params = self._declared(held, old)
        batch = self._declare(params, self.start.probe.arrays).batch
        means = {**old.means, **self._hidden_means(batch, params)}
        before, after = (self._mean_fields(held, x) for x in (old.means, means))
        shifts = {name: old.shifts[name] - before[name] + after[name] for name in after}
        return Offsets(means, shifts), params, propriety.is_proper(batch.model)

    def _run(self, state: State, batches: Any, weights: Array, count: Any) -> tuple[State, Array]:
        """Take a step on each of the first `count` batches, and return their losses."""
        xp = self._ops.xp
        positions = xp.cumulative_sum(xp.ones_like(weights[:, 0])) - 1

        def step(i: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, loss = self._step(carry[0], tree_map(lambda x: x[i], batches), weights[i])
            return state, xp.where(positions == i, xp.astype(loss, weights.dtype), carry[1])

        return self._ops.loop(count, step, (state, xp.zeros_like(positions)))

    def _step(self, state: State, rows: Any, weights: Array) -> tuple[State, Array]:
        key, rows_key, loss_key = self._ops.split(state.key, 3)
        inputs = self._preprocessed(rows_key, rows), weights, state.offsets, state.chains
        optimizer, value, (chains, codes) = self.optimizer.step(
            state.optimizer, self._loss, loss_key, inputs, self._team
        )
        usage = self._upkeep.used(state.usage, codes)
        return State(key, optimizer, chains, state.offsets, usage), value

    def _loss(self, key: Key, held: Params, inputs: Any) -> tuple[Array, tuple[Any, Values]]:
        rows, weights, offsets, chains = inputs
        params = self._declared(self._whole(held), offsets)
        declaration, guide = self._declare(params, rows), self._guided(params)
        key, batch = self._for_objective(key, declaration.batch, guide)
        per_row, chains, codes = self.objective.step(key, batch, guide, chains)
        # Every row weighs the same in both phases, whatever the size of its batch.
        return (weights * (per_row - declaration.prior / self._num_rows)).mean(), (chains, codes)

    def _for_objective(self, key: Key, batch: Batch, guide: Guided) -> tuple[Key, Batch]:
        if not gaps.are_drawn(batch, self.objective, guide.inference):
            return key, batch
        key, gap_key = self._ops.split(key)
        return key, gaps.completed(gap_key, batch)

    def _whole(self, held: Params) -> Params:
        return self._frozen | held | {name: gain * held[name] for name, gain in self._gains.items()}

    def _preprocessed(self, key: Key, rows: Any) -> Any:
        try:
            return rows if self._preprocess is None else self._preprocess(key, rows)
        except TypeError as error:
            if self._ops.is_concrete(key):
                raise
            raise TypeError(
                "preprocess is compiled with the training step, but it fails on traced arrays. "
                "Write it with jax.numpy and jax.random alone, or apply it to the data beforehand."
            ) from error

    def _declare(self, params: Params, rows: Any) -> Declaration:
        with self._host.unvalidated():
            return self._reader.assemble(self._reader.record(as_call(rows), params))

    def _declared(self, held: Params, offsets: Offsets) -> Params:
        """The model's parameters, from those that the optimizer holds."""
        fields = self._mean_fields(held, offsets.means)
        return {**held, **{n: held[n] + (offsets.shifts[n] - field) for n, field in fields.items()}}

    def _mean_fields(self, params: Params, means: Values) -> Params:
        pulls = self._pulls
        if any(pull.weight_param is None for pull in pulls):  # only the model can compute them
            with self._host.unvalidated():
                recording = self._reader.record(self._one_row, params)
            pulls = find_pulls(recording, self.start.biases, means)
        return mean_fields(pulls, params, means)


@compiled()
def _mean_codes(batch: Batch, guide: Guided) -> Values:
    batch = gaps.within_reach(batch, guide.inference)
    return {
        name: x.mean(0) for name, x in guide.inference.codes(batch, guide.weights).means.items()
    }
