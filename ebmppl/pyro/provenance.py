"""Find which tensors flow into which.

Pyro's own `ProvenanceTensor` loses track of a value that is written into a buffer or read out as
a Python number, and a dependence that goes unseen would be sampled as if it weren't there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ebmppl.arrays import Array, tree_leaves, tree_map
from ebmppl.internals import of_pyro
from ebmppl.ppl.host.protocol import UntraceableError

_READS_OUT = {
    "item", "tolist", "numpy", "equal", "allclose", "is_nonzero",
    "__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__",
}  # fmt: skip


class _Tracker(TorchFunctionMode):
    """A torch mode that tags each tensor with the inputs that flow into it.

    Tags are kept by storage, so that views and in-place writes carry them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tags: dict[int, set[str]] = defaultdict(set)
        self._alive: list[Array] = []  # a freed storage's address would be used again
        self.read_out: set[str] = set()
        """The tags of values that left torch, after which anything may depend on them."""

    def tags(self, x: Array) -> set[str]:
        self._alive.append(x)
        has_storage = x.layout == torch.strided and x.numel()
        return self._tags[x.untyped_storage().data_ptr() if has_storage else -id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        versions = [of_pyro.version_of(x) for x in inputs]
        result = func(*args, **(kwargs or {}))
        sources = set().union(*map(self.tags, inputs))
        # A distribution that validates its arguments branches on them only in order to raise.
        if name == of_pyro.VALIDATION_CHECK:
            return result
        if name in _READS_OUT:
            self.read_out |= sources
        for x, version in zip(inputs, versions, strict=True):
            if of_pyro.version_of(x) != version:
                self.tags(x).update(sources)
        if name.endswith("_like") or name.startswith("new_"):
            sources = set().union(*map(self.tags, inputs[1:]))
        elif name in ("to", "type_as"):
            sources = self.tags(inputs[0])
        elif name in ("broadcast_tensors", "expand_as", "view_as"):
            return result
        return self._tagged(result, sources, inputs)

    def _tagged(self, result: Any, sources: set[str], inputs: list[Array]) -> Any:
        if isinstance(result, tuple | list) and any(map(torch.is_tensor, result)):
            return type(result)([self._tagged(x, sources, inputs) for x in result])
        if not torch.is_tensor(result) or sources <= self.tags(result):
            return result
        if any(self.tags(result) is self.tags(x) for x in inputs):
            result = result.clone()  # a view picked by a tagged index; its base stays untagged
        self.tags(result).update(sources)
        return result


def dependencies(
    fn: Callable[[dict[str, Array]], dict[str, list[Array]]], inputs: dict[str, Array]
) -> dict[str, set[str]]:
    """The names of the inputs that flow into each of the outputs of `fn`."""
    tracker = _Tracker()
    copies = tree_map(lambda x: x.detach().clone(), inputs)
    for name, x in copies.items():
        tracker.tags(x).add(name)
    with torch.no_grad(), tracker:
        outputs = fn(copies)
    if tracker.read_out:
        raise UntraceableError.beyond("torch")
    return {name: set().union(*map(tracker.tags, arrays)) for name, arrays in outputs.items()}
