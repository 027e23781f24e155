"""What `fit` returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ebmppl.errors import quoted
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.host.protocol import Model, Params


@dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` learned.

    Attributes:
        params: the host's arrays, by param name. Frozen ones and the guide's are there too.
        history: an array with an entry for each epoch, under "seconds" and under the figures that
            suit the model, in nats per row on up to 500 training rows; with `valid`, each also has
            a "valid_" twin. They are "log_likelihood" if that is cheap to compute exactly, and
            "pseudo_log_likelihood" for an undirected model. With a guide, they are "elbo", or
            "log_joint" at a point guide's codes. If log Z is unknown, a guide or gaps that are
            summed out give "reconstruction", or else "log_mass", which lacks log Z. With
            persistent chains, "chain_autocorrelation" is near 0 while they mix, and near 1 once
            they are stuck; it is NaN for the first 200 updates. Where hidden layers are coupled,
            "dead_units_" and a site's name counts its units whose means hardly vary over the rows.
            With `valid`, a log Z that isn't cheap is tracked: "log_partition" and its
            "log_partition_stderr" then give "log_likelihood", or a guide's figure, here too.
        model: the model, with `params` bound.
        guide: likewise; None if the hidden layers were summed out.
        snapshots: up to `num_snapshots` dicts like `params`, from the start of the run on. They are
            a `path` for `log_likelihood`, `log_partition` and `ParallelTempering`.
    """

    params: Params
    history: dict[str, np.ndarray]
    model: Model
    guide: BoundGuide | None = None
    snapshots: tuple[Params, ...] = ()

    def __repr__(self) -> str:
        last = "".join(f", {name}={values[-1]:.4g}" for name, values in self.history.items())
        return f"FitResult(params=[{quoted(self.params)}]{last})"
