"""Declare, train, score, sample and diagnose an RBM on NumPyro."""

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


digits = ebmppl.datasets.load_digits()
model = ebm.fit(rbm, digits.train, preprocess=ebm.binarize, num_epochs=50).model
print(ebm.log_likelihood(model, ebm.binarize(0, digits.test)))
draws = ebm.run_chains(ebm.BlockGibbs(model), num_chains=20, num_samples=5000, thinning=10)
print(ebmppl.diagnose(draws))
