"""The remainder of a model's density, found by running the model again at other values."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Shape, backend, tree_leaves, tree_map
from ebmppl.density.families import Bernoulli, Natural
from ebmppl.density.remainder import Remainder, Terms
from ebmppl.density.target import Values, total
from ebmppl.density.terms import Layer
from ebmppl.ppl import site_terms
from ebmppl.ppl.recording import Recording, Site
from ebmppl.ppl.roles import Roles

_ARRAY = "\0array"
"""Holds the place of an argument that is among the remainder's inputs."""


def remainder_of(
    recording: Recording, roles: Roles, layers: dict[str, Layer], rows: Shape, are_rows_alike: bool
) -> Remainder:
    """If the rows are alike, one stands for all, so that chains need not match the batch."""
    ops = recording.host.ops
    if any(message["type"] == "mutable" for message in recording.messages.values()):
        raise ValueError(
            f"Site {next(iter(roles.non_conjugate))!r} is not conjugate, so the model is run again "
            "at every step, which can't carry its mutable state. Make that state a param."
        )
    arrays = [x for x in tree_leaves((recording.args, recording.kwargs)) if ops.is_array(x)]
    one_row = are_rows_alike and bool(rows)
    replay = Replay(
        recording, roles, layers, (1,) * len(rows) if one_row else rows, one_row, arrays
    )
    arrays = [x[:1] if one_row and x.ndim else x for x in arrays]
    inputs = tree_map(ops.asarray, recording.values_of_params), arrays
    sites = tuple(roles.non_conjugate)
    coupled = tuple(name for name in roles.children if name not in roles.dependents)
    return Remainder(
        replay, sites, roles.children, coupled, () if one_row else rows, inputs, {}, {}
    )


class Replay:
    """`Remainder.function`. A model needn't broadcast, so it is mapped over the chains."""

    def __init__(
        self,
        recording: Recording,
        roles: Roles,
        layers: dict[str, Layer],
        rows: Shape,
        one_row: bool,
        arrays: list[Array],
    ) -> None:
        self.identity: Hashable = object()
        self._host, self._model, self._roles = recording.host, recording.model, roles
        self._rows, self._batch_rows = rows, () if one_row else rows
        readable = [*roles.non_conjugate, *roles.children]
        self._shapes = {name: layers[name].shape for name in readable}
        self._codecs = {
            name: None if name in roles.priors else recording.sites[name].about.codec
            for name in readable
        }
        self._outline = _outline(recording)
        self._call = tree_map(
            lambda x: _ARRAY if self._host.ops.is_array(x) else x,
            (recording.args, recording.kwargs),
        )
        # A model may use an argument where it could have used the site that observes it.
        self._observers = {
            i: name
            for i, x in enumerate(arrays)
            for name in readable
            if recording.sites[name].given is x
        }
        self._binary = [n for n in roles.non_conjugate if isinstance(layers[n].family, Bernoulli)]
        self._needs_integers = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replay) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __call__(self, inputs: Any, values: Values) -> Terms:
        ops = self._host.ops
        batch = np.broadcast_shapes(
            self._batch_rows, *(tuple(x.shape[:-1]) for x in values.values())
        )
        count = math.prod(batch) // math.prod(self._rows)
        stacked = {
            name: ops.xp.broadcast_to(x, (*batch, x.shape[-1])).reshape(
                (count, *self._rows, *self._shapes[name])
            )
            for name, x in values.items()
        }
        with self._host.hidden(), self._host.isolated(0), self._host.unvalidated():
            offset, stacked_naturals = ops.vmap(functools.partial(self._terms, inputs))(stacked)
        naturals = {
            name: tree_map(
                lambda x: x.reshape((*batch, x.shape[-1])), Natural(**{"linear": None, **parts})
            )
            for name, parts in stacked_naturals.items()
        }
        return Terms(offset.reshape(batch), naturals)

    def _terms(self, inputs: Any, values: Values) -> tuple[Array, dict[str, dict[str, Array]]]:
        like, rows = next(iter(values.values())), self._rows
        sites = self._recorded(inputs, values).sites
        offsets: list[Array] = []
        naturals: dict[str, Natural] = {}
        for name, x in values.items():
            codec = self._codecs[name]
            if codec is not None and (term := codec.log_jacobian(x)) is not None:
                offsets.append(term.reshape((*rows, -1)).sum(-1))
        for name in self._roles.dependents:
            offset, additions = self._site_terms(sites[name], values, like)
            offsets += [] if offset is None else [offset]
            for child, own in additions.items():
                if child in values:
                    offsets.append(own.unit_scores(values[child].reshape((*rows, -1))).sum(-1))
                else:
                    naturals[child] = naturals[child].plus(own) if child in naturals else own

        def full(x: Array, *core: int) -> Array:
            return backend(like).xp.broadcast_to(x, (*rows, *core))

        parts = {  # torch can't map over a None
            name: {k: full(x, x.shape[-1]) for k, x in own._asdict().items() if x is not None}
            for name, own in naturals.items()
        }
        return full(total([backend(like).asarray(0, like), *offsets])), parts

    def _site_terms(
        self, site: Site, values: Values, like: Array
    ) -> tuple[Array | None, dict[str, Natural]]:
        declared = site.about.declared if site.name in self._roles.layers else None
        # Far from 0, a Normal's natural form loses the precision that its own log_prob keeps.
        if declared is not None and (declared.scale is None or site.name not in values):
            own, constant = site_terms.natural(site, self._rows, like)
            return constant, {site.name: own}
        if (child := self._roles.fields.get(site.name)) is not None:
            assert site.pairing is not None
            is_on_left = site.pairing.left.source == child
            return None, {child: site_terms.field(site, is_on_left, like)}
        return site_terms.log_prob(site, like).reshape((*self._rows, -1)).sum(-1), {}

    def _recorded(self, inputs: Any, values: Values) -> Recording:
        """Binary sites are floats, which have a gradient, unless the model fails on those."""
        if not self._needs_integers:
            try:
                return self._attempt(inputs, values)
            except (TypeError, IndexError, ValueError):
                if not self._binary:
                    raise
                self._needs_integers = True
        xp = self._host.ops.xp
        integers = {name: xp.astype(values[name], xp.int32) for name in self._binary}
        return self._attempt(inputs, values | integers)

    def _attempt(self, inputs: Any, values: Values) -> Recording:
        params, arrays = inputs
        values = {
            n: x if (c := self._codecs[n]) is None else c.to_site(x) for n, x in values.items()
        }
        filled = (values.get(self._observers.get(i, ""), x) for i, x in enumerate(arrays))
        args, kwargs = tree_map(lambda x: next(filled) if x is _ARRAY else x, self._call)
        recording = Recording(self._host, self._model, args, kwargs, params, values).run()
        if _outline(recording) != self._outline:
            raise ValueError(
                "A model with sites that aren't conjugate is run again at every step, out of reach "
                "of the handlers around this call, and it then declared something else. Apply "
                "handlers to the model itself, as in condition(model, ...)."
            )
        return recording


def _outline(recording: Recording) -> list[tuple[str, bool, bool]]:
    return [(n, s.is_free, s.about.strength is None) for n, s in recording.sites.items()]
