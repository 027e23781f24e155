"""What each guide should find, in float64 NumPy. The letters are those of `densities`."""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit

from tests.pairings.densities import (
    Binary,
    Linear,
    Mixture,
    bernoulli,
    coins,
    softplus,
    unit_normals,
)


def shrink(x, threshold):
    return np.sign(x) * np.maximum(abs(x) - threshold, 0)


def mode(density, p, v, guess=0.0, pull=0.0):
    """The codes that maximize log p(v, h) − pull/2 · |h − guess|², by proximal gradient."""
    D, is_sparse = density.matrix(p["D"]), density.prior == "laplace"
    precision = density.noise_scale(p) ** -2
    ridge = 0.0 if is_sparse else density.prior_scale**-2
    curvature = np.linalg.norm((D * precision) @ D.T, 2) / (4 if density.is_binary else 1)
    step, h = 1 / (curvature + ridge + pull), np.zeros((len(v), len(D)))
    for _ in range(20_000):
        drive = h @ D + p.get("b", 0.0)
        error = v - (expit(drive) if density.is_binary else drive)
        slope = (error * precision) @ D.T - ridge * h - pull * (h - guess)
        h, old = shrink(h + step * slope, is_sparse * step / density.prior_scale), h
        if abs(h - old).max() < 1e-9:
            return h
    raise AssertionError("the oracle found no mode")


class MeanField(NamedTuple):
    """The best factors at some params."""

    means: dict
    bound: object
    """Each row's bound on its log mass, as a function of the params, with the factors held."""


def mean_field(density, p, v):
    if isinstance(density, Mixture):  # its posterior is factorized already
        return MeanField(density.posterior_means(p, v), lambda p: density.log_mass(p, v))
    family = _binary_factors if isinstance(density, Binary) else _real_factors
    width, factors = family(density, p, v)

    def loss(flat):
        theta, nudges = flat.reshape(len(v), width), 1e-6 * np.eye(width)[:, None]
        slopes = (factors(theta + nudges).bound(p) - factors(theta - nudges).bound(p)) / 2e-6
        return -factors(theta).bound(p).sum(), -slopes.T.ravel()

    start, options = np.zeros(len(v) * width), {"ftol": 1e-14, "gtol": 1e-6}
    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    return factors(best.x.reshape(len(v), width))


def _jaakkola_jordan(drive, variance):
    """What their bound takes from a Bernoulli child's log density at its mean drive."""
    size = np.sqrt(drive**2 + variance)
    return (softplus(size) - size / 2 - softplus(drive) + drive / 2).sum(-1)


def _binary_factors(density, p, v):
    ends = np.cumsum([density.sizes[name] for name in density.hidden])

    def factors(logits):
        means = dict(zip(density.hidden, np.split(expit(logits), ends[:-1], -1), strict=True))

        def bound(p):
            total = density.log_joint(p, means | {"v": v}) - bernoulli(expit(logits), logits)
            biases, weights = density.terms(p)
            for parent, child in density.directed:
                m, D = means[parent], weights[parent, child]
                total = total - _jaakkola_jordan(m @ D + biases[child], m * (1 - m) @ D**2)
            return total

        return MeanField(means, bound)

    return ends[-1], factors


def _real_factors(density, p, v):
    """Independent Normals, or spikes with slabs. Under a dense Normal child, one joint Normal,
    whose covariance is that of the posterior under a Normal prior of the same scale."""
    size, is_spiked = density.sizes["h"], density.prior == "spike"
    is_joint = not (is_spiked or density.is_binary or density.is_convolutional)
    if is_joint:
        gram = (p["D"] / density.noise_scale(p) ** 2) @ p["D"].T
        fixed = np.linalg.inv(gram + np.eye(size) / density.prior_scale**2)

    def factors(theta):
        loc, *rest = np.split(theta, theta.shape[-1] // size, -1)
        variance = np.diag(fixed) if is_joint else np.exp(rest[0])
        rate = expit(rest[1]) if is_spiked else 1.0
        mean, squares = rate * loc, rate * (loc**2 + variance)
        covariance = fixed if is_joint else (squares - mean**2)[..., None] * np.eye(size)
        entropy = 0.5 * (rate * np.log(2 * np.pi * np.e * variance)).sum(-1)
        if is_joint:
            entropy = 0.5 * np.linalg.slogdet(2 * np.pi * np.e * fixed)[1]

        def prior(p):
            if not is_spiked:  # exact for a Normal, and by Jensen's inequality for a Laplace
                return density.log_prior(p, np.sqrt(squares))
            scale = p["slab_scale"]
            slabs = unit_normals(loc, p["slab_loc"], scale) - 0.5 * variance / scale**2
            spikes = bernoulli(rate, p["spike_logits"]) - bernoulli(rate, rest[1])
            return spikes + (rate * slabs).sum(-1)

        def bound(p):
            D = density.matrix(p["D"])
            spread = (covariance @ D * D).sum(-2)
            if density.is_binary:
                slack = _jaakkola_jordan(density.drive(p, mean), spread)
            else:
                slack = 0.5 * (spread / density.noise_scale(p) ** 2).sum(-1)
            return prior(p) + density.log_child(p, mean, v) - slack + entropy

        return MeanField({"h": mean}, bound)

    return size * (1 if is_joint else 3 if is_spiked else 2), factors


def autoencoder(density, p, v):
    return expit(v @ density.matrix(p["autoencoder.weight"]).T + p["autoencoder.bias"])


def psd(density, p, v):
    drive = (v - p.get("b", 0.0)) @ density.matrix(p["psd.weight"]).T + p["psd.bias"]
    return p["psd.gain"] * shrink(drive, np.exp(p["psd.log_threshold"]))


def lista(density, p, v):
    drive = (v - p.get("b", 0.0)) @ p["lista.weight"].T
    first, second = np.exp(p["lista.log_step"]) / density.prior_scale
    return shrink(drive + shrink(drive, first) @ p["lista.lateral"], second)


class Factor(NamedTuple):
    """Bernoulli units if it has only logits, Normal ones if it has none, else spikes and slabs."""

    logits: object = None
    loc: object = None
    scale: object = None

    @property
    def mean(self):
        rate = 1.0 if self.logits is None else expit(self.logits)
        return rate * (1.0 if self.loc is None else self.loc)

    def noise(self, rng, shape):
        on = np.ones(shape) if self.logits is None else coins(rng, self.logits, shape)
        return on, rng.normal(size=shape)

    def value(self, on, noise):
        return on if self.loc is None else on * (self.loc + self.scale * noise)

    def log_discrete(self, x):
        return 0.0 if self.logits is None else bernoulli(x != 0, self.logits)

    def log_continuous(self, x):
        if self.loc is None:
            return 0.0
        return ((x != 0) * unit_normals(x, self.loc, self.scale)).sum(-1)


def network(density, p, v):
    """The factors of `AmortizedGuide`'s default network, by site."""
    hidden = np.maximum(v @ p["encoder.weight0"] + p["encoder.bias0"], 0)
    output, factors = hidden @ p["encoder.weight1"] + p["encoder.bias1"], {}
    for name in density.hidden:
        parts = {}
        for part in _parts(density, p):
            parts[part], output = np.split(output, [density.sizes[name]], -1)
        if "scale" in parts:
            parts["scale"] = softplus(parts["scale"])
        factors[name] = Factor(**parts)
    return factors


def _parts(density, p):
    if "mu" in p or "slab_loc" in p:
        return Factor._fields
    return ("loc", "scale") if isinstance(density, Linear) else ("logits",)


def layerwise(p, name, below):
    """The factor of one layer of a belief net. A DBN's top has no encoder, and is exact."""
    if f"encoder.{name}.weight" not in p:
        return Factor(below @ p["W"] + p["c2"])
    return Factor(below @ p[f"encoder.{name}.weight"] + p[f"encoder.{name}.bias"])
