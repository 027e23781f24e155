"""Pictures of models, chains and training runs. Each function returns a Matplotlib `Figure`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import to_numpy
from ebmppl.diagnostics.conversion import arrays_of
from ebmppl.diagnostics.fit_report import FitReport
from ebmppl.diagnostics.kernel_checks import mean_by_rung
from ebmppl.diagnostics.projections import slowest_projections
from ebmppl.errors import check_count, quoted

__all__ = [
    "autocorrelation",
    "chains",
    "filters",
    "fit_report",
    "ladder",
    "learning_curves",
    "traces",
]

_TRACKED = ("log_likelihood", "elbo", "log_joint", "log_partition")


def filters(
    weight: Any,
    image_shape: tuple[int, int] | None = None,
    *,
    num_filters: int = 100,
    sort: bool = True,
) -> Any:
    """Plot each hidden unit's weights as an image, on one scale: red is positive, blue negative.

    Args:
        weight: a matrix shaped (pixels, units).
        image_shape: an image's height and width; by default it is square.
        num_filters: the largest number of units to show, from the strongest down.
        sort: False shows the first units in their own order, as a topographic map needs.
    """
    matrix = to_numpy(weight)
    if matrix.ndim != 2:
        raise ValueError(f"weight must be shaped (pixels, units), but it is {matrix.shape}.")
    order = np.argsort(-np.linalg.norm(matrix, axis=0)) if sort else np.arange(matrix.shape[1])
    images = _as_images(matrix.T[order[: check_count("num_filters", num_filters)]], image_shape)
    columns = math.ceil(math.sqrt(len(images)))
    padded = np.pad(images, [(0, -len(images) % columns), (0, 0), (0, 0)], constant_values=np.nan)
    limit = np.quantile(abs(images), 0.995) or 1
    grid = padded.reshape(-1, columns, *images.shape[1:])
    figure, axes, image = _mosaic(grid, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, ax=axes, shrink=0.6, label="weight")
    return figure


def chains(
    draws: Any,
    site: str | None = None,
    image_shape: tuple[int, int] | None = None,
    *,
    num_chains: int = 8,
    num_draws: int = 16,
) -> Any:
    """Plot a strip of images for each chain, evenly spaced in time. A stuck chain repeats itself.

    Args:
        draws: the result of `run_chains`, or anything that `to_arviz` takes.
        site: the site to show; by default the largest.
        image_shape: an image's height and width; by default the site's own, or a square.
        num_chains, num_draws: the largest numbers of chains and of draws to show.
    """
    sites = arrays_of(draws)[0]
    site = max(sites, key=lambda name: sites[name].size) if site is None else site
    if site not in sites:
        raise ValueError(f"site is {site!r}, but the draws hold {quoted(sites)}.")
    x = sites[site][: check_count("num_chains", num_chains)]
    count = min(check_count("num_draws", num_draws), x.shape[1])
    times = np.linspace(0, x.shape[1] - 1, count).round().astype(int)
    image_shape = x.shape[2:] if image_shape is None and x.ndim == 4 else image_shape
    images = _as_images(x[:, times].reshape(len(x), count, -1), image_shape)
    figure, axes, _ = _mosaic(images, cmap="gray_r")
    axes.set(xlabel=f"draws 0 to {times[-1]} of {site!r}", ylabel="chains")
    return figure


def traces(draws: Any, *, num_chains: int = 4) -> Any:
    """Plot the log density, each site's mean and the slowest projection, draw by draw.

    Chains that mix overlap.

    Args:
        draws: the result of `run_chains`, or anything that `to_arviz` takes.
        num_chains: the largest number of chains to show.
    """
    series = _summaries(draws)
    figure, panels = _panels(len(series))
    for axes, (name, x) in zip(panels, series.items(), strict=True):
        axes.plot(x[: check_count("num_chains", num_chains)].T, linewidth=0.6, alpha=0.8)
        axes.set_ylabel(name)
    panels[-1].set_xlabel("draw")
    return figure


def autocorrelation(draws: Any, *, max_lag: int = 100) -> Any:
    """Plot the autocorrelation of the series that `traces` shows.

    It is taken about the mean of all chains, so for chains in different modes it never falls to 0.

    Args:
        draws: the result of `run_chains`, or anything that `to_arviz` takes.
        max_lag: the longest lag, in kept draws.
    """
    figure, (axes,) = _panels(1, height=3.5)
    for name, x in _summaries(draws).items():
        x = x[:, np.isfinite(x).all(0)]
        x, lags = x - x.mean(), range(min(check_count("max_lag", max_lag) + 1, x.shape[1] // 2 + 1))
        products = np.array([(x[:, lag:] * x[:, : x.shape[1] - lag]).mean() for lag in lags])
        axes.plot(products / products[0] if products[0] else np.ones(len(lags)), label=name)
    axes.axhline(0, color="0.5", linewidth=0.6)
    axes.set(xlabel="lag, in draws", ylabel="autocorrelation")
    axes.legend(frameon=False)
    return figure


def ladder(draws: Any) -> Any:
    """Plot a tempered run's inverse temperatures, and the swap rate between neighbouring rungs.

    Args:
        draws: a run of `ParallelTempering` or `TemperedTransitions`.
    """
    stats = arrays_of(draws)[1]
    if "beta" not in stats:
        raise ValueError(
            "These draws have no ladder. Run ParallelTempering or TemperedTransitions."
        )
    figure, panels = _panels(1 + ("swap_rate" in stats))
    panels[0].plot(mean_by_rung(stats["beta"]), "o-", markersize=4)
    panels[0].set_ylabel("inverse temperature β")
    if "swap_rate" in stats:
        rates = mean_by_rung(stats["swap_rate"])
        panels[1].bar(np.arange(len(rates)) + 0.5, rates)
        panels[1].set(ylabel="swap rate", ylim=(0, 1), title=f"barrier {(1 - rates).sum():.1f}")
    panels[-1].set_xlabel("rung")
    return figure


def learning_curves(result: Any) -> Any:
    """Plot each metric of a training run by epoch, with its held-out value where there is one.

    Metrics that rest on a tracked log Z have a band of three standard errors.

    Args:
        result: the result of `fit`, or its `history`.
    """
    history = result if isinstance(result, Mapping) else result.history
    hidden = "seconds", "log_partition_stderr"
    names = [name for name in history if name not in hidden and not name.startswith("valid_")]
    if not names:
        raise ValueError("This history has no finished epoch, so there is nothing to draw.")
    figure, panels = _panels(len(names))
    for axes, name in zip(panels, names, strict=True):
        for label, key in (("training", name), ("held out", f"valid_{name}")):
            if key in history:
                epochs = np.arange(1, len(history[key]) + 1)
                axes.plot(epochs, history[key], ".-", markersize=3, label=label)
                if name in _TRACKED and "log_partition_stderr" in history:
                    band = np.outer([-3, 3], history["log_partition_stderr"])
                    axes.fill_between(epochs, *(history[key] + band), alpha=0.2)
        axes.set_ylabel(name.replace("_", " "))
    panels[0].legend(frameon=False)
    panels[-1].set_xlabel("epoch")
    return figure


def fit_report(report: FitReport) -> Any:
    """Plot a model's draws beside the data: their projections, shares, means and correlations.

    Args:
        report: the result of `check_fit`.
    """
    if not isinstance(report, FitReport):
        raise TypeError(f"report must come from ebm.check_fit, but it is {report!r:.60}.")
    figure = _figure(8, 7)
    places, shares, means, correlations = figure.subplots(2, 2).flat
    for i, name in enumerate(("data", "draws")):
        x, y = np.pad(report.projections[i], [(0, 0), (0, 1)]).T[:2]
        places.scatter(x, y, s=5, alpha=0.5, linewidths=0, label=name)
        shares.bar(np.arange(report.shares.shape[1]) + 0.8 + 0.4 * i, report.shares[i], 0.4)
    places.set(xlabel="first component", ylabel="second component")
    places.legend(frameon=False, markerscale=3)
    shares.set(xlabel="cluster", ylabel="share", xticks=range(1, report.shares.shape[1] + 1))
    for axes, name in ((means, "means"), (correlations, "correlations")):
        axes.scatter(*getattr(report, name), s=5, alpha=0.5, linewidths=0, color="0.2")
        axes.axline((0, 0), slope=1, color="0.5", linewidth=0.6)
        axes.set(xlabel=f"{name} of the data", ylabel=f"{name} of the draws")
    return figure


def _summaries(draws: Any) -> dict[str, np.ndarray]:
    """The scalar series that summarize a run, by label, each shaped (chain, draw)."""
    sites, stats = arrays_of(draws)
    means = {f"mean of {n}": x.reshape(*x.shape[:2], -1).mean(-1) for n, x in sites.items()}
    series = ({"log density": stats["lp"]} if "lp" in stats else {}) | means
    if (slowest := slowest_projections(sites)) is not None:  # known for the second half alone
        missing = next(iter(means.values())).shape[1] - slowest.shape[1]
        series["slowest projection"] = np.pad(
            slowest[..., 0], [(0, 0), (missing, 0)], constant_values=np.nan
        )
    return series


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("ebmppl.plots needs Matplotlib: pip install matplotlib.") from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def _panels(count: int, height: float = 2) -> tuple[Any, Any]:
    figure = _figure(8, 0.6 + height * count)
    return figure, figure.subplots(count, sharex=True, squeeze=False)[:, 0]


def _as_images(flat: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    pixels = flat.shape[-1]
    shape = (math.isqrt(pixels),) * 2 if shape is None else tuple(shape)
    if len(shape) != 2 or math.prod(shape) != pixels:
        raise ValueError(
            f"{pixels} units don't make an image of shape {shape}. Pass its height and width as "
            "image_shape."
        )
    return flat.reshape(*flat.shape[:-1], *shape).astype(float)


def _mosaic(images: np.ndarray, **style: Any) -> tuple[Any, Any, Any]:
    """Show images shaped (rows, columns, height, width), with a grey line between them."""
    framed = np.pad(images, [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=np.nan)
    sheet = np.block(list(map(list, framed)))[1:, 1:]
    inches = 8 / max(sheet.shape)
    figure = _figure(1 + inches * sheet.shape[1], 0.5 + inches * sheet.shape[0])
    axes = figure.subplots()
    axes.set(xticks=[], yticks=[], facecolor="0.7")
    return figure, axes, axes.imshow(sheet, interpolation="nearest", **style)
