"""NumPyro's own tools, behind the interface that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer import MCMC, SVI, Predictive, Trace_ELBO
from numpyro.infer.util import log_density

import ebmppl.numpyro


class Driver:
    name = "numpyro"
    ebm, xp, handlers, dist = ebmppl.numpyro, jnp, handlers, numpyro.distributions
    sample, param = staticmethod(numpyro.sample), staticmethod(numpyro.param)
    factor, plate = staticmethod(numpyro.factor), staticmethod(numpyro.plate)
    deterministic = staticmethod(numpyro.deterministic)
    array_type = jax.Array

    def array(self, x):
        return jnp.asarray(x, dtype=float)

    def draw(self, distribution, shape):
        return np.asarray(distribution.sample(jax.random.key(0), shape))

    def log_joint(self, model, values, *args):
        values = {name: self.array(x) for name, x in values.items()}
        return float(log_density(handlers.seed(model, 0), args, {}, values)[0])

    def mcmc(self, kernel, *args, num_chains=1, num_warmup=50, num_samples=500):
        options = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": num_chains}
        mcmc = MCMC(kernel, **options, chain_method="vectorized", progress_bar=False)
        mcmc.run(jax.random.key(0), *args)
        return mcmc

    def predictive(self, model):
        return Predictive(model, num_samples=2)(jax.random.key(0))

    def sgd(self, rate):
        return numpyro.optim.SGD(rate)

    def svi(self, model, objective, rate, guide=None):
        return _Training(model, guide or objective.guide(), objective, rate)

    def stock_elbo(self):
        return Trace_ELBO()

    def default_device(self, name):
        platform, _, index = name.partition(":")
        return jax.default_device(jax.devices(platform)[int(index or 0)])

    def unvalidated(self):
        return numpyro.validation_enabled(False)

    def float64(self):
        return jax.enable_x64()


class _Training:
    """Plain gradient descent under the stock SVI, at a `rate` that may change between steps."""

    def __init__(self, model, guide, loss, rate):
        self.rate, self._parts, self._state = rate, (model, guide, loss), None
        self._update = jax.jit(lambda rate, state, *args: self._svi(rate).update(state, *args))

    def _svi(self, rate):
        model, guide, loss = self._parts
        svi = SVI(model, guide, numpyro.optim.SGD(lambda step: rate), loss)
        svi.constrain_fn = getattr(self, "_constrain", None)
        return svi

    def _start(self, args):
        if self._state is None:
            svi = self._svi(0.0)
            self._state = svi.init(jax.random.key(0), *args)
            self._constrain = svi.constrain_fn

    def step(self, *args):
        self._start(args)
        self._state, loss = self._update(self.rate, self._state, *args)
        return float(loss)

    def evaluate(self, *args):
        self._start(args)
        return float(self._svi(0.0).evaluate(self._state, *args))

    @property
    def params(self):
        return {name: np.asarray(x) for name, x in self._svi(0.0).get_params(self._state).items()}
