"""Declare and train an RBM on NumPyro, and sample it by two kernels."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ebmppl
import ebmppl.numpyro as ebm


def rbm(v: jax.Array | None = None) -> None:
    W = numpyro.param("W", lambda key: 0.01 * jax.random.normal(key, (64, 16)))
    b = numpyro.param("b", jnp.zeros(64))
    c = numpyro.param("c", jnp.zeros(16))
    with ebm.data_plate(v):
        v = numpyro.sample("v", dist.Bernoulli(logits=b).to_event(1), obs=v)
        h = numpyro.sample("h", dist.Bernoulli(logits=c).to_event(1))
        ebm.couple("vh", v, W, h)


digits = ebmppl.datasets.load_digits().train > 0.4
model = ebm.fit(rbm, digits, num_epochs=400).model
gibbs = ebm.BlockGibbs(model)
for kernel in (gibbs, ebm.ParallelTempering(gibbs)):
    draws = ebm.run_chains(kernel, num_chains=16, num_samples=5000, thinning=10)
    print(ebmppl.diagnose(draws))  # "do not trust these draws", and then "no problems found"
ebmppl.plots.chains(draws, num_chains=6).savefig("chains.png")
