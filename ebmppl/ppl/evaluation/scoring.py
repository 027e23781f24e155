"""Free energies, partition functions and likelihoods."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, ProcessGroup, backend, compiled, to_numpy
from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.target import Target
from ebmppl.errors import check_choice
from ebmppl.interrupts import hurries_on_ctrl_c
from ebmppl.partition.bounds import annealed_bound, guided_bound
from ebmppl.partition.estimate import Estimate
from ebmppl.partition.methods import estimate_log_mass, mean_over_rows
from ebmppl.partition.settings import Settings
from ebmppl.posteriors.base import VariationalInference, WeightedInference
from ebmppl.ppl.evaluation.codes import read_dataset
from ebmppl.ppl.evaluation.differentiable import log_mass_with_gradients
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import GuideFunction, as_guide
from ebmppl.ppl.guides.iterative import MeanFieldGuide, is_cheap_to_sum
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model, Params, make_key
from ebmppl.ppl.language.snapshots import checked_path, read_along
from ebmppl.ppl.tracing.agreement import check_same_model
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.dataset_reader import (
    DatasetReader,
    data_reader,
    read_without_data,
    visible_moments,
)
from ebmppl.ppl.tracing.textbook import own_normalizers

_METHODS = ["auto", "exact", "ais", "raise"]
_NUM_CHAINS, _NUM_DRAWS = 200, 100
_ROW_CHAINS, _ROW_TEMPERATURES = 16, 500
_FOR_A_BOUND = 'ebm.log_likelihood with method="auto" gives a bound.'
_SPARE_KEY = 3
"""The index of the first split key that is free, since the work on log Z takes three."""


@on_its_device
def free_energy(
    host: Host,
    model: Model,
    data: Any,
    *,
    missing: str = "raise",
    differentiable: bool = False,
    device: Any = None,
) -> Array:
    """The free energy F(v) = −log Σₕ p̃(v, h) of each row, for the unnormalized density p̃.

    The log-likelihood of a row is −F(v) − log Z, so differences in F need no partition function.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        missing: "marginalize" treats NaN entries as unobserved.
        differentiable: whether to keep the host's gradients, in the params and in the data, for a
            loss of your own. The rows are then one batch, and the call may be under `jax.jit`.
            Which of the model's statements depend on which is found at the first such call.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
    """
    if differentiable:
        return -log_mass_with_gradients(host, model, data, missing, _FOR_A_BOUND)
    return -_log_masses(read_dataset(host, model, data, None, missing))


@on_its_device
@hurries_on_ctrl_c
def log_partition(
    host: Host,
    model: Model,
    method: str = "auto",
    data: Any = None,
    seed: Any = None,
    *,
    num_chains: int | None = None,
    num_temperatures: int | None = None,
    accuracy: float | None = None,
    path: Sequence[Params] | None = None,
    textbook: bool = False,
    missing: str = "raise",
    distributed: bool = False,
    progress_bar: bool = True,
    device: Any = None,
) -> Estimate:
    """log Z: the log of the total mass of one row of the model, as the host's trace gives it.

    Each layer's own distribution is normalized, so for an RBM this is the textbook log Z minus the
    softplus sums of both biases.

    AIS first searches for the model's modes, and anneals from a mixture around them and back again.
    Its result is never below a mean-field bound, where the model has one.

    Args:
        model: a model function with its parameters bound.
        method: "exact", "ais", or "auto", which is exact if that needs at most 2^25 states. Or
            "raise", for reverse AIS from rows of `data`, which errs high if the model's mass lies
            near those rows.
        data: rows like those that the model was trained on, near which to look for its modes. A
            model with covariates needs them, and has a log Z for each row.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        num_chains: the number of AIS runs, 200 by default.
        num_temperatures: the number of distributions on AIS's path, both ends included. By default
            it grows until the interval reaches 0.25 nat to either side, or up to 5,000 in all. With
            covariates, a `path` or "raise", the default is 10,000.
        accuracy: that half-width in nats, in place of `num_temperatures`. AIS then takes up to
            200,000 steps, and warns if those are too few.
        path: values of the params, such as `result.snapshots`, for AIS to pass through on its way
            to the model's own. The first should have weights near 0. Detours are left out.
        textbook: whether to leave out the layers' own normalizers, and give the log of Σ exp(−E)
            for the energy E of biases and couplings. `free_energy` goes with the default.
        missing: "marginalize" treats NaN entries as unobserved.
        distributed: whether to split the runs of AIS among the processes, which all make this call.
        progress_bar: whether AIS shows one.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.

    Raises:
        Interrupted: on Ctrl-C during AIS, which first hurries to its end. Its `result` holds that
            rougher estimate.
    """
    check_choice("method", method, _METHODS)
    processes = ProcessGroup.of(host.ops, distributed)
    key = processes.shared_key(make_key(host, seed))
    chains = _NUM_CHAINS if num_chains is None else num_chains
    settings = Settings(method, key, chains, num_temperatures, progress_bar, processes, accuracy)
    snapshots = checked_path(host, path)
    alike = {"method": method, "numbers": (chains, num_temperatures, accuracy, len(snapshots))}
    if data is None:
        check_same_model(processes, whole := read_without_data(host, model), **alike)
        found = estimate_log_mass([whole.batch.core], settings, None, _cores(snapshots, whole))
        return _as_in_a_textbook(found, [whole]) if textbook else found
    dataset_reader = DatasetReader(data_reader(host, model, missing), data)
    check_same_model(processes, dataset_reader.first, rows=len(dataset_reader.dataset), **alike)
    found = _log_partition_for(dataset_reader, settings, _cores(snapshots, dataset_reader.first))
    blocks = [dataset_reader.first] if found.per_row is None else dataset_reader
    return _as_in_a_textbook(found, blocks) if textbook else found


def _as_in_a_textbook(estimate: Estimate, blocks: Iterable[TracedModel]) -> Estimate:
    """An estimate of log Z with no normalizers, for a model read in these blocks of rows."""
    shifts = [np.broadcast_to(to_numpy(own_normalizers(x)), x.rows).ravel() for x in blocks]
    shift, rows = np.concatenate(shifts).astype(float), estimate.per_row
    if rows is not None:
        rows = rows + backend(rows).asarray(shift, rows).reshape(rows.shape)
    return replace(estimate, value=estimate.value + float(shift.mean()), per_row=rows)


@on_its_device
@hurries_on_ctrl_c
def log_likelihood(
    host: Host,
    model: Model,
    data: Any,
    method: str = "auto",
    seed: Any = None,
    *,
    weights: Any = None,
    guide: BoundGuide | Model | None = None,
    num_chains: int | None = None,
    num_temperatures: int | None = None,
    accuracy: float | None = None,
    path: Sequence[Params] | None = None,
    missing: str = "raise",
    distributed: bool = False,
    progress_bar: bool = True,
    device: Any = None,
) -> Estimate:
    """The mean over rows of log p(v) = −F(v) − log Z, in nats; given the covariates, if any.

    Where the hidden layers can't be summed out, the result is a lower bound, and says so.

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments.
        method: "exact" refuses anything less. "ais" anneals log Z or, for a directed model, each
            row's posterior. "variational" is the bound of `guide`, and "importance" the tighter
            one of sampling from it. "auto" is exact up to 2^16 states a row, or 2^12 with missing
            values. Beyond that it samples from `guide` if there is one, and else anneals a directed
            model and takes the mean-field bound of an undirected one. "raise" is "auto" with log Z
            by reverse AIS.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        weights: how many rows each one stands for in the mean.
        guide: a `MeanFieldGuide`, which is the default, or a trained `AmortizedGuide` or guide
            function.
        num_chains: the number of AIS runs, or of draws from the guide. By default there are 200
            runs for log Z, 16 for each row's posterior, and 100 draws.
        num_temperatures: as for `log_partition`; by default 500 for each row's posterior.
        accuracy, path, distributed: as for `log_partition`.
        missing: "marginalize" treats NaN entries as unobserved, and scores the rest of each row.
        progress_bar: whether AIS shows one.
        device: such as "cuda" or "cuda:1". By default, that of the model's params.

    Raises:
        Interrupted: on Ctrl-C during AIS, which first hurries to its end. Its `result` holds that
            rougher estimate.
    """
    check_choice("method", method, [*_METHODS, "importance", "variational"])
    processes = ProcessGroup.of(host.ops, distributed)
    log_z_key = processes.shared_key(make_key(host, seed))  # as log_partition's is, for this seed
    rows_key = host.ops.split(log_z_key, _SPARE_KEY + 1)[_SPARE_KEY]
    guide = as_guide(host, guide)
    dataset_reader = read_dataset(host, model, data, guide, missing, weights=weights)
    weights = dataset_reader.dataset.weights

    def settings(method: str, key: Key, chains: int, temperatures: int | None) -> Settings:
        chains = chains if num_chains is None else num_chains
        temperatures = temperatures if num_temperatures is None else num_temperatures
        return Settings(
            method, key, chains, temperatures, progress_bar, processes, row_weights=weights
        )

    for_log_z = settings(method if method in _METHODS else "auto", log_z_key, _NUM_CHAINS, None)
    for_log_z = replace(for_log_z, accuracy=accuracy)
    snapshots = checked_path(host, path)
    counts = num_chains, num_temperatures, accuracy, len(dataset_reader.dataset), len(snapshots)
    check_same_model(processes, dataset_reader.first, method=method, numbers=counts)
    for_log_z.is_exact(dataset_reader.first.batch.core)  # refuses before any work
    cores = _cores(snapshots, dataset_reader.first)
    how, batches = (
        _posterior_method(method, model, dataset_reader.first, guide),
        (traced.batch for traced in dataset_reader),
    )
    if how == "exact":
        rows = Estimate(0.0, 0.0, how, per_row=_log_masses(dataset_reader))
    elif how == "ais":
        rows = annealed_bound(batches, settings(how, rows_key, _ROW_CHAINS, _ROW_TEMPERATURES))
    else:
        guided = _variational(guide or MeanFieldGuide.on(host)(model), dataset_reader.first)
        rows = guided_bound(batches, guided, settings(how, rows_key, _NUM_DRAWS, 2))
    log_z = _log_partition_for(dataset_reader, for_log_z, cores)
    per_row = rows.per_row - (log_z.value if log_z.per_row is None else log_z.per_row)
    value = mean_over_rows(host.ops.to_numpy(per_row), weights)
    methods = "+".join(dict.fromkeys(x.method for x in (rows, log_z) if x.method != "exact"))
    return Estimate(
        value, math.hypot(rows.stderr, log_z.stderr), methods or "exact", rows.is_bound, per_row
    )


def _posterior_method(
    method: str, model: Model, first: TracedModel, guide: BoundGuide | None
) -> str:
    """Choose how to find each row's posterior mass, given the caller's `method`."""
    if method in ("exact", "importance", "variational"):
        return method
    posterior, is_directed = first.batch.posterior, first.batch.log_z is not None
    if method == "ais" and is_directed and posterior.layers:
        return "ais"
    if is_cheap_to_sum(first.batch, posterior):
        return "exact"
    if guide is not None:
        return "importance"
    has_mean_field = MeanFieldGuide.on(first.trace.host)(model).why_unsupported(first) is None
    return "variational" if has_mean_field and not is_directed else "ais"


def _variational(guide: BoundGuide, first: TracedModel) -> WeightedInference:
    """The trained guide, refused unless it gives a distribution and so a bound."""
    guide.check_applies(first)
    if not isinstance(guide.core, VariationalInference):
        name = "This guide" if isinstance(guide, GuideFunction) else type(guide).__name__
        raise ValueError(
            f"{name} gives one value for each row, which bounds no likelihood. "
            "Leave the guide out, or use ebm.MeanFieldGuide or ebm.AmortizedGuide."
        )
    return guide.trained_inference(first.batch)


def _log_masses(dataset_reader: DatasetReader) -> Array:
    """The exact log mass −F(v) of every row."""
    exact.check_feasible(dataset_reader.first.batch.posterior, "The free energy", _FOR_A_BOUND)
    blocks = [_posterior_log_mass(traced.batch) for traced in dataset_reader]
    return dataset_reader.reader.host.ops.xp.concat(blocks)


@compiled()
def _posterior_log_mass(batch: Batch) -> Array:
    return exact.log_mass(batch.posterior)


def _cores(path: Sequence[Params], traced: TracedModel) -> list[Target]:
    """The part of the model that log Z depends on, at each of the params in `path`."""
    if path and traced.batch.has_covariates:
        raise ValueError(
            "path needs one log Z for all rows, but this model's differs from row to row. Leave "
            "it out."
        )
    return [batch.core for batch in read_along(path, traced)]


def _log_partition_for(
    dataset_reader: DatasetReader, settings: Settings, path: list[Target]
) -> Estimate:
    """Estimate log Z for a model on its data: one for each row if there are covariates."""
    first = dataset_reader.first.batch
    if first.has_covariates:
        return estimate_log_mass((x.batch.core.broadcast(x.rows) for x in dataset_reader), settings)
    blocks = ((x.batch, np.ones(x.rows)) for x in dataset_reader)
    summary = functools.cache(lambda: (dataset_reader.sample().batch, visible_moments(blocks)))
    return estimate_log_mass([first.core], settings, summary if first.visible else None, path)
