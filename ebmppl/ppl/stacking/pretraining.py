"""Greedy layer-wise training (Hinton, Osindero and Teh 2006; Bengio et al. 2007)."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmppl.arrays import Array, Key, Shape, detached
from ebmppl.density.terms import Layer
from ebmppl.errors import quoted
from ebmppl.posteriors.stages import Stage, Unrolled
from ebmppl.ppl.data.columns import Names, labelled
from ebmppl.ppl.data.conversion import as_native, as_numpy
from ebmppl.ppl.data.streams import one_array
from ebmppl.ppl.evaluation.codes import encode
from ebmppl.ppl.guides.base import BoundGuide
from ebmppl.ppl.guides.functions import as_guide
from ebmppl.ppl.host.placement import on_its_device, placed_call
from ebmppl.ppl.host.protocol import Host, Model, Params, Preprocess, default_float, make_key
from ebmppl.ppl.language.binding import with_learned, with_params
from ebmppl.ppl.stacking import transformers
from ebmppl.ppl.stacking.layer_maps import down_stage, takes_them_as_they_are, up_stage
from ebmppl.ppl.tracing.assembly import TracedModel
from ebmppl.ppl.tracing.checks import check_values
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.tracing.trace import ShapeError
from ebmppl.ppl.training.fit import fit
from ebmppl.ppl.training.result import FitResult
from ebmppl.ppl.training.units.mismatch import ROWS_ARE_CODES

_ROUNDING = 1e-3

Options = dict[str, Any]
"""Arguments of `fit`, "model" among them."""


class Stackable(ABC):
    """A deep model that names the one-layer learners from which it can be built."""

    @abstractmethod
    def learners(self) -> list[Options]:
        """The arguments of `fit` for each one-layer learner, from the bottom up."""

    @abstractmethod
    def stacked(self, learned: list[Params]) -> tuple[Params, BoundGuide | None]:
        """The deep model's params and any recognition network, from the params of its learners."""

    def warm_start(self, learned: list[Params]) -> Params:
        """The params from which the next learner starts, given those of the learners below it."""
        return {}


@dataclass(frozen=True, eq=False)
class Stack:
    """The result of `pretrain`: trained layers, which `unroll` turns into a network.

    Attributes:
        layers: each learner's `FitResult`, or a transformer's fitted copy, from the bottom up.
        model: if a deep model was given, that model with its params bound.
        guide: for a `DBN`, its recognition network.
    """

    layers: tuple[Any, ...]
    model: Model | None
    guide: BoundGuide | None
    _host: Host = field(repr=False)
    _shapes: tuple[Shape, ...] = field(repr=False)
    """The shape of a row, as each learner takes it."""
    _columns: Mapping[Any, Names] | None = field(default=None, repr=False)
    """The labels of the data's columns, if the bottom layer is a transformer, which keeps none."""

    def encode(self, data: Any, *, device: Any = None) -> Array:
        """The top layer's codes for `data`, found by encoding with each layer in turn.

        The work runs on `device`, and by default on that of the layers' params.
        """
        return placed_call(self._host, lambda: self._encoded(data), self, data, device=device)

    def _encoded(self, data: Any) -> Array:
        data = _in_order(self._host, self.layers[0], self._shapes[0], data, self._columns)
        for result, shape in zip(self.layers, self._shapes, strict=True):
            data = _passed_up(self._host, result, shape, data)
        return data

    def stages(self, with_decoders: bool) -> list[Stage | None]:
        """Each learner's encoder, and then any decoders; None where it takes more than one pass.

        :meta private:
        """
        pairs = list(zip(self.layers, self._shapes, strict=True))
        up = [_stage(self._host, result, shape) for result, shape in pairs]
        down = reversed(pairs if with_decoders and all(up) else [])
        return up + [down_stage(_read(self._host, x.model, shape).batch) for x, shape in down]


@on_its_device
def pretrain(
    host: Host, layers: Any, data: Any, *, seed: Any = None, device: Any = None, **options: Any
) -> Stack:
    """Train one-layer learners in turn, each on the codes of the one below.

    A learner with Bernoulli visible units gets fresh draws from those codes for every batch. Above
    max-pooling, the codes are the pools'. All the sizes are checked before any training, except
    for those above a transformer, which are checked as soon as it is fitted.

    Args:
        layers: a list from the bottom up. Each entry is a model, such as `models.RBM`; or a guide,
            such as `PSDGuide(model)`; or a dict of arguments for `fit`, with "model" among them; or
            a scikit-learn transformer, such as `KernelPCA`, of which a copy is fitted to flat rows.
            In place of the list, a `models.DBM`, `DBN` or `ConvolutionalDBN` names its own layers.
        data: an array of rows.
        seed: an integer or a key. None means Pyro's global generator, and 0 on NumPyro.
        device: such as "cuda" or "cuda:1". By default, that of the data.
        **options: for every layer's `fit`. `preprocess` applies to the bottom layer alone, and
            `valid` is encoded for each layer as the data are. A `DBM`'s bottom RBM always learns by
            CD-1.
    """
    options["device"] = host.ops.working_device()
    deep = layers if isinstance(layers, Stackable) else None
    entries = _entries(layers if deep is None else deep.learners())
    own = [_options(host, entry) for entry in entries]
    rows: Any = one_array(data, "pretrain")
    valid: Any = options.get("valid")
    if valid is not None:
        valid = one_array(valid, "pretrain", "valid").in_order(rows.columns, "valid")
    for name, x in (("weights", rows), ("valid_weights", valid)):
        if x is not None and options.get(name) is not None:  # the codes will have no index
            options[name] = x.weighted(options[name], name).weights
    learners: list[Options] = [
        options | {"preprocess": None if i else options.get("preprocess")} | x
        for i, x in enumerate(own)
    ]
    key, chain_key = host.ops.split(make_key(host, seed))
    example = _prepared(host, chain_key, learners[0], rows[:2])
    shapes = _checked_chain(host, learners, (), tuple(example.shape[1:]), len(rows))
    columns = rows.columns if transformers.is_transformer(entries[0]) else None

    results: list[Any] = []
    for level, learner in enumerate(learners):
        if level == len(shapes):
            shapes = _checked_chain(host, learners, shapes, rows.shape[1:], len(rows))
        shape, is_transformer = shapes[level], transformers.is_transformer(learner["model"])
        key, fit_key, *data_keys = host.ops.split(key, 4)
        # A transformer above must be fitted to what `encode` will give it, in which none is drawn.
        passing = (
            dict(learner) if any(map(transformers.is_transformer, entries[level:])) else learner
        )
        if level:
            rows, valid = (
                None if x is None else np.reshape(x[:], (len(x), *shape)) for x in (rows, valid)
            )
            if not (learner["preprocess"] or is_transformer):
                both = rows if valid is None else np.concatenate([rows, valid])
                learner["preprocess"] = _preprocess_codes(host, learner["model"], both, level)
        if deep is not None and (start := deep.warm_start([x.params for x in results])):
            learner["model"] = with_params(host, learner["model"], start)
        ROWS_ARE_CODES.set(level > 0)  # for this call, which has a context of its own
        if is_transformer:
            x, rng = (
                _prepared(host, data_keys[0], learner, rows[:]),
                host.ops.numpy_generator(fit_key),
            )
            results.append(transformers.fitted(learner["model"], x, learner.get("weights"), rng))
        else:
            results.append(fit(host, data=rows, **learner | Options(valid=valid, seed=fit_key)))
        if level + 1 < len(learners):
            rows, valid = (
                None if x is None else _in_order(host, results[-1], shape, x, None)
                for x in (rows, valid)
            )
            rows, valid = (
                None
                if x is None
                else host.ops.to_numpy(
                    _passed_up(host, results[-1], shape, _prepared(host, k, passing, x))
                )
                for x, k in zip((rows, valid), data_keys, strict=True)
            )
    if deep is None:
        return Stack(tuple(results), None, None, host, shapes, columns)
    params, guide = deep.stacked([result.params for result in results])
    model = with_learned(host, layers, labelled(params, _columns(host, results[0], shapes[0])))
    return Stack(tuple(results), model, guide and guide.rebound(model, {}), host, shapes)


def _entries(layers: Any) -> Sequence[Any]:
    if not isinstance(layers, Sequence) or not layers:
        raise TypeError(
            "layers must be a list of one-layer models or guides, or an ebm.models.DBM, DBN or "
            f"ConvolutionalDBN with no params bound, but it is {layers!r:.80}."
        )
    return layers


def _options(host: Host, entry: Any) -> Options:
    if isinstance(entry, BoundGuide):
        return {"model": entry.model_fn, "guide": entry}
    if hasattr(entry, "fit") and not transformers.is_transformer(entry):
        raise TypeError(
            f"The layer {entry!r:.60} must be a transformer that has been built, such as PCA(10), "
            "and that has a transform method for new rows."
        )
    if not isinstance(entry, Mapping):
        return {"model": entry}
    if "model" not in entry or entry.keys() & {"data", "valid", "seed"}:
        raise ValueError(
            f"A layer's dict needs a 'model', and leaves data, valid and seed to pretrain, but "
            f"this one has {quoted(entry)}."
        )
    return {name: as_guide(host, x) if name == "guide" else x for name, x in entry.items()}


def _prepared(host: Host, key: Key, learner: Options, rows: Any) -> Any:
    preprocess = learner.get("preprocess")
    return rows if preprocess is None else preprocess(key, as_native(host.ops, rows))


def _preprocess_codes(host: Host, model: Model, codes: np.ndarray, level: int) -> Preprocess | None:
    """A `preprocess` that draws binary rows from the codes, if the learner is Bernoulli."""
    batch = _read(host, model, codes.shape[1:]).batch
    family = batch.model[next(iter(batch.visible))].family
    if family.event_dim or not family.has_indicator_units:
        return None
    if codes.min() < 0 or codes.max() > 1 + _ROUNDING:
        raise ValueError(
            f"Layer {level + 1} is Bernoulli, but the codes below it range from {codes.min():.3g} "
            f"to {codes.max():.3g}. Give it Normal visible units, or put MinMaxScaler(clip=True) "
            "below it."
        )
    return lambda key, x: host.ops.asarray(host.ops.uniform(key, tuple(x.shape), x) < x, x)


def _checked_chain(
    host: Host, learners: list[Options], known: tuple[Shape, ...], shape: Shape, num_rows: int
) -> tuple[Shape, ...]:
    """Check that each learner takes the codes below it, and return the shapes of their rows.

    Codes are flattened for a learner that won't take them in their own shape. The check goes on
    from the layers whose shapes are `known`, and stops at a transformer, whose width is not yet.
    """
    shapes = list(known)
    for learner in learners:
        inspect.signature(fit).bind(host, data=None, **learner)
        if transformers.is_transformer(learner["model"]) and learner.get("weights") is not None:
            transformers.check_takes_weights(learner["model"])
    for level, learner in list(enumerate(learners))[len(known) :]:
        if transformers.is_transformer(learner["model"]):
            return (*shapes, shape)
        for candidate in [shape, (math.prod(shape),)][: 2 if level else 1]:
            try:
                traced = _read(host, learner["model"], candidate, keeps_inputs=True)
                break
            except ValueError as error:
                reason = error.for_rows(num_rows) if isinstance(error, ShapeError) else error
        else:
            source = f"the codes of layer {level}" if level else "the data"
            raise ValueError(
                f"The layers don't chain: {source} have rows of shape {shape}, which layer "
                f"{level + 1} can't take. {reason}"
            )
        if not (traced.batch.visible and traced.batch.hidden):
            raise ValueError(f"Layer {level + 1} needs a visible site, and a hidden one.")
        if (guide := learner.get("guide")) is not None:
            guide.check_applies(traced)
        shapes.append(candidate)
        shape = _code_shape(traced.batch.hidden[0])
    return tuple(shapes)


def _read(host: Host, model: Model, shape: Shape, keeps_inputs: bool = False) -> TracedModel:
    """Trace a learner on made-up rows of this shape, for its structure."""
    reader = ModelReader(host, model, has_data=True)
    reader.keeps_inputs = keeps_inputs
    with host.unvalidated():
        return reader.assemble(reader.trace_call(((_example(shape),), {}), use_store=False))


def _columns(host: Host, result: FitResult, shape: Shape) -> dict[str, Names]:
    """The labels of the columns that a learner was trained on, by its visible site."""
    return _read(host, result.model, shape).trace.columns


def _in_order(
    host: Host, result: Any, shape: Shape, data: Any, columns: Mapping[Any, Names] | None
) -> np.ndarray:
    """The rows of `data`, with their columns in the order that a learner was trained on.

    For a transformer, that is the order of any `columns`.
    """
    if isinstance(result, FitResult):
        columns = dict(enumerate(_columns(host, result, shape).values()))
    return one_array(data, "A stack").in_order(columns or {}, "data")[:]


def _example(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).random((2, *shape))


def _stage(host: Host, result: Any, shape: Shape) -> Stage | None:
    """A learner's encoder as one stage, or None if one pass over its rows won't give the codes."""
    if not isinstance(result, FitResult):
        return None
    batch = _read(host, result.model, shape).batch
    return up_stage(batch, result.guide) if takes_them_as_they_are(batch, _example(shape)) else None


def _code_shape(layer: Layer) -> Shape:
    return layer.shape[:-1] if layer.family.is_pooled else layer.shape


def _passed_up(host: Host, result: Any, shape: Shape, data: Any) -> Array:
    """Encode rows with one trained learner.

    Where one pass finds the codes, the rows may be means as well as states.
    """
    rows = as_numpy(data, "data")
    if math.prod(rows.shape[1:]) != math.prod(shape) or not np.isfinite(rows).all():
        raise ValueError(f"The stack takes finite rows of shape {shape}, but data is {rows.shape}.")
    if not isinstance(result, FitResult):
        return host.ops.asarray(transformers.transformed(result, rows), default_float(host))
    batch = _read(host, result.model, shape).batch
    layer, visible = batch.hidden[0], batch.model[next(iter(batch.visible))]
    if (stage := _stage(host, result, shape)) is not None:
        if (states := visible.family.states) is not None:
            low, high = states.min() - _ROUNDING, states.max() + _ROUNDING
            if not low <= rows.min() <= rows.max() <= high:
                check_values(visible.name, visible.family, rows)
        codes = detached(Unrolled((stage,))(rows))
    else:
        rows, device = rows.reshape((-1, *shape)), host.ops.working_device()
        codes = encode(host, result.model, rows, result.guide, device=device)[layer.name]
        codes = codes.sum(-1) if layer.family.is_pooled else codes
    return codes.reshape((len(rows), *_code_shape(layer)))
