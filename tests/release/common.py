"""The data, and the form in which results are recorded. The samples depend on all of it."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

SAVED = Path(__file__).parent.parent / "saved"
VERSIONS = sorted(path.parent.name for path in SAVED.glob("*/signatures.json"))
HOSTS = ("numpyro", "pyro")
QUIET = {"seed": 0, "progress_bar": False}


def noise(*shape, seed=0):
    """NumPy keeps the stream of `RandomState` fixed, and not that of `default_rng`."""
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


REALS, WIDE_REALS = noise(12, 9, seed=1), noise(12, 28, seed=2)
BITS, WIDE_BITS = (REALS > 0).astype(np.float32), (WIDE_REALS > 0).astype(np.float32)
CLASSES = np.eye(3, dtype=np.float32)[REALS.reshape(12, 3, 3).argmax(-1)]
SPINS = 2 * BITS - 1
RBM_PARAMS = {"W": noise(9, 2), "b": noise(9, seed=3), "c": noise(2, seed=4)}


def named_columns():
    import pandas

    return pandas.DataFrame(BITS, columns=list("abcdefghi"))


def bound_rbm(ebm):
    return ebm.with_params(ebm.models.RBM(9, 2), RBM_PARAMS)


def plain(tree, path=""):
    """Nested results as one dict, by path, of what JSON can hold."""
    if isinstance(tree, Mapping | list | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {k: x for name, part in items for k, x in plain(part, f"{path}/{name}").items()}
    if tree is None or isinstance(tree, str):
        return {path: tree}
    array = np.asarray(tree.detach().cpu() if hasattr(tree, "detach") else tree, float)
    return {path: np.reshape([float(f"{x:.8g}") for x in array.flat], array.shape).tolist()}


def differences(found, recorded):
    """The paths whose values are gone, or differ by more than float32's rounding."""

    def agree(x, y):
        if any(z is None or isinstance(z, str) for z in (x, y)):
            return x == y
        return np.shape(x) == np.shape(y) and np.allclose(x, y, 1e-4, 1e-4, equal_nan=True)

    return {
        path: f"was {value!s:.80}, is {found.get(path, 'gone')!s:.80}"
        for path, value in recorded.items()
        if path not in found or not agree(found[path], value)
    }


def read_record(file):
    return json.loads(file.read_text()) if file.exists() else {}


def write_record(file, record):
    """With a line for each entry."""
    lines = (f"{json.dumps(k)}:{json.dumps(record[k], separators=(',', ':'))}" for k in record)
    file.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")
