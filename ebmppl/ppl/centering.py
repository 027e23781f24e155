"""Centered updates (Montavon and Müller 2012; Melchior, Fischer and Wiskott 2016).

With m the mean of each layer, write a coupling as (x − mₓ)' W (y − m_y). That is the same model
with the biases b = b̃ − W m, so the optimizer can hold b̃ in place of b. A step in W then no longer
drags the mean fields along, which is what makes plain updates slow and touchy.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ebmppl.arrays import Array, backend
from ebmppl.density.operators import Operator
from ebmppl.density.statistics import VALUES
from ebmppl.density.target import Values
from ebmppl.density.terms import Coupling
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.host import Params
from ebmppl.ppl.recording import Recording


class Offsets(NamedTuple):
    """The declared bias is the optimizer's value + shift − (W · mean) in the bias's units."""

    means: Values
    shifts: Params


def bias_params(declaration: Declaration) -> dict[str, str]:
    """For each layer whose bias is itself an unconstrained param, that param's name."""
    recording, found = declaration.recording, {}
    for layer in declaration.target.layers:
        declared = recording.sites[layer.name].about.declared
        for name, param in recording.params.items():
            is_bias = declared is not None and recording.host.same_array(param.value, declared.bias)
            is_free = param.constraint is None and not param.is_frozen
            if is_bias and is_free and tuple(param.value.shape) == layer.shape:
                found[layer.name] = name
    return found


class Pull(NamedTuple):
    """One end of a coupling, whose layer has the param `bias` and the neighbour `other`."""

    bias: str
    other: str
    is_left: bool
    weight: Array
    pattern: Operator | None
    weight_param: str | None
    """The param that is this weight, where nothing else is needed to find the pull."""
    slope: Array | float


def find_pulls(recording: Recording, biases: dict[str, str], layers: Collection[str]) -> list[Pull]:
    pulls, same = [], recording.host.same_array
    for left, weight, right, pattern in recording.pairings.values():
        if (left.statistic, right.statistic) != VALUES:
            continue
        names = [name for name, param in recording.params.items() if same(param.value, weight)]
        ends = (left.source, right.source, True), (right.source, left.source, False)
        for own, other, is_left in ends:
            if own in biases and other is not None and other in layers:
                declared = recording.sites[own].about.declared
                assert declared is not None
                param = names[0] if names and declared.scale is None else None
                # Layers that share a bias share its correction too.
                slope = declared.family.slope(declared.scale) * list(biases.values()).count(
                    biases[own]
                )
                pulls.append(Pull(biases[own], other, is_left, weight, pattern, param, slope))
    return pulls


def mean_fields(pulls: list[Pull], params: Params, means: Values) -> Params:
    """W · mean for each bias param, in that param's units and shape."""
    fields: dict[str, Array] = {}
    for pull in pulls:
        mean = means[pull.other]
        weight = pull.weight if pull.weight_param is None else params[pull.weight_param]
        matrix = backend(mean).asarray(weight, mean)
        coupling = Coupling("left", "right", matrix, None, pull.pattern)
        field = coupling.field_from("right" if pull.is_left else "left", mean)
        field = field.reshape(params[pull.bias].shape) / pull.slope
        fields[pull.bias] = fields[pull.bias] + field if pull.bias in fields else field
    return fields
