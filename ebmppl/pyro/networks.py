"""A torch module as a pure function of its weights."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ebmppl.arrays import Array, Key
from ebmppl.posteriors.base import Weights
from ebmppl.posteriors.networks import Network


class TorchNetwork(Network):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = copy.deepcopy(module).eval()

    def init(self, key: Key, inputs: list[Array], num_outputs: int) -> Weights:
        weights = self._module.named_parameters()
        return {name: x.detach().clone() for name, x in weights if x.requires_grad}

    def __call__(self, weights: Weights, inputs: list[Array]) -> Any:
        return torch.func.functional_call(self._module, weights, tuple(inputs))
