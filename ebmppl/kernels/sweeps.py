"""Kernels that update one layer after another. They differ in how they treat discrete layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from ebmppl.arrays import Key, backend
from ebmppl.density.batch import Batch
from ebmppl.density.graph import heaviest_independent_set, sweep_order
from ebmppl.density.target import Target, Values, total
from ebmppl.kernels.base import ChainState, Info, PlainKernel, Tune, batch_shape_of
from ebmppl.kernels.conditional import redraw
from ebmppl.kernels.fused.advance import swept
from ebmppl.kernels.given_the_others import draws_of
from ebmppl.kernels.hmc import Hamiltonian
from ebmppl.kernels.informed import ManyChanges, OneChange
from ebmppl.kernels.moves import ExactDraw, Move
from ebmppl.kernels.spike_jumps import SpikeJumps


@dataclass(frozen=True)
class Sweep(PlainKernel):
    """A kernel that updates each layer in turn.

    Continuous layers are drawn exactly if they are conjugate, and together by HMC if not. Layers
    outside the target's core are summed out meanwhile, and then drawn from the top down.
    """

    num_leapfrog_steps: int = 10
    is_reversed: bool = False

    def discrete_moves(self, site: str, exact: Move | None) -> list[Move]:
        """The moves that update the discrete layer `site`, given its `exact` draw if it has one.

        Without one, two proposals follow the gradient. The second needs no tuning, and moves where
        the first is too bold.
        """
        return [exact] if exact else [ManyChanges(site), OneChange(site)]

    def follows_gradient(self, target: Target, name: str) -> bool:
        """Whether the continuous layer `name` joins `continuous_move` though it could be drawn."""
        return False

    def continuous_move(self, target: Target, sites: tuple[str, ...], summed: Any) -> Move:
        """The move of these continuous layers together, with the `summed` ones summed out."""
        return Hamiltonian(sites, summed, self.num_leapfrog_steps)

    def reversed(self) -> Self:
        return replace(self, is_reversed=not self.is_reversed)

    def init(self, target: Target, values: Values, data: Batch | None) -> ChainState:
        moves = self.moves(target) + self.moves(target.core())  # tempering makes all of it core
        return ChainState(values, {move.name: move.init(values) for move in moves})

    def step(
        self, key: Key, target: Target, state: ChainState, tune: Tune
    ) -> tuple[ChainState, Info]:
        core, tuning, info = target.core(), dict(state.tuning), Info()
        values, moves = {name: state.values[name] for name in core.names}, self.moves(core)
        down_key, *keys = backend(key).split(key, 1 + len(moves))
        for move, move_key in zip(moves, keys, strict=True):
            new, tuned, stats = move(move_key, core, values, tuning.get(move.name), tune)
            values, info = values | new, info | stats
            if tuned is not None:
                tuning[move.name] = tuned
        values = target.drawn_down(down_key, values, batch_shape_of(state.values))
        return ChainState(values, tuning), {"lp": target.log_density(values), **info}

    def moves(self, target: Target) -> list[Move]:
        """The moves of one sweep, in order."""
        moves, continuous = [], []
        draws = draws_of(target)
        # Normal layers that explain the same data are correlated, so HMC moves them together too.
        normals = [n for n, x in draws.items() if x.sites == (n,) and target[n].family.is_gaussian]
        for name in sweep_order(target):
            draw = draws.get(name) if name in target.non_conjugate else ExactDraw(name)
            if target[name].family.is_discrete:
                moves += self.discrete_moves(name, draw)
                continue
            if draw is None and target[name].family.is_whole:
                raise ValueError(
                    f"Site {name!r} is {target[name].family.name}, which can be drawn only from an "
                    "exact conditional, and has none here (see ebm.explain). Use it only in "
                    "ebm.couple, with an ebm.EdgeList to couple it to itself; or make it Binomial."
                )
            is_gated = name in draws and draws[name].sites != (name,)
            draw = None if self.follows_gradient(target, name) and not is_gated else draw
            moves += [draw] if draw else [SpikeJumps(name)] * target[name].family.has_spikes
            if draw is None or (name in normals and len(normals) > 1):
                continuous.append(name)
        moves = list(dict.fromkeys(moves))  # a gate and its layer share their draw
        if continuous:
            exact = [move.site for move in moves if isinstance(move, ExactDraw)]
            summed = _worth_summing(target, continuous, exact)
            moves = [x for x in moves if not (isinstance(x, ExactDraw) and x.site in summed)]
            moves.append(self.continuous_move(target, tuple(continuous), summed))
        return [move.reversed() for move in reversed(moves)] if self.is_reversed else moves


def _worth_summing(target: Target, moving: list[str], exact: list[str]) -> tuple[str, ...]:
    """The layers for HMC to sum out: some of the `exact` ones that are coupled to the `moving`.

    A layer whose own distribution the moving ones set is left alone, since in natural form it could
    be too narrow, beside its mean, for the sum to keep its precision.
    """
    rest = target.remainder
    children, coupled = ((), ()) if rest is None else (rest.children, rest.coupled)
    sizes = {
        name: target[name].size
        for name in exact
        if (name in coupled if name in children else target.neighbours(name) & set(moving))
        and target.link_to(name) is None
    }
    return heaviest_independent_set(target, sizes)


@dataclass(frozen=True)
class GibbsWithGradients(Sweep):
    """A sweep that proposes one change to each discrete layer, guided by the gradient."""

    def discrete_moves(self, site: str, exact: Move | None) -> list[Move]:
        return [OneChange(site)]


@dataclass(frozen=True)
class DiscreteLangevin(Sweep):
    """A sweep that proposes many changes at once to each discrete layer, guided by the gradient."""

    def discrete_moves(self, site: str, exact: Move | None) -> list[Move]:
        return [ManyChanges(site)]


@dataclass(frozen=True)
class BlockGibbs(Sweep):
    """A sweep that draws each conjugate layer exactly from its conditional."""

    def leap(
        self, key: Key, target: Target, state: ChainState, count: Any, tune: Tune
    ) -> ChainState | None:
        values = swept(key, target, state.values, count, self.is_reversed)
        return None if values is None else state._replace(values=values)

    def step(
        self, key: Key, target: Target, state: ChainState, tune: Tune
    ) -> tuple[ChainState, Info]:
        """Take one sweep. If every draw is exact, the log density comes from the same matmuls."""
        if target.remainder is not None or target.links or target.non_conjugate:
            return super().step(key, target, state, tune)
        order = sweep_order(target)[:: -1 if self.is_reversed else 1]
        old, new = dict(state.values), Values()
        terms = [target.offset]
        for name, layer_key in zip(order, backend(key).split(key, len(order)), strict=True):
            x = old.pop(name)
            # The layers already redrawn are final, and their fields count each coupling once.
            under_new = target.with_fields(target[name], new)
            layer, coupling = target.with_fields(under_new, old), target.self_coupling(name)
            new[name], within = redraw(layer_key, layer, coupling, x, self.is_reversed)
            terms += [under_new.score(new[name])] + ([] if within is None else [within])
        return ChainState(new, state.tuning), {"lp": total(terms)}
