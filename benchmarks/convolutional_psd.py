"""Two stages of convolutional PSD on MNIST, fine-tuned, beside the same network from a random start.

The stages follow Jarrett, Kavukcuoglu, Ranzato and LeCun (2009): filters, a shrinkage, the absolute
value and pooling. The settings were chosen on held-out training images.
"""

from __future__ import annotations

import copy
import time
from typing import Any

import common
import numpy as np
import torch
from torch import nn

from ebmppl.datasets import load_mnist

NUM_VALID, NUM_FEW, NUM_UNLABELLED = 10_000, 1000, 20_000
STAGES = [(32, 5, 0.5), (64, 5, 2.0)]
"""The number of filters, their size, and the penalty on the codes."""
QUIET = {"progress_bar": False}


class Encoder(nn.Module):
    def __init__(self, channels: int, filters: int, size: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(channels, filters, size)
        self.threshold = nn.Parameter(torch.full((filters, 1, 1), 0.05))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x, threshold = self.filters(images), self.threshold.abs()
        return x - x.clamp(-threshold, threshold)


class Pooling(nn.Module):
    """Rectify and pool the codes, and standardize each map as measured on `images`."""

    def __init__(self, encoder: Encoder, images: torch.Tensor) -> None:
        super().__init__()
        with torch.no_grad():
            maps = self.pooled(encoder(images[:2000]))
        self.register_buffer("mean", maps.mean((0, 2, 3))[:, None, None])
        self.register_buffer("scale", maps.std())

    def pooled(self, codes: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(codes.abs(), 2)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return (self.pooled(codes) - self.mean) / self.scale


def stages(ebm: Any, images: torch.Tensor, is_pretrained: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for filters, size, penalty in STAGES:
        encoder = Encoder(images.shape[1], filters, size)
        if is_pretrained:
            shape = images.shape[1:]
            model = ebm.models.ConvolutionalSparseCoding(shape, filters, size, prior_scale=1 / penalty)
            guide = ebm.PSDGuide(model, encoder=encoder, tolerance=0.3)
            result = ebm.fit(model, images, guide, num_epochs=1, batch_size=32, seed=0, **QUIET)
            ebm.update_module(encoder, result.params)
        stage = nn.Sequential(encoder, Pooling(encoder, images))
        with torch.no_grad():
            images = torch.cat([stage(x) for x in images.split(1000)])
        layers += stage
    return layers


def error(ebm: Any, features: nn.Module, train: Any, test: Any, epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    top = nn.Flatten(), nn.Linear(16 * STAGES[-1][0], 200), nn.ReLU(), nn.Linear(200, 10)
    model = ebm.models.Classifier(nn.Sequential(copy.deepcopy(features), *top))
    data = train[0], np.eye(10, dtype=np.float32)[train[1]]
    result = ebm.fit(model, data, num_epochs=epochs, learning_rate=1e-3, seed=seed, **QUIET)
    guesses = common.numpy(ebm.encode(result.model, (test[0], None))["y"]).argmax(1)
    return float((guesses != test[1]).mean())
