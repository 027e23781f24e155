"""Centered updates (Montavon and Müller 2012; Melchior, Fischer and Wiskott 2016).

With m the mean of each layer, write a coupling as (x − mₓ)' W (y − m_y). That is the same model
with the biases b = b̃ − W m, so the optimizer can hold b̃ in place of b. A step in W then no longer
drags the mean fields along, which is what makes plain updates slow and touchy.
"""

from __future__ import annotations

from typing import NamedTuple

from ebmppl.arrays import Array, backend
from ebmppl.density.target import Values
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
            if is_bias and param.constraint is None and tuple(param.value.shape) == layer.shape:
                found[layer.name] = name
    return found


def mean_fields(recording: Recording, biases: dict[str, str], means: Values) -> Params:
    """W · mean for each bias param, in that param's units and shape."""
    fields: dict[str, Array] = {}
    for left, weight, right in recording.pairings.values():
        for own, other in ((left.source, right.source), (right.source, left.source)):
            if own not in biases or other not in means:
                continue
            declared, mean = recording.sites[own].about.declared, means[other]
            assert declared is not None
            matrix = backend(mean).asarray(weight, mean)
            field = (matrix @ mean if own == left.source else mean @ matrix).reshape(
                recording.params[biases[own]].value.shape
            )
            field = field / declared.family.slope(declared.scale)
            name = biases[own]
            fields[name] = fields[name] + field if name in fields else field
    return fields
