"""A model's arguments and params, kept with a batch for a caller's own functions to see."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ebmppl.arrays import array_tree, tree_map
from ebmppl.density.batch import Batch
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.host.protocol import Params
from ebmppl.ppl.tracing.trace import ModelTrace


@array_tree
@dataclass(frozen=True, eq=False)
class Inputs:
    """The inputs of one call of a model.

    An argument that a visible site observes as it is takes that site's values from the batch. So it
    follows them when they are replaced, as by wake-sleep's dreams.
    """

    arrays: Call
    """The call, with a placeholder for each of the `others`."""
    others: tuple[tuple[str | None, Any] | None, ...] = field(metadata={"static": True})
    """For each leaf of the call: the site that observes it, or its value if it is no array."""
    params: Params

    @classmethod
    def of(cls, trace: ModelTrace, batch: Batch) -> Inputs:
        ops, others = trace.host.ops, list[Any]()
        observers = {
            id(site.given): name
            for name, site in trace.sites.items()
            if name in batch.visible and not site.info.is_index
        }

        def kept(x: Any) -> Any:
            is_array = ops.is_array(x)
            is_observed = id(x) in observers and ops.xp.isdtype(x.dtype, "real floating")
            site = observers[id(x)] if is_observed else None
            others.append(None if is_array and not site else (site, None if site else x))
            return x if others[-1] is None else batch.model.offset

        arrays = tree_map(kept, (trace.args, trace.kwargs), sort=True)
        return cls(arrays, tuple(others), tree_map(ops.asarray, trace.values_of_params))

    @property
    def observed(self) -> set[str]:
        """The visible sites that the arguments follow."""
        return {x[0] for x in self.others if x and x[0]}

    def call(self, batch: Batch) -> Call:
        others = iter(self.others)

        def leaf(x: Any) -> Any:
            if (other := next(others)) is None:
                return x
            site, value = other
            return value if site is None else batch.model[site].unflattened(batch.visible[site])

        return tree_map(leaf, self.arrays, sort=True)
