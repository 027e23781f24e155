"""Two stages of convolutional PSD on MNIST, beside the same network from a random start.

A stage follows Jarrett, Kavukcuoglu, Ranzato and LeCun (2009): filters, tanh, the absolute value
and pooling. The settings were chosen on held-out training images.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import common
import numpy as np
import torch
from torch import nn

from ebmppl.datasets import load_mnist

NUM_FEW, NUM_DRAWS, NUM_EPOCHS, FILTER_SIZE = 1000, 4, 12, 5


class Stage(NamedTuple):
    num_filters: int
    penalty: float
    num_images: int
    batch_size: int
    learning_rate: float


STAGES = Stage(32, 0.2, 4000, 8, 0.01), Stage(64, 1.0, 16_000, 16, 0.002)


class Pooling(nn.Module):
    """Rectify and pool the codes, and standardize each map as it is for the `examples`."""

    def __init__(self, examples: torch.Tensor) -> None:
        super().__init__()
        scale, mean = torch.std_mean(self.pooled(examples), (0, 2, 3), keepdim=True)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale + 0.2 * scale.mean())

    def pooled(self, codes: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(codes.abs(), 2)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return (self.pooled(codes) - self.mean) / self.scale


@torch.no_grad()
def applied(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return torch.cat([network(x) for x in images.split(200)])


def train_by_psd(ebm: Any, encoder: nn.Sequential, images: torch.Tensor, stage: Stage) -> None:
    sizes = images.shape[1:], stage.num_filters, FILTER_SIZE
    model = ebm.models.ConvolutionalSparseCoding(*sizes, prior_scale=1 / stage.penalty)
    guide, length = ebm.PSDGuide(model, encoder=encoder, tolerance=0.3), encoder[0].weight.norm()
    options = {"batch_size": stage.batch_size, "learning_rate": stage.learning_rate, "seed": 0}
    result = ebm.fit(
        model, images[: stage.num_images], guide, num_epochs=1, progress_bar=False, **options
    )
    ebm.update_module(encoder, result.params)
    with torch.no_grad():  # the codes are small, and Adam's steps would soon swamp such weights
        gain = length / encoder[0].weight.norm()
        for x in encoder.parameters():
            x *= gain


def stages(ebm: Any, images: torch.Tensor, is_pretrained: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for stage in STAGES:
        encoder = nn.Sequential(
            nn.Conv2d(images.shape[1], stage.num_filters, FILTER_SIZE), nn.Tanh()
        )
        encoder.to(memory_format=torch.channels_last)
        if is_pretrained:
            train_by_psd(ebm, encoder, images, stage)
        layers.append(nn.Sequential(encoder, Pooling(applied(encoder, images[:1000]))))
        images = applied(layers[-1], images)
    return layers


def error(ebm: Any, features: nn.Module, train: Any, test: Any, seed: int) -> float:
    """The test error after training `features`, with two layers on top."""
    torch.manual_seed(seed)
    top = nn.Flatten(), nn.Linear(16 * STAGES[-1].num_filters, 200), nn.ReLU(), nn.Linear(200, 10)
    model, data = (
        ebm.models.Classifier(nn.Sequential(features, *top)),
        (train[0], np.eye(10)[train[1]]),
    )
    options = {"batch_size": 32 if len(train[1]) == NUM_FEW else 64, "learning_rate": 1e-3}
    result = ebm.fit(model, data, num_epochs=NUM_EPOCHS, seed=seed, progress_bar=False, **options)
    guesses = common.numpy(ebm.encode(result.model, (test[0], None))["y"]).argmax(1)
    return float((guesses != test[1]).mean())


def with_few_labels(ebm: Any, features: nn.Module, images: Any, labels: Any, test: Any) -> str:
    draws = np.arange(NUM_DRAWS * NUM_FEW).reshape(NUM_DRAWS, -1)
    errors = [error(ebm, features, (images[x], labels[x]), test, i) for i, x in enumerate(draws)]
    return f"{np.mean(errors):.2%} ± {np.std(errors, ddof=1) / NUM_DRAWS**0.5:.2%}"


def main() -> None:
    args, ebm = common.parser(__doc__).parse_args(), common.host("pyro")
    train, test, labels, truth = load_mnist(args.data / "mnist.npz")
    train, test = (torch.tensor(x.reshape(-1, 1, 28, 28)) / 255 for x in (train, test))

    def row(name: str) -> tuple[str, ...]:
        torch.manual_seed(0)
        started = time.perf_counter()
        features = stages(ebm, train[: STAGES[-1].num_images], name == "PSD")
        with_all = error(ebm, features, (train, labels), (test, truth), 0)
        minutes = (time.perf_counter() - started) / 60
        codes, test_codes = (applied(features, x) for x in (train[: NUM_DRAWS * NUM_FEW], test))
        return (
            name,
            f"{with_all:.2%}",
            f"{minutes:.0f}",
            with_few_labels(ebm, features, train, labels, (test, truth)),
            with_few_labels(ebm, nn.Identity(), codes, labels, (test_codes, truth)),
        )

    header = ["Start", "All labels", "Minutes", "1,000 labels", "1,000 labels, stages frozen"]
    common.print_table(header, map(row, ["PSD", "random"]))


if __name__ == "__main__":
    main()
