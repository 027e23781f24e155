"""From data to hidden codes, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape, compiled
from ebmppl.density import exact
from ebmppl.density.target import Target, Values
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.data import BLOCK_ROWS, Dataset
from ebmppl.ppl.evidence import Evidence, read_without_data
from ebmppl.ppl.host import Host, Model
from ebmppl.ppl.samplers import check_free_sites


def encode(host: Host, model: Model, data: Any) -> dict[str, Array]:
    """The exact posterior mean of each hidden site, for each row: E[h | v].

    Args:
        model: a model function with its parameters bound.
        data: an array, or a tuple or dict of arrays, for the model's arguments. A visible site
            given as None counts as hidden, so a label layer's mean is its class probabilities.

    Returns:
        An array shaped (rows, ...) for each site that the data don't observe.
    """
    evidence = Evidence(host, model, data)
    exact.check_feasible(evidence.first.batch.posterior, "The posterior means")
    return _joined(host, [_means(d.target, d.batch.visible, d.rows) for d in evidence])


def decode(
    host: Host, model: Model, codes: Mapping[str, Any], data: Any = None
) -> dict[str, Array]:
    """The mean of each other site, with the sites in `codes` held at those values: E[v | h].

    Args:
        model: a model function with its parameters bound.
        codes: an array shaped (rows, ...) by site name, as `encode` returns it. The values may be
            means rather than states.
        data: the covariates for these rows, if the model has any. Visible values are ignored.

    Returns:
        An array shaped (rows, ...) for each site that is not in `codes`.
    """
    if not isinstance(codes, Mapping):
        raise TypeError(
            f"codes must be a dict of arrays by site name, such as {{'h': ...}}, but it is a "
            f"{type(codes).__name__}."
        )
    dataset = Dataset.of(codes, "codes")
    if data is None:
        first = read_without_data(host, model)
        declarations: Any = [first] * -(-len(dataset) // BLOCK_ROWS)
        num_rows = first.target.batch_shape or (len(dataset),)
    else:
        declarations = Evidence(host, model, data, needs_visible=False)
        first, num_rows = declarations.first, (len(declarations.dataset),)
    if num_rows != (len(dataset),):
        raise ValueError(
            f"codes has {len(dataset)} rows, but the model has {num_rows}. Pass one for each."
        )
    _check_codes(dataset.arrays, first)
    means = []
    for declaration, (_, block) in zip(declarations, dataset.blocks(), strict=True):
        target = declaration.target
        values = {
            n: target[n].flattened(host.ops.asarray(x, target.offset)) for n, x in block.items()
        }
        exact.check_feasible(target.given(values), "The means")
        means.append(_means(target, values, (len(Dataset(block)),)))
    return _joined(host, means)


@compiled("rows")
def _means(target: Target, values: Values, rows: Shape) -> dict[str, Array]:
    means = exact.means(target.given(values), rows)
    return {name: target[name].unflattened(x) for name, x in means.items()}


def _joined(host: Host, blocks: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: host.ops.xp.concat([block[name] for block in blocks]) for name in blocks[0]}


def _check_codes(codes: Mapping[str, np.ndarray], declaration: Declaration) -> None:
    check_free_sites("codes", codes, declaration)
    for name, x in codes.items():
        layer = declaration.target[name]
        if x is None or x.shape[1:] != layer.shape:
            raise ValueError(
                f"Site {name!r} needs codes with rows of shape {layer.shape}, but they have the "
                f"shape {np.shape(x)}. Pass them as encode returns them, with a row axis."
            )
        states = layer.family.states
        low, high = (-np.inf, np.inf) if states is None else (min(states.min(), 0), states.max())
        slack = 1e-3  # a computed mean may round to just outside
        if not (np.isfinite(x).all() and low - slack <= x.min() and x.max() <= high + slack):
            raise ValueError(
                f"The codes for site {name!r} must be finite and lie between {low:g} and {high:g}, "
                f"but they range from {x.min():g} to {x.max():g}. Pass states or their means."
            )
