"""Run the body of a loop as one CUDA graph, since launching its kernels one by one would dominate.

A body runs plainly until it has shown that it recurs. It is then traced and captured. On its next
call, which has other inputs and other random numbers, both the graph and the plain code run, and
only if they agree does the graph take over. Whatever goes wrong on the way, the plain code goes on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ebmppl.arrays.base import RawKey, T
from ebmppl.arrays.torch_capture import Graph, agree, rewinding
from ebmppl.arrays.torch_devices import DEVICE
from ebmppl.arrays.torch_tracing import IS_TRACING, filled, tensors_of, traced
from ebmppl.arrays.tree import tree_outline
from ebmppl.arrays.turns import Turn
from ebmppl.errors import warn

DEVICE_TYPES = {"cuda"}

_PLAIN_CALLS = 3
"""The calls by which a body shows that it recurs. They double each time its function is traced,
or one whose arguments take a new form at every update would be traced for ever."""
_MAX_BODIES = 16


def run_captured(fn: Callable[..., T], key: RawKey, *args: Any) -> T:
    """Call `fn(key, *args)`, as a CUDA graph once it has recurred on a GPU."""
    device = DEVICE.get()
    if device is None or device.type not in DEVICE_TYPES or IS_TRACING.get():
        return fn(key, *args)
    return key.bodies.run(fn, key, args)


@dataclass
class _Body:
    """A function, for arguments of one form."""

    calls_left: int
    graph: Graph | None = None
    example: Any = None
    """A result, for the graph's tensors to be put into."""
    is_proven: bool = False


class Bodies:
    """The loop bodies that have lately been run with one key, from which their graphs draw."""

    def __init__(self) -> None:
        self._bodies: dict[Hashable, _Body] = {}
        self._num_traces: Counter[Hashable] = Counter()
        self._has_failed = False

    def run(self, fn: Callable[..., T], key: RawKey, args: Any) -> T:
        body = self._body(fn, args)
        if body.graph is not None:
            if body.is_proven:
                return filled(body.example, body.graph(tensors_of(args)))
            return self._try_out(body, body.graph, fn, key, args)
        body.calls_left -= 1
        if body.calls_left == 0 and not self._has_failed:
            self._capture(body, fn, key, args)
        return fn(key, *args)

    def _body(self, fn: Callable[..., Any], args: Any) -> _Body:
        signature = fn, tree_outline(args, look)
        body = self._bodies.pop(signature, None) or _Body(_PLAIN_CALLS << self._num_traces[fn])
        self._bodies[signature] = body  # the latest comes last
        if len(self._bodies) > _MAX_BODIES:
            del self._bodies[next(iter(self._bodies))]
        return body

    def _capture(self, body: _Body, fn: Callable[..., Any], key: RawKey, args: Any) -> None:
        self._num_traces[fn] += 1
        if any(x.device != key.device for x in tensors_of(args)):  # a graph would freeze those
            return
        try:
            with Turn(), rewinding(key):  # the tracer patches torch, for every thread
                if found := traced(fn, key, args):
                    body.graph, body.example = Graph(found[0], key, tensors_of(args)), found[1]
        except Exception as error:
            self._fail(repr(error))

    def _try_out(
        self, body: _Body, graph: Graph, fn: Callable[..., T], key: RawKey, args: Any
    ) -> T:
        """Run the plain code, and trust the graph from now on if it gives the same."""
        body.graph = None
        try:
            with Turn(), rewinding(key):
                graph.spoil()
                found = graph(tensors_of(args))
        except Exception as error:
            self._fail(repr(error))
            return fn(key, *args)
        result = fn(key, *args)
        is_alike = tree_outline(result, look) == tree_outline(body.example, look)
        if is_alike and agree(found, tensors_of(result)):
            body.graph, body.is_proven = graph, True
        else:
            self._fail(
                "its replay gave another result than the plain code, as it does if the step reads "
                "Python's state or NumPy's random numbers"
            )
        return result

    def _fail(self, why: str) -> None:
        """Give up all graphs, since the generator that they draw from may have been replaced."""
        self._bodies.clear()
        had_failed, self._has_failed = self._has_failed, True  # in a body within this one
        if not had_failed:
            warn(f"A step could not be captured as a CUDA graph, so the run is slower: {why:.300}.")


def look(x: Any) -> Hashable:
    """A leaf's part of a signature: a tensor's shape, dtype and device, or else the leaf itself."""
    return (x.shape, x.dtype, x.device) if torch.is_tensor(x) else x
