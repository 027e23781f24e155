"""Run many chains as one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from ebmppl.diagnostics.conversion import from_arrays
from ebmppl.errors import check_count
from ebmppl.kernels.collect import Schedule, collect
from ebmppl.ppl.host import Host, make_key
from ebmppl.ppl.samplers import Sampler, check_free_sites, check_sampler


def run_chains(
    host: Host,
    kernel: Sampler,
    *args: Any,
    num_chains: int = 100,
    num_warmup: int = 500,
    num_samples: int = 1000,
    thinning: int = 1,
    sites: Sequence[str] | None = None,
    init_values: Mapping[str, Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: Any = None,
    progress_bar: bool = True,
) -> Any:
    """Run all chains as one batch, and return their draws in ArviZ's own container.

    `posterior[site]` is shaped (chain, draw, ...), in int32 for a discrete site.
    `sample_stats["lp"]` holds the unnormalized log density. Nothing else is stored.

    Args:
        kernel: a kernel such as `BlockGibbs(model)`.
        *args: arguments for the model. Sites that they observe stay clamped.
        num_chains: the number of independent chains.
        num_warmup: steps to discard first.
        num_samples: steps to take after those; `num_samples // thinning` draws are kept.
        thinning: steps from one kept draw to the next.
        sites: the sites to keep; by default every free one.
        init_values: starting values by site, one for each chain or one for all. Sites left out
            are drawn given these. By default, discrete sites start uniformly at random.
        model_kwargs: keyword arguments for the model.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        progress_bar: whether to show one.
    """
    check_sampler(host, kernel)
    num_chains, thinning = check_count("num_chains", num_chains), check_count("thinning", thinning)
    num_warmup = check_count("num_warmup", num_warmup, minimum=0)
    num_samples = check_count("num_samples", num_samples)
    if num_samples < thinning:
        raise ValueError(
            f"num_samples is {num_samples} and thinning is {thinning}, so no draw would be kept. "
            "num_samples counts steps, before thinning: raise it."
        )
    start_key, key = host.ops.split(make_key(host, seed))
    declaration = kernel._reader().read((args, dict(model_kwargs or {})))
    target = declaration.target
    sites = target.names if sites is None else [sites] if isinstance(sites, str) else sites
    check_free_sites("sites", sites, declaration)
    if not sites:
        raise ValueError("sites is empty, so nothing would be kept. Name at least one site.")
    state = kernel._start(start_key, declaration, (num_chains,), init_values)

    schedule = Schedule(num_warmup + num_samples % thinning, num_samples // thinning, thinning)
    with tqdm(
        total=num_warmup + num_samples, desc="sample", unit="step", disable=not progress_bar
    ) as bar:
        draws, stats = collect(
            key, target, kernel._kernel, state, schedule, tuple(sites), bar.update
        )
    return from_arrays(draws, stats)
