"""`Exchange` beside NUTS on the `normalized` model, for the 12 couplings of a 3x3 Ising model."""

from __future__ import annotations

import importlib
import time
from typing import Any

import arviz
import common
import numpy as np

import ebmppl

NUM_ROWS = 100
QUIET = {"seed": 0, "progress_bar": False}


def ising(host: str, edges: np.ndarray) -> Any:
    ebm, ppl = common.host(host), importlib.import_module(host)
    xp = importlib.import_module("torch" if host == "pyro" else "jax.numpy")

    def model(s: Any) -> None:
        J = ppl.sample("J", ppl.distributions.Normal(xp.zeros(len(edges)), 1.0).to_event(1))
        with ebm.data_plate(s):
            s = ppl.sample("s", ebm.Spin(xp.zeros(9)).to_event(1), obs=s)
            ebm.couple("ss", s, ebm.EdgeList(edges, J), s)

    return model


def nuts(host: str, model: Any, data: np.ndarray) -> Any:
    infer = importlib.import_module(f"{host}.infer")
    kernel = infer.NUTS(common.host(host).normalized(model))
    if host == "pyro":
        importlib.import_module(host).set_rng_seed(0)
        (mcmc := infer.MCMC(kernel, 1000, 200, disable_progbar=True)).run(data)
    else:
        mcmc = infer.MCMC(kernel, num_warmup=500, num_samples=10_000, progress_bar=False)
        mcmc.run(importlib.import_module("jax").random.key(0), data)
    return ebmppl.to_arviz(mcmc)


def main() -> None:
    options = common.parser(__doc__, needs_data=False)
    options.add_argument("--hosts", nargs="+", choices=common.HOSTS, default=common.HOSTS)

    def row(host: str) -> tuple[str, ...]:
        ebm, couplings = common.host(host), np.random.default_rng(0).normal(0, 0.4, 12)
        truth = ebm.models.Ising((3, 3), couplings, periodic=False)
        planted = ebm.run_chains(ebm.BlockGibbs(truth), num_chains=NUM_ROWS, num_samples=1, **QUIET)
        data, model = planted.posterior["s"].values.reshape(-1, 9), ising(host, truth.edges)
        started = time.perf_counter()
        exact = nuts(host, model, data)
        seconds = time.perf_counter() - started
        options = {"num_chains": 16, "num_warmup": 1000, "num_samples": 4000, **QUIET}
        draws = ebm.run_chains(ebm.Exchange(model, num_steps=10), data, **options)

        def largest_z(statistic: str, of: Any) -> str:
            difference = of(draws.posterior["J"].values, (0, 1)) - of(
                exact.posterior["J"].values, (0, 1)
            )
            errors = (arviz.mcse(x, method=statistic)["J"].values for x in (draws, exact))
            return f"{abs(difference / np.hypot(*errors)).max():.1f}"

        sizes = (f"{arviz.ess(x)['J'].min():.0f}" for x in (exact, draws))
        times = f"{seconds:.0f}", f"{draws.posterior.attrs['sampling_time']:.0f}"
        problems = ", ".join(x.kind for x in ebmppl.diagnose(draws).problems) or "ok"
        return host, *times, *sizes, largest_z("mean", np.mean), largest_z("sd", np.std), problems

    header = ["Host", "NUTS, s", "Exchange, s", "NUTS, ESS", "Exchange, ESS"]
    header += ["Largest z of a mean", "Of a deviation", "diagnose"]
    common.print_table(header, map(row, options.parse_args().hosts))


if __name__ == "__main__":
    main()
