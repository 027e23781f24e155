"""Two codes over three visible units, under each prior: a model of either host, and its oracle.

The oracle lists both codes on a grid, in float64 NumPy and SciPy.
"""

import functools
import importlib
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from tests.checks import Z

D = np.array([[1.0, 0.5, -0.4], [0.7, 0.9, 0.3]])
BIAS, NOISE = np.array([0.2, -0.3, 0.1]), np.array([0.6, 0.8, 0.7])
LOGITS, LOC, SCALE = np.array([-0.4, 0.3]), np.array([0.5, -0.3]), np.array([1.1, 0.8])
PARAMS = {"D": D, "b": BIAS, "noise": NOISE, "logits": LOGITS, "loc": LOC, "scale": SCALE}
REAL_ROWS = np.array([[1.6, 0.9, -0.2], [-0.7, -1.4, 0.3]])
BINARY_ROWS = np.array([[1.0, 1.0, 0.0], [0.0, 1.0, 1.0]])

STEP = 0.025
GRID = (np.arange(-320, 320) + 0.5) * STEP
DISCRETE = {"bernoulli": [0, 1], "spin": [-1, 1], "onehot": [0, 1]}
SPARSE = ["laplace", "student_t", "nonnegative", "group"]


@dataclass(frozen=True)
class Coder:
    prior: str
    is_binary: bool = False

    def __str__(self):
        return self.prior + " over bits" * self.is_binary

    @property
    def rows(self):
        return BINARY_ROWS if self.is_binary else REAL_ROWS

    def log_prior(self, h, p=PARAMS):
        logits, loc, scale = p["logits"], p["loc"], p["scale"]
        if self.prior == "onehot":
            return np.where(h.sum(-1) == 1, h @ special.log_softmax(logits), -np.inf)
        if self.prior in DISCRETE:
            return special.log_expit(np.where(h == 1, logits, -logits)).sum(-1)
        slabs = stats.norm.logpdf(h, loc, scale)
        if self.prior == "spike":
            return np.where(
                h == 0, special.log_expit(-logits), special.log_expit(logits) + slabs
            ).sum(-1)
        if self.prior == "pooled":
            on = np.where((h != 0).all(-1), special.log_expit(logits[0]) + slabs.sum(-1), -np.inf)
            return np.where((h == 0).all(-1), special.log_expit(-logits[0]), on)
        if self.prior == "group":
            return -np.linalg.norm(h, axis=-1) / scale[0] - np.log(2 * np.pi * scale[0] ** 2)
        family = {
            "normal": stats.norm(loc, scale),
            "laplace": stats.laplace(loc, scale),
            "student_t": stats.t(3, loc, scale),
            "nonnegative": stats.expon(0, scale),
            "cauchy": stats.cauchy(loc, scale),
        }[self.prior]
        return family.logpdf(h).sum(-1)

    def log_joint(self, v, h, p=PARAMS):
        drive = h @ p["D"] + p["b"]
        if self.is_binary:
            return self.log_prior(h, p) + special.log_expit((2 * v - 1) * drive).sum(-1)
        return self.log_prior(h, p) + stats.norm.logpdf(v, drive, p["noise"]).sum(-1)

    @functools.cached_property
    def states(self):
        """Every pair of codes, and its log volume."""
        values = DISCRETE.get(self.prior, GRID)
        values = np.append(values, 0) if self.prior in ("spike", "pooled") else values
        h = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2).astype(float)
        return h, (self.prior not in DISCRETE) * (h != 0).sum(-1) * np.log(STEP)

    def posterior(self, v):
        """The states, their probabilities, and log p(v)."""
        h, log_volumes = self.states
        log_masses = self.log_joint(v, h) + log_volumes
        return h, special.softmax(log_masses), special.logsumexp(log_masses)

    def log_likelihoods(self):
        return np.array([self.posterior(v)[2] for v in self.rows])

    def means(self):
        return np.array([probs @ h for h, probs, _ in map(self.posterior, self.rows)])

    def draws(self, v, count):
        h, probs, _ = self.posterior(v)
        return h[np.random.default_rng(0).choice(len(h), count, p=probs)]

    def assert_posterior(self, draws, v):
        h, probs, _ = self.posterior(v)
        seen, listed = _features(np.asarray(draws, float)), _features(h)
        mean = probs @ listed
        stderr = np.sqrt(probs @ (listed - mean) ** 2 / len(seen))
        np.testing.assert_array_less(abs(seen.mean(0) - mean), Z * stderr + 1e-5)


def _features(h):
    x = np.concatenate([np.ones((len(h), 1)), h, h == 0], axis=1)
    first, second = np.triu_indices(5)
    return x[:, first] * x[:, second]


@dataclass(frozen=True, eq=False)
class Model:
    host: str
    coder: Coder

    def __call__(self, v=None):
        driver = importlib.import_module(f"tests.{self.host}_driver").Driver
        ppl = driver.__new__(driver)
        p = {name: ppl.param(name, ppl.array(x)) for name, x in PARAMS.items()}
        with ppl.ebm.data_plate(v):
            h = ppl.sample("h", prior(ppl, self.coder.prior, p))
            if self.coder.is_binary:
                ppl.sample("v", ppl.ebm.LinearBernoulli(h, p["D"], p["b"]), obs=v)
            else:
                ppl.sample("v", ppl.ebm.LinearNormal(h, p["D"], p["noise"], p["b"]), obs=v)


def prior(ppl, kind, p):
    ebm, dist, logits, loc, scale = ppl.ebm, ppl.dist, p["logits"], p["loc"], p["scale"]
    return {
        "bernoulli": lambda: dist.Bernoulli(logits=logits).to_event(1),
        "spin": lambda: ebm.Spin(logits).to_event(1),
        "onehot": lambda: ebm.OneHot(logits),
        "spike": lambda: ebm.SpikeAndSlab(logits, loc, scale).to_event(1),
        "pooled": lambda: ebm.SpikeAndSlab(logits[:1], loc, scale, pool_size=2),
        "normal": lambda: dist.Normal(loc, scale).to_event(1),
        "laplace": lambda: dist.Laplace(loc, scale).to_event(1),
        "student_t": lambda: dist.StudentT(3.0, loc, scale).to_event(1),
        "nonnegative": lambda: dist.Exponential(1 / scale).to_event(1),
        "group": lambda: ebm.GroupLaplace(scale[0] + 0 * scale, 2),
        "cauchy": lambda: dist.Cauchy(loc, scale).to_event(1),
    }[kind]()


def model(ppl, coder):
    return ppl.ebm.with_params(Model(ppl.name, coder), PARAMS)


SUMMABLE = [
    *map(Coder, ["normal", "spike", "pooled", "bernoulli", "spin", "onehot"]),
    Coder("bernoulli", is_binary=True),
]
UNSUMMABLE = [*map(Coder, SPARSE), Coder("normal", is_binary=True), Coder("spike", is_binary=True)]


def planted(num_atoms, num_visible, count, rate=0.15, noise=0.05, seed=0):
    """A random dictionary, and rows made of a few of its atoms each."""
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(num_atoms, num_visible))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = (rng.random((count, num_atoms)) < rate) * rng.normal(0, 2, (count, num_atoms))
    return atoms, codes @ atoms + noise * rng.normal(size=(count, num_visible))


def best_cosines(truth, learned):
    truth, learned = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in map(np.asarray, (truth, learned))
    )
    return abs(truth @ learned.T).max(1)


def sparse_coding(ppl, atoms, **options):
    model = ppl.ebm.models.SparseCoding(*atoms.shape[::-1], **options)
    return ppl.ebm.with_params(model, {"D": atoms})
