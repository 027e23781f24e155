"""Small networks in each library that a host takes, behind one interface."""

import numpy as np
import pytest

LIBRARIES = [("pyro", "torch"), ("numpyro", "nnx"), ("numpyro", "linen"), ("numpyro", "equinox")]
each_library = pytest.mark.parametrize(
    ("ppl", "library"),
    [pytest.param(*x, id=x[1], marks=[pytest.mark.slow] * (x[1] != "torch")) for x in LIBRARIES],
    indirect=["ppl"],
)


def usual(ppl):
    return "torch" if ppl.name == "pyro" else "nnx"


def mlp(library, inputs, outputs, middle=None, width=8):
    """Two layers with tanh between them, after any `middle`: "dropout", "batch" or "spectral"."""
    if library == "torch":
        from torch import nn

        first = nn.Linear(inputs, width)
        first = nn.utils.parametrizations.spectral_norm(first) if middle == "spectral" else first
        extra = {"dropout": nn.Dropout(0.5), "batch": nn.BatchNorm1d(width)}.get(middle)
        return nn.Sequential(first, extra or nn.Identity(), nn.Tanh(), nn.Linear(width, outputs))
    import jax

    if library == "equinox":
        eqx = pytest.importorskip("equinox")
        return eqx.nn.MLP(inputs, outputs, width, 1, jax.numpy.tanh, key=jax.random.key(0))
    if library == "linen":
        linen = pytest.importorskip("flax.linen")
        return linen.Sequential([linen.Dense(width), linen.tanh, linen.Dense(outputs)])
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(inputs, width, rngs=rngs)]
    if middle == "spectral":
        layers = [nnx.SpectralNorm(layers[0], rngs=rngs)]
    elif middle is not None:
        is_dropout = middle == "dropout"
        layers += [nnx.Dropout(0.5, rngs=rngs) if is_dropout else nnx.BatchNorm(width, rngs=rngs)]
    return nnx.Sequential(*layers, nnx.tanh, nnx.Linear(width, outputs, rngs=rngs))


def convolution(library, filters, size):
    """One bare layer on images of one channel, with no padding."""
    if library == "torch":
        import torch

        return torch.nn.Conv2d(1, filters, size)
    import jax

    if library == "equinox":
        return pytest.importorskip("equinox").nn.Conv2d(1, filters, size, key=jax.random.key(0))
    if library == "linen":
        return pytest.importorskip("flax.linen").Conv(filters, (size, size), padding="VALID")
    nnx = pytest.importorskip("flax.nnx")
    return nnx.Conv(1, filters, (size, size), padding="VALID", rngs=nnx.Rngs(0))


def registered(library, name, module, inputs):
    """Declare a network's weights, as a model does. Returns it as a function of rows."""
    if library == "torch":
        import pyro

        return pyro.module(name, module)
    from numpyro.contrib import module as declare

    if library == "linen":
        return declare.flax_module(name, module, input_shape=(1, inputs))
    own = (declare.nnx_module if library == "nnx" else declare.eqx_module)(name, module)
    return on_rows(library, own)


def on_rows(library, module):
    if library != "equinox":
        return module
    import jax

    return jax.vmap(module)


def applied(ppl, library, module, rows):
    return numpy(on_rows(library, module)(ppl.array(rows)))


def numpy(x):
    return np.asarray(x.detach() if hasattr(x, "detach") else x)


def energy_model(ppl, library, module, size=2):
    """A Normal site whose density a network reshapes."""

    def model(v=None):
        network = registered(library, "E", module, size)
        with ppl.ebm.data_plate(v):
            v = ppl.sample("v", ppl.dist.Normal(ppl.array(np.zeros(size)), 1.0).to_event(1), obs=v)
            ppl.factor("energy", -network(v)[..., 0])

    return model
