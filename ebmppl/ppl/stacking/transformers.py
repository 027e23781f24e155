"""A scikit-learn transformer as a layer of a stack. It takes and gives flat rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from ebmppl.arrays import to_numpy


def is_transformer(entry: Any) -> bool:
    return hasattr(entry, "fit") and hasattr(entry, "transform") and not isinstance(entry, type)


def check_takes_weights(transformer: Any) -> None:
    from sklearn.utils.validation import has_fit_parameter

    if not has_fit_parameter(transformer, "sample_weight"):
        raise ValueError(
            f"pretrain got weights, but {type(transformer).__name__} takes no sample_weight. Leave "
            "them out, or transform the data beforehand."
        )


def fitted(transformer: Any, rows: Any, weights: Any, rng: np.random.Generator) -> Any:
    """A copy of the transformer, fitted to the rows, and seeded from `rng` if it has no seed."""
    from sklearn.base import clone

    own = clone(transformer)
    unseeded = [n for n, x in own.get_params().items() if n.endswith("random_state") and x is None]
    own.set_params(**{name: int(rng.integers(2**31)) for name in unseeded})
    own.fit(_flat(rows), **({} if weights is None else {"sample_weight": weights}))
    return own


def transformed(transformer: Any, rows: Any) -> np.ndarray:
    codes = transformer.transform(_flat(rows))
    return np.asarray(codes.toarray() if scipy.sparse.issparse(codes) else codes)


def _flat(rows: Any) -> np.ndarray:
    return to_numpy(rows).reshape((len(rows), -1))
