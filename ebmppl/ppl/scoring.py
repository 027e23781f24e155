"""Free energies, partition functions and likelihoods."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, compiled
from ebmppl.density import exact
from ebmppl.density.target import Batch, Target
from ebmppl.partition.estimate import Estimate
from ebmppl.partition.methods import Settings, estimate_log_mass
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.evidence import Evidence, read_without_data, visible_moments
from ebmppl.ppl.host import Host, Model, make_key

_NUM_CHAINS, _NUM_TEMPERATURES = 100, 10_000


def free_energy(host: Host, model: Model, data: Any) -> Array:
    """F(v) = −log Σₕ p̃(v, h) for each row, where p̃ is the model's unnormalized density.

    The log-likelihood of a row is −F(v) − log Z, so differences in F need no partition function.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
    """
    return -_log_masses(Evidence(host, model, data))


def log_partition(
    host: Host,
    model: Model,
    method: str = "auto",
    data: Any = None,
    seed: Any = None,
    *,
    num_chains: int = _NUM_CHAINS,
    num_temperatures: int = _NUM_TEMPERATURES,
    progress_bar: bool = True,
) -> Estimate:
    """log Z: the log of the total mass of one row of the model, as the host's trace gives it.

    Each layer's own distribution is normalized, so for an RBM this is the textbook log Z minus the
    softplus sums of both biases.

    Args:
        model: a model function with its parameters bound.
        method: "exact", "ais", or "auto", which is exact if that needs at most 2^25 states.
        data: rows like those that the model was trained on. AIS starts from their means, and
            without them from a pilot run's. A model with covariates needs them, and has a log Z
            for each row.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        num_chains: the number of AIS runs.
        num_temperatures: the number of distributions on AIS's path, both ends included.
        progress_bar: whether AIS shows one.
    """
    settings = Settings(method, make_key(host, seed), num_chains, num_temperatures, progress_bar)
    if data is None:
        return estimate_log_mass([read_without_data(host, model).target], settings)
    return _log_partition_for(Evidence(host, model, data, needs_visible=False), settings)


def log_likelihood(
    host: Host,
    model: Model,
    data: Any,
    method: str = "auto",
    seed: Any = None,
    *,
    num_chains: int = _NUM_CHAINS,
    num_temperatures: int = _NUM_TEMPERATURES,
    progress_bar: bool = True,
) -> Estimate:
    """The mean over rows of log p(v) = −F(v) − log Z, in nats; given the covariates, if any.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        method, seed, num_chains, num_temperatures, progress_bar: as for `log_partition`.
    """
    settings = Settings(method, make_key(host, seed), num_chains, num_temperatures, progress_bar)
    evidence = Evidence(host, model, data)
    settings.is_exact(evidence.first.target)  # refuses before any work
    log_masses = _log_masses(evidence)
    log_z = _log_partition_for(evidence, settings)
    per_row = log_masses - (log_z.value if log_z.per_row is None else log_z.per_row)
    value = float(host.ops.to_numpy(per_row).mean(dtype=np.float64))
    return Estimate(value, log_z.stderr, log_z.method, per_row=per_row)


def _log_masses(evidence: Evidence) -> Array:
    exact.check_feasible(evidence.first.batch.posterior, "The free energy")
    blocks = [_posterior_log_mass(declaration.batch) for declaration in evidence]
    return evidence.reader.host.ops.xp.concat(blocks)


@compiled()
def _posterior_log_mass(batch: Batch) -> Array:
    return exact.log_mass(batch.posterior)


def _log_partition_for(evidence: Evidence, settings: Settings) -> Estimate:
    first = evidence.first.batch
    if first.has_covariates:
        return estimate_log_mass([_per_row(d) for d in evidence], settings)
    if not first.visible:
        return estimate_log_mass([first.model], settings)
    return estimate_log_mass([first.model], settings, lambda: (first, visible_moments(evidence)))


def _per_row(declaration: Declaration) -> Target:
    """The target with a row axis, even where a lone row has left it without one."""
    target = declaration.target
    return replace(target, offset=target.ops.xp.broadcast_to(target.offset, declaration.rows))
