"""Brute-force enumeration in float64 NumPy. It shares no code with the package.

A Normal unit is listed on a grid fine and wide enough for the trapezoid rule to be exact to far
below any tolerance in the tests.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

GRID_STEP = 0.4
GRID = np.arange(-30, 31) * GRID_STEP


@dataclass(frozen=True)
class Units:
    """A layer. `kind` is bernoulli, spin, normal, onehot or onehot_off."""

    kind: str
    bias: np.ndarray
    scale: float = 1.0

    def states(self, known):
        """Every state that agrees with the finite entries of `known`, and each one's log volume."""
        if self.kind.startswith("onehot"):
            width = self.bias.shape[-1]
            group = list(np.eye(width)) + [np.zeros(width)] * (self.kind == "onehot_off")
            options = [
                [part] if np.isfinite(part).all() else group for part in known.reshape(-1, width)
            ]
        else:
            values = {"bernoulli": [0, 1], "spin": [-1, 1], "normal": GRID}[self.kind]
            options = [values if np.isnan(x) else [x] for x in known]
        states = np.array(list(itertools.product(*options)), float).reshape(-1, self.bias.size)
        return states, np.isnan(known).sum() * np.log(GRID_STEP) * (self.kind == "normal")

    def log_prob(self, x):
        bias = self.bias.ravel()
        if self.kind == "normal":
            return stats.norm.logpdf(x, bias, self.scale).sum(-1)
        if self.kind in ("bernoulli", "spin"):
            return special.log_expit(np.where(x == 1, bias, -bias)).sum(-1)
        mass = np.exp(self.bias).sum(-1) + (self.kind == "onehot_off")
        return x @ bias - np.log(mass).sum()


@dataclass(frozen=True)
class Graph:
    layers: dict
    weights: dict
    """By the pair of layers that each one joins."""
    extra: object = None
    """A further term, as a function of an array namespace and the flat values."""
    is_sparse: bool = False
    """Whether a model declares the weights that aren't 0 as edge lists."""

    def log_density(self, values):
        own = sum(units.log_prob(values[name]) for name, units in self.layers.items())
        pairs = (
            np.einsum("...i,ij,...j", values[a], W, values[b]) for (a, b), W in self.weights.items()
        )
        return own + sum(pairs) + (self.extra(np, values) if self.extra else 0)

    def table(self, **known):
        """The joint over every entry that `known` leaves out, or gives as NaN."""
        lists, volume = {}, 0.0
        for name, units in self.layers.items():
            entries = np.ravel(known.get(name, np.full(units.bias.size, np.nan))).astype(float)
            lists[name], log_volume = units.states(entries)
            volume += log_volume
        picks = np.indices([len(states) for states in lists.values()]).reshape(len(lists), -1)
        values = {name: lists[name][pick] for name, pick in zip(lists, picks, strict=True)}
        return Table(values, self.log_density(values) + volume)

    def log_likelihood(self, **rows):
        each = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        return np.array([self.table(**row).log_mass for row in each]) - self.table().log_mass

    @property
    def params(self):
        biases = {f"b_{name}": units.bias for name, units in self.layers.items()}
        return biases | {f"W_{a}{b}": W for (a, b), W in self.weights.items()}

    def with_params(self, params):
        params = {name: np.asarray(x, float) for name, x in (self.params | params).items()}
        layers = {n: replace(units, bias=params[f"b_{n}"]) for n, units in self.layers.items()}
        return replace(
            self, layers=layers, weights={(a, b): params[f"W_{a}{b}"] for a, b in self.weights}
        )


@dataclass(frozen=True)
class Table:
    values: dict
    log_masses: np.ndarray

    @property
    def log_mass(self):
        return special.logsumexp(self.log_masses)

    @property
    def probs(self):
        return special.softmax(self.log_masses)

    def mean(self, name):
        return self.probs @ self.values[name]

    def draw(self, count, seed=0):
        picks = np.random.default_rng(seed).choice(len(self.probs), count, p=self.probs)
        return {name: x[picks] for name, x in self.values.items()}


def gradient(fn, params, step=1e-5):
    """Central differences of a function of a dict of arrays. Its own axes come last."""
    result = {}
    for name, x in params.items():
        nudges = step * np.eye(x.size).reshape(-1, *x.shape)
        slopes = [fn(params | {name: x + d}) - fn(params | {name: x - d}) for d in nudges]
        result[name] = np.reshape(slopes, (*x.shape, *np.shape(slopes[0]))) / (2 * step)
    return result
