"""Stands for a user's own module. Saved pickles name what is here, so move and rename nothing."""

import importlib

import numpy as np

import ebmppl


def _libraries(host):
    return map(importlib.import_module, (host, f"{host}.distributions", f"ebmppl.{host}"))


def two_spins(host, s):
    """With a prior over the weight."""
    ppl, dist, ebm = _libraries(host)
    J = ppl.sample("J", dist.Normal(0.0, 1.0))
    with ebm.data_plate(s):
        s = ppl.sample("s", ebm.Spin(np.zeros(2, np.float32)).to_event(1), obs=s)
        ebm.couple("ss", s, ebm.EdgeList([(0, 1)], J), s)


def double_well(host):
    """With a continuous site that isn't conjugate."""
    ppl, dist, ebm = _libraries(host)
    s = ppl.sample("s", ebm.Spin(np.zeros(2, np.float32)).to_event(1))
    x = ppl.sample("x", dist.Normal(0.0, 2.0))
    ppl.factor("well", x * s.sum(-1) / 2 - (x**2 - 1) ** 2)


def two_layers(host, weight, sizes, v=None):
    ppl, _, ebm = _libraries(host)
    with ebm.data_plate(v):
        v = ppl.sample("v", ebm.Spin(np.zeros(sizes[0], np.float32)).to_event(1), obs=v)
        h = ppl.sample("h", ebm.Spin(np.zeros(sizes[1], np.float32)).to_event(1))
        ebm.couple("vh", v, weight, h)


class Flips(ebmppl.Transition):
    """Metropolis's update of binary units."""

    is_reversible = True

    def __init__(self, rate):
        self.rate = rate

    def move(self, key, target, values):
        ops = target.ops
        accept_key, *keys = ops.split(key, 1 + len(values))
        proposed = {
            name: ops.xp.where(ops.uniform(k, x.shape, x) < self.rate, 1 - x, x)
            for k, (name, x) in zip(keys, sorted(values.items()), strict=True)
        }
        gain = target.log_density(proposed) - target.log_density(values)
        accepts = ops.xp.log(ops.uniform(accept_key, gain.shape, gain)) < gain
        return {n: ops.xp.where(accepts[..., None], proposed[n], x) for n, x in values.items()}
