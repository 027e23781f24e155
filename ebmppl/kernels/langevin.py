"""Langevin dynamics, with a Metropolis test or without (Roberts and Tweedie 1996)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebmppl.arrays import Array, Key, Shape, backend
from ebmppl.density.exact import log_mass
from ebmppl.density.target import Target, Values, total
from ebmppl.density.terms import Layer
from ebmppl.errors import quoted
from ebmppl.kernels.base import ChainState, Info, Tune, batch_shape_of, first_values
from ebmppl.kernels.metropolis import StepSize, acceptance
from ebmppl.kernels.moves import Move, given_the_rest
from ebmppl.kernels.sweeps import Sweep

Bounds = tuple[tuple[str | None, float, float], ...]
"""The least and the greatest value for some sites. None names the only site that moves."""

_FIRST_STEP, _ACCEPTANCE = 1e-3, 0.574
"""Where tuning starts, and the best acceptance rate (Roberts and Rosenthal 1998)."""
_UNTESTED_REJECTION, _MAX_SHRINK = 0.01, 5.0
"""The share of unadjusted steps that tuning lets a test reject, and its sharpest correction."""


class _Point(NamedTuple):
    values: Values
    lp: Array
    gradient: Values


@dataclass(frozen=True)
class Diffusion(Move):
    """Langevin steps on the free energy of `sites`. The layers in `summed` are then drawn afresh.

    A step is one of HMC with a single leapfrog step of length √(2 · step size). In that form it can
    bounce off a bound and stay reversible.
    """

    sites: tuple[str, ...]
    summed: tuple[str, ...]
    step_size: float | None
    is_adjusted: bool
    bounds: tuple[tuple[float, float], ...]
    """One pair for each of `sites`."""

    @property
    def name(self) -> str:
        return f"diffusion_{'_'.join(self.sites)}"

    def init(self, values: Values) -> StepSize | None:
        return None if self.step_size else StepSize.of(math.log(_FIRST_STEP), values[self.sites[0]])

    def __call__(
        self, key: Key, target: Target, values: Values, tuning: StepSize | None, tune: Tune
    ) -> tuple[Values, StepSize | None, Info]:
        conditional = given_the_rest(target, values, (*self.sites, *self.summed))
        key, summed_key = backend(key).split(key)
        end, tuning, probability = self.tested(key, conditional, values, tuning, 1, tune)
        return self.completed(summed_key, conditional, end.values), tuning, self.info(probability)

    def info(self, probability: Array) -> Info:
        if self.is_adjusted:
            return {"acceptance_mala": probability}
        return {"untested_rejection": 1 - probability}

    def completed(self, key: Key, target: Target, x: Values) -> Values:
        """The moved sites' values, with a draw of the summed layers given them."""
        return x | target.given(x).sample(key, batch_shape_of(x)) if self.summed else x

    def untested(self, key: Key, target: Target, values: Values, count: Any) -> Values:
        """Take `count` unadjusted steps of the fixed size, which need no densities."""
        assert self.step_size is not None
        ops, gradient_at = backend(key), backend(key).repeated(key, _gradient, target)
        drifts = {n: self.step_size * _mobility(target[n], values[n]) for n in self.sites}
        spreads = {name: (2 * drift) ** 0.5 for name, drift in drifts.items()}

        def step(_: Any, carry: tuple[Key, Values]) -> tuple[Key, Values]:
            (key, *keys), old = ops.split(carry[0], 1 + len(self.sites)), carry[1]
            gradient, new = gradient_at(old), Values()
            for name, noise_key, bounds in zip(self.sites, keys, self.bounds, strict=True):
                noise = ops.normal(noise_key, tuple(old[name].shape), old[name])
                x = old[name] + drifts[name] * gradient[name] + spreads[name] * noise
                new[name] = x if _is_open(bounds) else _reflected(x, bounds).clip(*bounds)
            return key, new

        return ops.loop(count, step, (key, {name: values[name] for name in self.sites}))[1]

    def tested(
        self, key: Key, target: Target, values: Values, tuning: Any, count: Any, tune: Tune
    ) -> tuple[_Point, StepSize | None, Array]:
        """Take `count` steps. Return their end, the tuning and the last acceptance probability."""
        ops, evaluated = backend(key), backend(key).repeated(key, _evaluated, target)
        mobility = {name: _mobility(target[name], values[name]) for name in self.sites}

        def step(_: Any, carry: tuple[Key, _Point, Any, Array]) -> tuple[Key, _Point, Any, Array]:
            (key, step_key), old, tuning = ops.split(carry[0]), carry[1], carry[2]
            size = self.step_size or ops.xp.exp(tuning.log)[..., None]
            strides = {name: (2 * size) ** 0.5 * x for name, x in mobility.items()}
            new, probability = self._step(step_key, old, strides, evaluated)
            if tuning is not None and tune is not False:
                excess = self._excess(probability, tuning.count)
                tuning = tuning.adapted(ops.xp.where(old.lp > -math.inf, excess, 0.0), tune)
            return key, new, tuning, probability

        start = {name: values[name] for name in self.sites}
        first = _Point(start, *evaluated(start))
        return ops.loop(count, step, (key, first, tuning, ops.xp.ones_like(first.lp)))[1:]

    def _step(
        self, key: Key, old: _Point, strides: Values, evaluated: Callable[[Values], Any]
    ) -> tuple[_Point, Array]:
        ops, where = backend(key), backend(key).xp.where
        accept_key, *keys = ops.split(key, 1 + len(self.sites))
        # A chain that starts where the density is 0 wanders until it finds the support.
        is_lost, is_inside = ~(old.lp > -math.inf), True
        noise, momenta, values = Values(), Values(), Values()
        for name, noise_key, bounds in zip(self.sites, keys, self.bounds, strict=True):
            noise[name] = ops.normal(noise_key, tuple(old.values[name].shape), old.lp)
            push = where(is_lost[..., None], 30 * noise[name], strides[name] * old.gradient[name])
            momenta[name] = noise[name] + 0.5 * push
            values[name] = x = old.values[name] + strides[name] * momenta[name]
            if not _is_open(bounds):
                bounced = _reflected(x, bounds)
                momenta[name] = where(bounced == x, momenta[name], -momenta[name])
                values[name] = bounced.clip(*bounds)
                is_inside = (values[name] == bounced).all(-1) & is_inside
        new = _Point(values, *evaluated(values))
        ends = {n: p + 0.5 * strides[n] * new.gradient[n] for n, p in momenta.items()}
        kinetic = total(((p - noise[n]) * (p + noise[n])).sum(-1) for n, p in ends.items())
        probability = acceptance(new.lp - old.lp - 0.5 * kinetic) * is_inside
        if not self.is_adjusted:
            return new, probability
        takes = is_lost | (ops.uniform(accept_key, tuple(old.lp.shape), old.lp) < probability)
        values, gradient = (
            {name: where(takes[..., None], a[name], b[name]) for name in self.sites}
            for a, b in zip(new[::2], old[::2], strict=True)
        )
        return _Point(values, where(takes, new.lp, old.lp), gradient), probability

    def _excess(self, probability: Array, count: Array) -> Array:
        if self.is_adjusted:
            return 2 * (probability - _ACCEPTANCE)
        # These steps are short, and a size that kept up with them would hold a chain in the tails.
        pace = (100 / (1 + count)).clip(0.2, 1.0)
        return pace * (1 - (1 - probability) / _UNTESTED_REJECTION).clip(-_MAX_SHRINK, 1.0)


@dataclass(frozen=True, kw_only=True)
class Langevin(Sweep):
    """A sweep that moves its real-valued layers together, by one step of Langevin dynamics."""

    step_size: float | None
    is_adjusted: bool
    bounds: Bounds

    is_approximate = True
    mixing_advice = "Raise num_steps, or give PersistentCD a restart_rate."

    @property
    def is_invariant(self) -> bool:  # type: ignore[override]
        return self.is_adjusted and not self.bounds

    @property
    def needs_tuning(self) -> bool:  # type: ignore[override]
        return self.step_size is None

    def follows_gradient(self, target: Target, name: str) -> bool:
        """Whether a conjugate layer is moved too. Others than Normal ones are only if they must."""
        family = target[name].family
        has_others = target.needs_hmc or any(x.family.is_gaussian for x in target.layers)
        is_named = name in [site for site, _, _ in self.bounds]
        is_real = not (family.is_whole or family.has_spikes)
        return family.is_gaussian or (is_real and (is_named or not has_others))

    def continuous_move(self, target: Target, sites: tuple[str, ...], summed: Any) -> Move:
        given = self.bounds_by_site(sites)
        bounds = tuple(_within(target[name], given.get(name)) for name in sites)
        return Diffusion(sites, summed, self.step_size, self.is_adjusted, bounds)

    def bounds_by_site(self, moved: tuple[str, ...]) -> dict[str, tuple[float, float]]:
        """The caller's bounds, refused unless they name sites among those that are `moved`."""
        only = moved[0] if len(moved) == 1 else ""
        given = {name or only: (low, high) for name, low, high in self.bounds}
        if not given.keys() <= set(moved):
            raise ValueError(
                f"bounds must say which sites they hold for, as in {{'v': (0, 1)}}, among those "
                f"that Langevin moves: {quoted(moved)}. It draws the others exactly."
            )
        return given

    def moved(self, target: Target) -> Diffusion | None:
        """The move of the real-valued layers of the target's core, if it has any."""
        return next((x for x in self.moves(target.core()) if isinstance(x, Diffusion)), None)

    def bounds_on(self, target: Target) -> dict[str, tuple[float, float]]:
        """The caller's bounds, for the sites that are moved in this target."""
        move = self.moved(target)
        return self.bounds_by_site(move.sites if move else ())

    def init(self, target: Target, values: Values, data: Any) -> ChainState:
        for name, bounds in self.bounds_on(target).items():
            values = values | {name: target[name].pinned(values[name].clip(*bounds))}
        return super().init(target, values, data)

    def noise(self, key: Key, target: Target, batch_shape: Shape) -> Values:
        """Uniform draws between any finite bounds."""
        ops, given = backend(key), Values()
        for name, (low, high) in self.bounds_on(target).items():
            if high - low < math.inf:
                (key, own_key), shape = ops.split(key), (*batch_shape, target[name].size)
                given[name] = low + (high - low) * ops.uniform(own_key, shape, target.offset)
        return first_values(key, target, batch_shape, given)

    def step(
        self, key: Key, target: Target, state: ChainState, tune: Tune
    ) -> tuple[ChainState, Info]:
        """Take one sweep. If every layer moves, the step has found the log density already."""
        move = self.moved(target)
        if move is None or set(move.sites) != set(target.names):
            return super().step(key, target, state, tune)
        tuning = state.tuning[move.name]
        end, tuning, probability = move.tested(key, target, state.values, tuning, 1, tune)
        new = ChainState(end.values, state.tuning | {move.name: tuning})
        return new, {"lp": end.lp, **move.info(probability)}

    def leap(
        self, key: Key, target: Target, state: ChainState, count: Any, tune: Tune
    ) -> ChainState | None:
        """If a sweep is this move alone, each step can start from the last one's gradient."""
        move, core = self.moved(target), target.core()
        if move is None or len(self.moves(core)) > 1:
            return None
        (key, summed_key, down_key), tuning = backend(key).split(key, 3), state.tuning[move.name]
        if self.is_adjusted or self.needs_tuning:
            (x, _, _), tuning, _ = move.tested(key, core, state.values, tuning, count, tune)
        else:
            x = move.untested(key, core, state.values, count)
        values = target.drawn_down(down_key, move.completed(summed_key, core, x), batch_shape_of(x))
        return ChainState(values, state.tuning | {move.name: tuning})


def _evaluated(target: Target, x: Values) -> tuple[Array, Values]:
    return target.ops.value_and_grad(lambda x: log_mass(target.given(x)), x)


def _gradient(target: Target, x: Values) -> Values:
    return _evaluated(target, x)[1]


def _mobility(layer: Layer, x: Array) -> Array | float:
    """1 for each unit that may move, and 0 for one that is clamped or whose spike is off."""
    is_held = x == 0 if layer.family.has_spikes else None
    if layer.mask is not None:
        is_held = layer.mask if is_held is None else is_held | layer.mask
    return 1.0 if is_held is None else backend(x).asarray(~is_held, x)


def _within(layer: Layer, given: tuple[float, float] | None) -> tuple[float, float]:
    """The bounds of a layer's own support, narrowed to any that were `given`."""
    low, high = (0.0, math.inf) if layer.has_nonnegative_prior else layer.family.bounds
    low, high = (low, high) if given is None else (max(low, given[0]), min(high, given[1]))
    if low >= high:
        raise ValueError(f"The bounds {given} leave site {layer.name!r} no values. Widen them.")
    return low, high


def _is_open(bounds: tuple[float, float]) -> bool:
    return bounds == (-math.inf, math.inf)


def _reflected(x: Array, bounds: tuple[float, float]) -> Array:
    """The values after one bounce, which a very long step leaves beyond the other bound."""
    return 2 * x.clip(*bounds) - x
