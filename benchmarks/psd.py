"""A linear classifier on MNIST's sparse codes: PSD's one pass beside exact inference."""

from __future__ import annotations

import time

import common
import numpy as np
from sklearn.linear_model import LogisticRegression

from ebmppl.datasets import load_mnist

NUM_ATOMS, PENALTY, NUM_VALID = 256, 0.3, 10_000


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--host", default="numpyro")
    options.add_argument("--valid", action="store_true", help="score held-out training images")
    args = options.parse_args()
    ebm, mnist = common.host(args.host), load_mnist(args.data / "mnist.npz")
    train, test, labels, truth = mnist
    if args.valid:
        (train, test), (labels, truth) = (np.split(x, [-NUM_VALID]) for x in (train, labels))
    mean = train.mean(0, dtype=np.float32)
    train, test = (train - mean) / 255, (test - mean) / 255

    model = ebm.models.SparseCoding(784, NUM_ATOMS, prior_scale=1 / PENALTY)
    guide = ebm.PSDGuide(model, tolerance=0.1)
    result = ebm.fit(model, train, guide, num_epochs=3, batch_size=200, seed=0, progress_bar=False)

    def row(name: str, guide: object) -> tuple[str, ...]:
        def features(images: np.ndarray) -> np.ndarray:
            codes = common.numpy(ebm.encode(result.model, images, guide)["h"])
            return np.concatenate([codes.clip(min=0), (-codes).clip(min=0)], axis=1)

        classifier = LogisticRegression(max_iter=300).fit(features(train), labels)
        started, held_out = time.perf_counter(), features(test)
        seconds = time.perf_counter() - started
        return (
            name,
            f"{1 - classifier.score(held_out, truth):.2%}",
            f"{(held_out > 0).sum(1).mean():.0f}",
            f"{seconds:.2f}",
        )

    header = ["Codes", "Error", "Nonzero codes", "Seconds for 10,000"]
    common.print_table(header, [row("PSD", result.guide), row("exact", ebm.MAPGuide(result.model))])


if __name__ == "__main__":
    main()
