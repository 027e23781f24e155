"""Where a public function runs: on the device of its model's params, and in which processes."""

from __future__ import annotations

import functools
import inspect
from contextlib import suppress
from typing import Any, cast

import numpy as np

from ebmppl.arrays import Team, tree_leaves
from ebmppl.arrays.seam import F
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.host import FROZEN, Host, Message
from ebmppl.ppl.streams import checksum


class _Found(Exception):
    """Ends a run of the model at its first param."""


def on_its_device(fn: F) -> F:
    """For a function of a host and then a model or a kernel. A keyword `device` overrules."""
    subject = list(inspect.signature(fn).parameters)[1]

    @functools.wraps(fn)
    def call(host: Host, *args: Any, **kwargs: Any) -> Any:
        model, device = args[0] if args else kwargs.get(subject), kwargs.get("device")
        if device is None:
            device = _device_of(host, getattr(model, "_model", model))
        with host.ops.on_device(device):
            return fn(host, *args, **kwargs)

    return cast(F, call)


def check_same_model(team: Team, declaration: Declaration, **settings: Any) -> None:
    """Chains that were pooled over different models would mean nothing."""
    if team.size > 1:
        recording, ops = declaration.recording, team.ops
        arrays = recording.values_of_params, [declaration.batch.visible, recording.arrays]
        params, data = (
            checksum([ops.to_numpy(ops.asarray(x)) for x in tree_leaves(part)]) for part in arrays
        )
        team.check_same(params=params, data=data, **settings)
        # Clamps and fixed weights show only here. These are computed, so they may round apart.
        own = [ops.to_numpy(ops.asarray(x)) for x in tree_leaves(declaration.target)]
        team.check_same(shapes=[x.shape for x in own])
        pairs = zip(own, team.agreed(own), strict=True)
        team.check_same(model=all(np.allclose(*pair, 1e-3, 1e-3, equal_nan=True) for pair in pairs))


def _device_of(host: Host, model: Any) -> Any:
    """None if the model can't be run without data as far as a param."""
    found = []

    def note(message: Message) -> None:
        if message["type"] in ("param", FROZEN) and message["value"] is not None:
            found.append(host.ops.device_of(tree_leaves(message["value"])[0]))
            raise _Found

    def look(message: Message) -> None:
        if message["type"] == "sample":
            raise _Found
        if message["type"] == "param" and message["value"] is None:
            message["value"] = host.initial_value(message, use_store=True)[0]
        note(message)

    with suppress(Exception), host.hidden(), host.isolated(0), host.intercept(look, note):
        slots = inspect.signature(model).parameters.values()
        model(*(None for x in slots if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD))
    return found[0] if found else None
