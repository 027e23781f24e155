"""The steps of `fit`, as pure functions of its state."""

from __future__ import annotations

from typing import Any, NamedTuple

from ebmppl.arrays import Array, Key, compiled, tree_map
from ebmppl.density import exact, gaussian
from ebmppl.density.target import Batch, Values
from ebmppl.objectives.base import Objective
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.centering import Offsets, find_pulls, mean_fields
from ebmppl.ppl.data import as_call
from ebmppl.ppl.host import Optimizer, Params, Preprocess
from ebmppl.ppl.preparation import Start
from ebmppl.ppl.reader import Reader


class State(NamedTuple):
    key: Key
    optimizer: Any
    chains: Any
    offsets: Offsets


class Training:
    """One model, objective and optimizer. `run` and `review` are compiled once."""

    def __init__(
        self,
        reader: Reader,
        objective: Objective,
        optimizer: Optimizer,
        preprocess: Preprocess | None,
        num_rows: int,
        start: Start,
    ) -> None:
        self.optimizer, self.start = optimizer, start
        self._reader, self._objective = reader, objective
        self._preprocess, self._num_rows = preprocess, num_rows
        self._host, self._ops = reader.host, reader.host.ops
        self._one_row = as_call(start.probe[:1])
        first = start.declaration
        self._pulls = find_pulls(first.recording, start.biases, first.target.names)
        self.run = self._ops.jit(self._run)
        self.review = self._ops.jit(self._review)

    def initial_state(self, key: Key) -> State:
        key, chain_key = self._ops.split(key)
        params, declaration = self.start.params, self.start.declaration
        constraints = {name: p.constraint for name, p in declaration.recording.params.items()}
        chains = self._objective.init(chain_key, declaration.batch)
        means = {**self.start.visible_means, **_hidden_means(declaration.batch)}
        offsets = Offsets(means, self._mean_fields(params, means))
        return State(key, self.optimizer.init(params, constraints), chains, offsets)

    def batch(self, params: Params, rows: Any) -> Batch:
        return self._declare(params, rows).batch

    def _review(self, state: State) -> tuple[State, Params, Array | bool]:
        """Move the offsets to the current means, which leaves the model as it is.

        Returns the state, the model's parameters, and whether it can still be normalized.
        """
        held = self.optimizer.params(state.optimizer)
        params = self._declared(held, state.offsets)
        batch = self.batch(params, self.start.probe.arrays)
        means = {**state.offsets.means, **_hidden_means(batch)}
        fields = self._mean_fields(held, means)
        shifts = {name: params[name] - held[name] + field for name, field in fields.items()}
        return (
            state._replace(offsets=Offsets(means, shifts)),
            params,
            gaussian.is_proper(batch.model),
        )

    def _run(self, state: State, batches: Any, weights: Array, count: Any) -> tuple[State, Array]:
        """Take a step on each of the first `count` batches, and return their losses.

        `weights` is 1 for each row, and 0 for those that only pad out a short last batch.
        """
        xp = self._ops.xp
        positions = xp.cumulative_sum(xp.ones_like(weights[:, 0])) - 1

        def step(i: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, loss = self._step(carry[0], tree_map(lambda x: x[i], batches), weights[i])
            return state, xp.where(positions == i, xp.astype(loss, weights.dtype), carry[1])

        return self._ops.loop(count, step, (state, xp.zeros_like(positions)))

    def _step(self, state: State, rows: Any, weights: Array) -> tuple[State, Array]:
        key, rows_key, loss_key = self._ops.split(state.key, 3)
        rows = self._preprocessed(rows_key, rows)

        def loss(held: Params) -> tuple[Array, Any]:
            declaration = self._declare(self._declared(held, state.offsets), rows)
            per_row, chains = self._objective.loss(loss_key, declaration.batch, state.chains)
            # Every row weighs the same in both phases, whatever the size of its batch.
            return (weights * (per_row - declaration.prior / self._num_rows)).mean(), chains

        optimizer, value, chains = self.optimizer.step(state.optimizer, loss)
        return State(key, optimizer, chains, state.offsets), value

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
def _hidden_means(batch: Batch) -> Values:
    return {name: x.mean(0) for name, x in exact.means(batch.posterior, batch.rows).items()}
