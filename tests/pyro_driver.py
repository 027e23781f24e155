"""Pyro's own tools, behind the interface that the tests share."""

import contextlib
import warnings

import array_api_compat.torch
import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, SVI, Predictive, Trace_ELBO

import ebmppl.pyro


class Driver:
    name = "pyro"
    ebm, xp, handlers, dist = ebmppl.pyro, array_api_compat.torch, poutine, pyro.distributions
    sample, param = staticmethod(pyro.sample), staticmethod(pyro.param)
    factor, plate = staticmethod(pyro.factor), staticmethod(pyro.plate)
    deterministic = staticmethod(pyro.deterministic)
    array_type = torch.Tensor

    def __init__(self):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)

    def array(self, x):
        return torch.tensor(np.asarray(x), dtype=torch.get_default_dtype())

    def draw(self, distribution, shape):
        return distribution.sample(shape).numpy()

    def log_joint(self, model, values, *args):
        values = {name: self.array(x) for name, x in values.items()}
        with torch.no_grad():
            return float(
                poutine.trace(poutine.condition(model, values)).get_trace(*args).log_prob_sum()
            )

    def mcmc(self, kernel, *args, num_chains=1, num_warmup=50, num_samples=500, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "num_chains=.* is more than available_cpu")
            mcmc = MCMC(
                kernel,
                num_samples,
                num_warmup,
                num_chains=num_chains,
                disable_progbar=True,
                **options,
            )
        mcmc.run(*args)
        return mcmc

    def predictive(self, model):
        return Predictive(model, num_samples=2)()

    def sgd(self, rate):
        return pyro.optim.SGD({"lr": rate})

    def svi(self, model, objective, rate, guide=None):
        return _Training(model, guide or objective.guide(), objective, rate)

    def stock_elbo(self):
        return Trace_ELBO()

    def unvalidated(self):
        return pyro.validation_enabled(False)

    def default_device(self, name):
        return torch.device(name)

    @contextlib.contextmanager
    def float64(self):
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)


class _Training:
    """Plain gradient descent under the stock SVI, at a `rate` that may change between steps."""

    def __init__(self, model, guide, loss, rate):
        self.rate, self._parts = rate, (model, guide, loss)

    def _svi(self):
        model, guide, loss = self._parts
        return SVI(model, guide, pyro.optim.SGD({"lr": self.rate}), loss)

    def step(self, *args):
        return self._svi().step(*args)

    def evaluate(self, *args):
        return self._svi().evaluate_loss(*args)

    @property
    def params(self):
        return {name: x.detach().numpy().copy() for name, x in pyro.get_param_store().items()}
