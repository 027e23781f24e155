"""Block Gibbs sampling."""

from __future__ import annotations

from dataclasses import dataclass

from ebmppl.arrays import Key, backend
from ebmppl.density.graph import blocks
from ebmppl.density.target import Target, Values, total
from ebmppl.kernels.base import ChainState, Info, Kernel


@dataclass(frozen=True)
class BlockGibbs(Kernel):
    """Redraw each layer from its exact conditional, block after block."""

    def step(self, key: Key, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        order = [name for block in blocks(target) for name in block]
        old, new = dict(state.values), Values()
        terms = [target.offset]
        for name, layer_key in zip(order, backend(key).split(key, len(order)), strict=True):
            batch_shape = tuple(old.pop(name).shape[:-1])
            # The fields from layers already redrawn are final. Scoring under them alone counts
            # each coupling once, which gives the log density without another matmul.
            settled = target.with_fields(target[name], new)
            new[name] = target.with_fields(settled, old).sample(layer_key, batch_shape)
            terms.append(settled.score(new[name]))
        return ChainState(new), {"lp": total(terms)}
