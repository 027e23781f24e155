"""A guide that a person has written as a function, for wherever one of ebmppl's own is taken."""

from __future__ import annotations

from typing import Any, Self

from ebmppl.arrays import Key, detached, tree_leaves, tree_map
from ebmppl.density.batch import Batch
from ebmppl.errors import quoted
from ebmppl.posteriors.base import WeightedInference, Weights
from ebmppl.ppl.guides.base import BoundGuide, check_guide
from ebmppl.ppl.guides.host_factors import unwrapped
from ebmppl.ppl.guides.programs import Outline, Points, Program, run_guide
from ebmppl.ppl.host.protocol import Host, Message, Model, Params, Wrapper
from ebmppl.ppl.host.reprs import shown
from ebmppl.ppl.language.binding import with_learned
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import warn_if_untrained
from ebmppl.ppl.tracing.flows import find_flows
from ebmppl.ppl.tracing.networks import noisy_statements
from ebmppl.ppl.tracing.trace import ModelTrace, Site

_FOR_EACH_ROW = (
    "it must compute each row's distributions from that row, as an encoder does. Params of a row's "
    "own, as an autoguide has, can't follow the rows from batch to batch."
)


class GuideFunction(BoundGuide):
    """A hand-written guide, whose params keep their own names.

    Its core is complete once `check_applies` has seen what the function does.
    """

    takes_inputs = True

    def __init__(self, host: Host, function: Model) -> None:
        given: Params = {}
        while isinstance(function, Wrapper) and function.bound_params:
            function, given = function.model, function.bound_params | given
        self.host, self.function = host, function  # type: ignore[misc]
        super().__init__(function, Program(None, 0, host, function, Outline({}, True, False, True)))
        self.bound_weights = given
        self._constraints: dict[str, Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_learned(self.host, self.function, self.bound_weights)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"guide({shown(self.function)}, [{quoted(self.bound_weights)}])"

    @property
    def constraints(self) -> dict[str, Any]:
        return self._constraints or {}

    def why_unsupported(self, traced: TracedModel) -> str | None:
        if traced.batch.known:
            return "the data have missing values, and a guide function needs whole rows."
        if self._constraints is None and (reason := self._survey(traced)) is not None:
            return reason
        return self.core.why_unsupported(traced.batch.posterior)

    def _refusal(self, reason: str, traced: TracedModel) -> str:
        return f"The guide function {shown(self.function)!r:.60} doesn't suit this model: {reason}"

    def first_weights(self, key: Key, batch: Batch) -> Weights:
        trace = self._run(key, batch, use_store=False)
        self.host.note_copied([trace.messages[name] for name in self.constraints])
        return self._weights_of(trace)

    def declared_weights(self, batch: Batch) -> Weights:
        """Run the function for its `param` statements alone, for the host's `SVI` to train."""
        host, found = self.host, Weights()

        def hide(message: Message) -> None:
            if message["type"] in ("sample", "plate", "deterministic"):
                message["stop"] = True
                if message["type"] == "sample" and host.is_site(message):
                    fn, key = message["fn"], host.ops.key(0)
                    message["value"] = host.draw(key, fn, 1)[0]

        def note(message: Message) -> None:
            if message["type"] == "param" and message["value"] is not None:
                found[message["name"]] = message["value"]

        args, kwargs = batch.inputs.call(batch)
        with host.intercept(hide, note):
            self(*args, **kwargs)
        return self.weights_in(found)

    def trained_inference(self, batch: Batch) -> WeightedInference:
        trace = self._run(0, batch, use_store=True)
        warn_if_untrained(trace, "guide")
        return WeightedInference(self.core, self._weights_of(trace))

    def as_params(self, weights: Weights) -> Params:
        return weights

    def weights_in(self, params: Params) -> Weights:
        return {name: x for name, x in params.items() if name in self.constraints}

    def with_own_params(self, params: Params) -> Self:
        return self.rebound(self.model_fn, params)

    def _run(self, seed: Key | int, batch: Batch, use_store: bool) -> ModelTrace:
        own = self.host.ops.placed(self.weights_in(self.bound_weights))
        return run_guide(self.host, self.function, seed, batch, own, batch.rows[0], use_store)

    def _weights_of(self, trace: ModelTrace) -> Weights:
        weights = tree_map(self.host.ops.asarray, self.weights_in(trace.values_of_params))
        return self.host.ops.placed(detached(weights))

    def _survey(self, traced: TracedModel) -> str | None:
        """Find the function's outline and params, or else the reason that it doesn't apply."""
        host, batch = self.host, traced.batch
        if len(batch.rows) != 1:
            return "it needs data with one axis of rows, inside ebm.data_plate."
        watches, messages = [], list[Message]()

        def watched(*args: Any, **kwargs: Any) -> None:
            with host.watching_state() as watch, host.intercept(messages.append, lambda _: None):
                watches.append(watch)
                self.function(*args, **kwargs)
            if not any(message["type"] == "sample" for message in messages):
                raise TypeError(
                    f"guide must be one of ebmppl.{host.name}'s, or a function that draws the "
                    f"hidden sites, but {shown(self.function):.60} makes no {host.name}.sample."
                )

        trace = run_guide(host, watched, 0, batch, {}, batch.rows[0])
        if names := watches[0].changed():
            watches[0].undo()
            return (
                f"it changes the mutable state of {quoted(names)}, as BatchNorm does in training "
                "mode, and only params are kept. Put it in evaluation mode, or use LayerNorm."
            )
        if all(map(host.ops.is_concrete, tree_leaves(batch))) and (
            names := noisy_statements(trace)
        ):
            return (
                f"the distribution of {quoted(names)} depends on random numbers that belong to no "
                "site, as with Dropout in training mode. Put the network in evaluation mode."
            )
        hidden = [layer.name for layer in batch.hidden]
        if set(trace.sites) != set(hidden):
            return f"it draws {quoted(trace.sites)}, but the hidden sites are {quoted(hidden)}."
        for site in trace.sites.values():
            if (reason := _why_unfit(site, traced)) is not None:
                return reason
        if not self._follows_the_rows(trace, batch):
            return _FOR_EACH_ROW
        sites = list(trace.sites.values())
        is_factorized = len(sites) == 1 or not any(
            tags - {f"site {output.partition(' ')[2]}"}
            for output, tags in find_flows(trace, {}, sites).items()
        )
        outline = Outline(
            {name: traced.codec(name) for name in trace.sites},
            is_factorized,
            is_factorized and all(_has_own_factor(site, traced) for site in sites),
            all(site.distribution.has_rsample for site in sites),
        )
        program = Program(None, 0, host, self.function, outline)
        kinds = [type(unwrapped(host, site.distribution)) for site in sites]
        self.core = Points(program) if host.dist.Delta in kinds else program
        own = {n: x for n, x in trace.params.items() if n not in traced.trace.params}
        self._constraints = {name: x.constraint for name, x in own.items() if not x.is_frozen}
        return None

    def _follows_the_rows(self, trace: ModelTrace, batch: Batch) -> bool:
        """Whether the function, at the params that it has for the batch, can take other rows."""
        count = 3 if batch.rows == (2,) else 2
        try:
            other = run_guide(self.host, self.function, 0, batch, trace.values_of_params, count)
        except (TypeError, ValueError, RuntimeError, AssertionError):
            return False
        return all(x.info.batch_shape[:1] != batch.rows for x in other.sites.values())


def _why_unfit(site: Site, traced: TracedModel) -> str | None:
    """The reason that a guide's statement can't stand for the model's of that name, or None."""
    name, own, theirs = site.name, site.info, traced.trace.sites[site.name]
    layer, codec = traced.target[name], traced.codec(name)
    if not site.is_free or own.strength is not None or own.row_weight != 1:
        return f"its site {name!r} is observed, scaled, masked or subsampled."
    if own.shape != theirs.shape or own.batch_shape[:1] != traced.rows:
        return (
            f"its site {name!r} has the batch shape {own.batch_shape} and the event shape "
            f"{own.event_shape}, where the model's has {theirs.info.batch_shape} and "
            f"{theirs.info.event_shape}. Check its plate and its to_event."
        )
    if isinstance(unwrapped(traced.trace.host, site.distribution), traced.trace.host.dist.Delta):
        return None
    is_free = layer.family.is_gaussian and not layer.has_nonnegative_prior
    is_free &= codec is None or codec.is_identity
    is_own_free = (
        own.codec.is_identity if own.codec else bool(own.family and own.family.is_gaussian)
    )
    is_listed = layer.family.is_discrete or layer.family.has_spikes
    if (
        (is_own_free and not is_free)
        or site.distribution.support.is_discrete != layer.family.is_whole
        or (own.is_index != theirs.info.is_index)
        or (is_listed and own.once_coupled().family != layer.family)
        or (own.family is not None and own.family.has_spikes and not is_listed)
    ):
        return (
            f"its site {name!r} is {own.label}, whose values aren't those of the model's "
            f"{theirs.info.label}."
        )
    return None


def _has_own_factor(site: Site, traced: TracedModel) -> bool:
    """Whether a guide's site is of its layer's family, and that is discrete or Normal."""
    declared, layer = site.info.declared, traced.target[site.name]
    is_plain = layer.family.is_discrete or layer.family.has_precision
    is_held = (codec := traced.codec(site.name)) is None or codec.is_identity or site.info.is_index
    return declared is not None and declared.family == layer.family and is_plain and is_held


def as_guide(host: Host, guide: Any) -> BoundGuide | None:
    """A caller's `guide`: None, one of this host's guides, or a function of its statements."""
    if callable(guide) and not isinstance(guide, BoundGuide | type):
        return GuideFunction(host, guide)
    if guide is not None:
        check_guide(host, guide)
    return guide
