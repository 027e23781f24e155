"""Repeat the elementary operations of a function that a loop calls, without running it again.

Operations are seen below autograd and `vmap`, so a model's gradient comes down to one flat list.
Whatever such a list can't express spoils it, and the function is then called as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ebmppl.arrays.base import Array, RawKey, T
from ebmppl.arrays.torch_graphs import look, run_captured
from ebmppl.arrays.torch_random import IS_MAPPED
from ebmppl.arrays.torch_recording import IS_RECORDING
from ebmppl.arrays.torch_tracing import IS_TRACING, copies, filled, tensors_of
from ebmppl.arrays.tree import tree_outline
from ebmppl.internals import of_pyro

_MAX_PROGRAMS = 8
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}


def repeated(key: RawKey, fn: Callable[[Any, Any], T], fixed: Any) -> Callable[[Any], T]:
    """See `Backend.repeated`. The programs are kept with the key, and dropped with it."""
    if IS_MAPPED.get() or IS_TRACING.get() or IS_RECORDING.get():
        return functools.partial(fn, fixed)
    if key.device.type != "cpu":
        return functools.partial(run_captured, _without_key, key, fn, fixed)
    runs: list[Callable[[Any], T]] = []

    def call(moving: Any) -> T:
        if runs:
            return runs[0](moving)
        signature, result = (fn, tree_outline((fixed, moving), look)), None
        if signature not in key.programs:
            if len(key.programs) == _MAX_PROGRAMS:
                del key.programs[next(iter(key.programs))]
            key.programs[signature], result = _recorded(fn, fixed, moving)
        program = key.programs[signature]
        runs.append(functools.partial(fn, fixed) if program is None else program.given(fixed))
        return runs[0](moving) if result is None else result

    return call


def _without_key(key: RawKey, fn: Callable[[Any, Any], T], fixed: Any, moving: Any) -> T:
    return fn(fixed, moving)


class _Level(IntEnum):
    """How often a value changes: never, from one loop to the next, or at every step."""

    CONSTANT, FIXED, MOVING = range(3)


class _Call(NamedTuple):
    """An operation, with its operands and its results as places in a list of values."""

    operation: Callable[..., Any]
    operands: list[int]
    options: dict[str, Any]
    results: range
    level: _Level
    writes: bool
    spent: tuple[int, ...] = ()
    """The operands that no later call needs."""


@dataclass(frozen=True)
class _Program:
    values: list[Any]
    """The constants, in their places. The fixed inputs come first, and then the moving ones."""
    calls: list[_Call]
    outputs: list[int]
    example: Any

    def given(self, fixed: Any) -> Callable[[Any], Any]:
        """The function of the moving inputs, once all that needs only the fixed ones is done."""
        start, inputs = list(self.values), [_plain(x) for x in tensors_of(fixed)]
        start[: len(inputs)] = inputs
        _run([call for call in self.calls if call.level is _Level.FIXED], start)
        calls = [call for call in self.calls if call.level is _Level.MOVING]

        def run(moving: Any) -> Any:
            values = list(start)
            for place, x in enumerate(tensors_of(moving), len(inputs)):
                values[place] = _plain(x)
            _run(calls, values)
            return filled(self.example, [values[place] for place in self.outputs])

        return run


def _run(calls: list[_Call], values: list[Any]) -> None:
    for operation, operands, options, results, _, _, spent in calls:
        found = operation(*[values[place] for place in operands], **options)
        if type(found) is torch.Tensor or operation is _listed:
            values[results.start] = found
        elif found is not None:
            values[results.start : results.stop] = found
        for place in spent:
            values[place] = None


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _plain(x: Array) -> Array:
    """A tensor laid out as the recording's inputs were, and with no gradient."""
    is_plain = x.is_contiguous() and not (x.storage_offset() or x.requires_grad)
    return x if is_plain else copies([x])[0]


def _recorded(fn: Callable[[Any, Any], T], fixed: Any, moving: Any) -> tuple[_Program | None, T]:
    inputs = [copies(tensors_of(x)) for x in (fixed, moving)]  # so that no two share memory
    recorder, token = _Recorder(*inputs), IS_RECORDING.set(True)
    try:
        with of_pyro.running_operations(recorder.run):
            result = fn(filled(fixed, inputs[0]), filled(moving, inputs[1]))
    finally:
        IS_RECORDING.reset(token)
    return recorder.program(result), result


class _Recorder:
    """The writer of a program. It knows a tensor by its memory, so views that cancel drop out."""

    def __init__(self, fixed: list[Array], moving: list[Array]) -> None:
        self._values: list[Any] = []  # kept alive, or their memory would be used again
        self._levels: list[_Level] = []
        self._places: dict[Hashable, int] = {}
        self._memory: dict[int, _Level] = {}
        self._calls: list[_Call] = []
        self._is_spoiled = False
        for level, inputs in ((_Level.FIXED, fixed), (_Level.MOVING, moving)):
            for x in inputs:
                self._add(x, level)
        self._inputs = set(self._memory)

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operation(*args, **kwargs)
        if not self._is_spoiled:
            with of_pyro.unwatched_functions():
                self._note(operation, args, kwargs, result)
        return result

    def program(self, result: Any) -> _Program | None:
        """The calls that lead to `result`, or None if they can't stand for the function."""
        outputs = [self._place_of(x) for x in tensors_of(result)]
        needed, calls = set(outputs), []
        for call in reversed(self._calls):
            if call.writes or not needed.isdisjoint(call.results):
                last = set(call.operands) - needed
                spent = tuple(x for x in last if self._levels[x] is _Level.MOVING)
                calls.append(call._replace(spent=spent))
                needed |= last
        pairs = zip(self._values, self._levels, strict=True)
        values = [x if level is _Level.CONSTANT else None for x, level in pairs]
        return None if self._is_spoiled else _Program(values, calls[::-1], outputs, result)

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tensors, results = tensors_of(args), result if type(result) in (tuple, list) else [result]
        if tensors_of(kwargs) or any(x.layout != torch.strided for x in tensors):
            self._is_spoiled = True
            return
        level = max(map(self._level_of, tensors), default=_Level.CONSTANT)
        if operation is torch.ops.aten.ones_like.default:  # a gradient's start needs no value
            level = _Level.CONSTANT
        written = [_memory_of(x) for x in tensors_of(of_pyro.written_by(operation, args))]
        if level is _Level.CONSTANT:
            self._is_spoiled |= any(x in self._memory for x in written)
            return
        # A replay would hand what it wrote there on to the next one.
        self._is_spoiled |= any(x in self._inputs or self._memory.get(x) != level for x in written)
        self._is_spoiled |= not _UNREPEATABLE.isdisjoint(operation.tags)
        is_view_of_old = torch.is_tensor(result) and _layout(result) in self._places
        if written or not is_view_of_old:
            operands, first = [self._place_of(x) for x in args], len(self._values)
            for x in results:
                self._add(x, level)
            places = range(first, len(self._values))
            self._calls.append(_Call(operation, operands, kwargs, places, level, bool(written)))

    def _level_of(self, x: Array) -> _Level:
        return self._memory.get(_memory_of(x), _Level.CONSTANT)

    def _place_of(self, x: Any) -> int:
        if type(x) in (list, tuple) and (tensors := tensors_of(x)):
            items, level = [self._place_of(y) for y in x], max(map(self._level_of, tensors))
            place = self._add(None, level := max(level, _Level.FIXED))
            self._calls.append(_Call(_listed, items, {}, range(place, place + 1), level, False))
            return place
        if not torch.is_tensor(x):
            return self._add(x, _Level.CONSTANT)
        if _layout(x) in self._places:
            return self._places[_layout(x)]
        self._is_spoiled |= self._level_of(x) is not _Level.CONSTANT  # a view that went unseen
        return self._add(x.detach(), _Level.CONSTANT)

    def _add(self, x: Any, level: _Level) -> int:
        if torch.is_tensor(x) and x.numel():
            self._places.setdefault(_layout(x), len(self._values))
            self._memory.setdefault(_memory_of(x), level)
        self._values.append(x)
        self._levels.append(level)
        return len(self._values) - 1


def _memory_of(x: Array) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Array) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype
