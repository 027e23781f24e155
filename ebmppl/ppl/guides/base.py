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
from ebmppl.posteriors.base import Inference, WeightedInference, Weights
from ebmppl.ppl.data.columns import labelled, labels_of
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.guides import advice
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.placement import placed_call
from ebmppl.ppl.host.protocol import Host, Message, Model, Params, check_model
from ebmppl.ppl.host.reprs import ShownAsCalled
from ebmppl.ppl.language.binding import Bindable, with_params
from ebmppl.ppl.language.freezing import GUIDE_PARAMS
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_whole_data
from ebmppl.ppl.tracing.dataset_reader import check_has_visible
from ebmppl.ppl.tracing.model_reader import ModelReader


class BoundGuide(ShownAsCalled, Hosted, Bindable):
    """A way to find a model's hidden sites from its visible ones.

    Its own weights, if it learns any, are params whose names start with its `name` and a dot.
    A subclass checks its arguments and builds its core. Other code uses only the names here that
    have no underscore: it calls `check_applies`, and then runs the core with `first_weights` in
    training, or with the `trained_inference` ones.

    Attributes:
        model_fn: the model function.
        core: the pure `Inference`.
        bound_weights: the weights that training or `with_params` gave it.
    """

    takes_inputs: ClassVar[bool] = False
    """Whether it needs batches from a reader that `keeps_inputs`."""
    _works_untrained: ClassVar[bool] = False
    _reader: ModelReader | None

    def __init__(self, model: Model, core: Inference, name: str = "guide") -> None:
        check_model(model)
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that isn't empty, but it is {name!r:.60}.")
        self.model_fn, self.core, self._prefix = model, core, f"{name}."
        self.bound_weights: Weights = {}
        self._forget()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Draw each hidden site, with whatever log-probability makes the host's ELBO our own.

        So even a loss that would mistrain a discrete guide gets the right value and gradient.
        """
        host, call = self.host, (args, kwargs)
        traced = placed_call(host, lambda: self._read_under_svi(call), self, call)
        placed_call(host, lambda: self._draw(traced), traced.target.offset)

    def _draw(self, traced: TracedModel) -> None:
        host, batch, trace = self.host, traced.batch, traced.trace
        phase_key, draw_key, down_key = host.ops.split(host.next_key(), 3)
        phase = self.core.phase(phase_key, batch, self.declared_weights(batch))
        unobserved = batch.model.given(batch.visible)
        values = detached(unobserved.drawn_down(down_key, phase.drawn(draw_key), batch.rows))
        log_prob = unobserved.log_density(values) - phase.log_mass
        infer = {GUIDE_PARAMS: trace.values_of_params}
        for name in unobserved.names:
            site, like = trace.sites[name], trace.messages[name]
            within_rows = site.info.batch_shape[len(traced.rows) :]
            share = log_prob.reshape((*traced.rows, *(1,) * len(within_rows)))
            share = host.ops.xp.broadcast_to(share, site.info.batch_shape)
            share = share / math.prod(within_rows)
            value = traced.to_site(name, values[name])
            host.point(name, value, share, like, traced.row_weight, infer)
            log_prob = host.ops.xp.zeros_like(log_prob)

    def _read_under_svi(self, call: Call) -> TracedModel:
        """Trace the model at the params that `SVI` holds. Only its plates show, to be replayed."""

        def hide(message: Message) -> None:
            if message["type"] == "param":
                message["value"] = self.host.svi_value(message, self._seen)
            if message.get("name") is not None and not self.host.is_plate(message):
                message["stop"] = True

        reader = self.reader_for(self.model_fn)
        with self.host.intercept(hide, lambda message: None):
            trace = reader.trace_call(call, seed=None)
        check_whole_data(trace, "a guide that the host calls")
        traced = reader.assemble(trace)
        check_has_visible(traced)
        self.check_applies(traced)
        reader.check_rows(traced)
        return traced

    @property
    def constraints(self) -> dict[str, Any]:
        """The host's constraint for any of its params that has one, by name."""
        return {}

    def why_unsupported(self, traced: TracedModel) -> str | None:
        """The reason that this guide doesn't apply to the traced model, or None if it does."""
        return advice.why_unsupported(self.core, traced)

    def check_applies(self, traced: TracedModel) -> None:
        """Refuse a traced model that this guide doesn't apply to."""
        if (reason := self.why_unsupported(traced)) is not None:
            raise ValueError(self._refusal(reason, traced))

    def _refusal(self, reason: str, traced: TracedModel) -> str:
        fix = advice.what_to_use(traced)
        return f"{type(self).__name__} doesn't apply to this model: {reason} {fix}"

    def _shapes(self, batch: Batch) -> dict[str, Shape]:
        """The shape that each of the guide's weights needs for this batch's model."""
        signature = tuple((x.name, x.shape, x.name in batch.visible) for x in batch.model.layers)
        if signature not in self._known_shapes:
            weights = self.core.init(self.host.ops.key(0), detached(batch))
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
        return self.host.ops.placed(weights)

    def first_weights(self, key: Key, batch: Batch) -> Weights:
        """The weights from which training starts: any that are bound, and otherwise new ones."""
        return self._checked(self.core.init(key, detached(batch)) | self.bound_weights, batch)

    def declared_weights(self, batch: Batch) -> Weights:
        """Declare the weights by `param` statements, for the host's `SVI` to train."""
        first = functools.cache(lambda: self.first_weights(self.host.next_key(), batch))

        def declare() -> Weights:
            return {
                name: self.host.param(self._prefix + name, lambda _, name=name: first()[name])  # type: ignore[misc]
                for name in self._shapes(batch)
            }

        return self._checked(
            with_params(self.host, declare, self.as_params(self.bound_weights))(), batch
        )

    def trained_inference(self, batch: Batch) -> WeightedInference:
        """The core with its trained weights: those that are bound, or in the host's store."""
        stored = {n: self.host.stored_value(self._prefix + n) for n in self._shapes(batch)}
        weights = {name: x for name, x in stored.items() if x is not None} | self.bound_weights
        if missing := [self._prefix + name for name in stored if name not in weights]:
            if weights or not self._works_untrained:
                raise ValueError(
                    f"This {type(self).__name__} is untrained: it has no values for "
                    f"{quoted(missing)}. Use result.guide from ebm.fit, or "
                    "ebm.with_params(guide, params)."
                )
            weights = self.first_weights(self.host.ops.key(0), batch)
        return WeightedInference(self.core, detached(self._checked(weights, batch)))

    def as_params(self, weights: Weights) -> Params:
        """The guide's weights as params, with its name in front of each one's."""
        return {self._prefix + name: x for name, x in weights.items()}

    def weights_in(self, params: Params) -> Weights:
        """The guide's weights among `params`, without its name in front."""
        own = {name: x for name, x in params.items() if name.startswith(self._prefix)}
        return {name.removeprefix(self._prefix): x for name, x in own.items()}

    def with_own_params(self, params: Params) -> Self:
        """A copy with its own weights among `params` bound to it, and the rest to its model."""
        others = {name: x for name, x in params.items() if not name.startswith(self._prefix)}
        model = with_params(self.host, self.model_fn, labelled(others, labels_of(params)))
        return self.rebound(model, self.weights_in(params))

    def rebound(self, model: Model, weights: Weights) -> Self:
        """A copy of the guide for `model`, with `weights` bound over any that it had."""
        guide = copy.copy(self)
        guide.model_fn, guide.bound_weights = model, self.bound_weights | weights
        return guide

    def reader_for(self, model: Model) -> ModelReader:
        """A reader for `model`. The last is kept, since finding roles is slower than encoding."""
        if self._reader is None or self._reader.model is not model:
            self._reader = ModelReader(self.host, model, has_data=True)
            self._reader.keeps_inputs = self.takes_inputs
        return self._reader

    def _forget(self) -> None:
        self._reader = None
        self._seen: set[str] = set()
        self._known_shapes: dict[Hashable, dict[str, Shape]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()


def check_guide(host: Host, guide: Any) -> None:
    """Refuse anything but one of this host's guides."""
    if isinstance(guide, type) and issubclass(guide, BoundGuide):
        raise TypeError(f"guide is a class. Build it on the model: {guide.__name__}(model).")
    if not isinstance(guide, BoundGuide) or guide.host.name != host.name:
        raise TypeError(
            f"guide must be one of ebmppl.{host.name}'s, such as ebm.MeanFieldGuide(model), but it "
            f"is {guide!r:.80} from {type(guide).__module__}. To bind a guide's weights, use "
            "ebm.with_params."
        )
