"""A guide as a caller meets it: bound to a model, and callable by the host's own `SVI`."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable
from typing import Any, ClassVar, Self

from ebmppl.arrays import Key, Shape, detached
from ebmppl.density.batch import Batch
from ebmppl.errors import quoted
from ebmppl.posteriors.base import Guided, Inference, Weights
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.binding import Bindable, check_model, with_params
from ebmppl.ppl.checks import check_data
from ebmppl.ppl.columns import labelled, labels_of
from ebmppl.ppl.data import Call
from ebmppl.ppl.evidence import check_has_visible
from ebmppl.ppl.freezing import GUIDE_PARAMS
from ebmppl.ppl.host import Host, Hosted, Message, Model, Params
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.reprs import ShownAsCalled


class Guide(ShownAsCalled, Hosted, Bindable):
    """A way to find a model's hidden sites from its visible ones.

    Its own weights, if it learns any, are params whose names start with its `name` and a dot.
    """

    _works_untrained: ClassVar[bool] = False
    _reader: Reader | None

    def __init__(self, model: Model, inference: Inference, name: str = "guide") -> None:
        check_model(model)
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that isn't empty, but it is {name!r:.60}.")
        self._model, self._inference, self._prefix = model, inference, f"{name}."
        self._bound: Weights = {}
        self._forget()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Draw each hidden site, with whatever log-probability makes the host's ELBO our own.

        So even a loss that would mistrain a discrete guide gets the right value and gradient.
        """
        host, declaration = self._host, self._read_under_svi((args, kwargs))
        batch, recording = declaration.batch, declaration.recording
        phase_key, draw_key, down_key = host.ops.split(host.next_key(), 3)
        phase = self._inference.phase(phase_key, batch, self._declared_weights(batch))
        unobserved = batch.model.given(batch.visible)
        values = detached(unobserved.drawn_down(down_key, phase.drawn(draw_key), batch.rows))
        log_prob = unobserved.log_density(values) - phase.log_mass
        infer = {GUIDE_PARAMS: recording.values_of_params}
        for name in unobserved.names:
            site, like = recording.sites[name], recording.messages[name]
            within_rows = site.about.batch_shape[len(declaration.rows) :]
            share = log_prob.reshape((*declaration.rows, *(1,) * len(within_rows)))
            share = host.ops.xp.broadcast_to(share, site.about.batch_shape)
            share = share / math.prod(within_rows)
            value = declaration.to_site(name, values[name])
            host.point(name, value, share, like, declaration.row_weight, infer)
            log_prob = host.ops.xp.zeros_like(log_prob)

    def _read_under_svi(self, call: Call) -> Declaration:
        """Run the model at the params that `SVI` holds. Only its plates show, to be replayed."""

        def hide(message: Message) -> None:
            if message["type"] == "param":
                message["value"] = self._host.svi_value(message, self._seen)
            if message.get("name") is not None and not self._host.is_plate(message):
                message["stop"] = True

        reader = self._reader_for(self._model)
        with self._host.intercept(hide, lambda message: None):
            recording = reader.record(call, seed=None)
        check_data(recording)
        declaration = reader.assemble(recording)
        check_has_visible(declaration)
        self._check(declaration)
        reader.check_rows(declaration)
        return declaration

    def _obstacle(self, declaration: Declaration) -> str | None:
        posterior = declaration.batch.posterior
        if declaration.batch.known and not self._inference.takes_gaps:
            return (
                "the data have gaps, and a network needs whole rows. Leave the guide out or use "
                "ebm.MeanFieldGuide or ebm.MAPGuide, or fill the gaps first with ebm.impute."
            )
        for name in posterior.names:
            if (codec := declaration.codec(name)) is not None and not codec.is_identity:
                return (
                    f"{name!r} is {declaration.recording.sites[name].about.label}, and a guide "
                    "needs sites that are binary, one-hot, or free over all real numbers. Sample "
                    "it with ebm.BlockGibbs(model)."
                )
        return self._inference.obstacle(posterior)

    def _check(self, declaration: Declaration) -> None:
        if (reason := self._obstacle(declaration)) is not None:
            raise ValueError(f"{type(self).__name__} doesn't apply to this model: {reason}")

    def _shapes(self, batch: Batch) -> dict[str, Shape]:
        signature = tuple((x.name, x.shape, x.name in batch.visible) for x in batch.model.layers)
        if signature not in self._known_shapes:
            weights = self._inference.init(self._host.ops.key(0), detached(batch))
            self._known_shapes[signature] = {name: tuple(x.shape) for name, x in weights.items()}
        return self._known_shapes[signature]

    def _checked(self, weights: Weights, batch: Batch) -> Weights:
        shapes = self._shapes(batch)
        found = {name: tuple(x.shape) for name, x in weights.items()}
        if wrong := [n for n in found if found[n] != shapes.get(n)]:
            raise ValueError(
                f"The guide's param {self._prefix + wrong[0]!r} has the shape {found[wrong[0]]}, "
                f"but for this model it needs {shapes.get(wrong[0], 'no such param')}. The data "
                "must observe the sites that they did in training, and the values belong to this "
                "guide; on Pyro, stale ones may be in the param store."
            )
        return weights

    def _first_weights(self, key: Key, batch: Batch) -> Weights:
        """Where training starts."""
        return self._checked(self._inference.init(key, detached(batch)) | self._bound, batch)

    def _declared_weights(self, batch: Batch) -> Weights:
        """From `param` statements, for the host's `SVI` to train."""
        first = functools.cache(lambda: self._first_weights(self._host.next_key(), batch))

        def declare() -> Weights:
            return {
                name: self._host.param(self._prefix + name, lambda _, name=name: first()[name])  # type: ignore[misc]
                for name in self._shapes(batch)
            }

        return self._checked(with_params(self._host, declare, self._params(self._bound))(), batch)

    def _trained(self, batch: Batch) -> Guided:
        """With the weights that are bound, or in the host's store."""
        stored = {n: self._host.stored_value(self._prefix + n) for n in self._shapes(batch)}
        weights = {name: x for name, x in stored.items() if x is not None} | self._bound
        if missing := [self._prefix + name for name in stored if name not in weights]:
            if weights or not self._works_untrained:
                raise ValueError(
                    f"This {type(self).__name__} is untrained: it has no values for "
                    f"{quoted(missing)}. Use result.guide from ebm.fit, or "
                    "ebm.with_params(guide, params)."
                )
            weights = self._first_weights(self._host.ops.key(0), batch)
        return Guided(self._inference, detached(self._checked(weights, batch)))

    def _params(self, weights: Weights) -> Params:
        return {self._prefix + name: x for name, x in weights.items()}

    def _weights(self, params: Params) -> Weights:
        own = {name: x for name, x in params.items() if name.startswith(self._prefix)}
        return {name.removeprefix(self._prefix): x for name, x in own.items()}

    def _with_params(self, params: Params) -> Self:
        others = {name: x for name, x in params.items() if not name.startswith(self._prefix)}
        model = with_params(self._host, self._model, labelled(others, labels_of(params)))
        return self._rebound(model, self._weights(params))

    def _rebound(self, model: Model, weights: Weights) -> Self:
        guide = copy.copy(self)
        guide._model, guide._bound = model, self._bound | weights
        return guide

    def _reader_for(self, model: Model) -> Reader:
        """Finding what depends on what takes longer than encoding, so the last finding is kept."""
        if self._reader is None or self._reader.model is not model:
            self._reader = Reader(self._host, model, has_data=True)
        return self._reader

    def _forget(self) -> None:
        self._reader = None
        self._seen: set[str] = set()
        self._known_shapes: dict[Hashable, dict[str, Shape]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()


def check_guide(host: Host, guide: Any) -> None:
    if isinstance(guide, type) and issubclass(guide, Guide):
        raise TypeError(f"guide is a class. Build it on the model: {guide.__name__}(model).")
    if not isinstance(guide, Guide) or guide._host.name != host.name:
        raise TypeError(
            f"guide must be one of ebmppl.{host.name}'s, such as ebm.MeanFieldGuide(model), but it "
            f"is {guide!r:.80} from {type(guide).__module__}. To bind a guide's weights, use "
            "ebm.with_params; the host's own guides train under its own SVI."
        )
