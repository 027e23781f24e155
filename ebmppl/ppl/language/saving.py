"""Save parameters, and open them on either host."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ebmppl import storage
from ebmppl.ppl.data.columns import labelled, labels_of
from ebmppl.ppl.host.protocol import Host, Params
from ebmppl.ppl.language.binding import as_params

CHECKPOINT = "checkpoint.safetensors"


def save(host: Host, path: str | os.PathLike[str], params: Mapping[str, Any]) -> None:
    """Write params to a safetensors file, which either host can `load`.

    A file that is already there is replaced at one stroke, or not at all.

    Args:
        path: the file, such as "rbm.safetensors". Its folder must exist.
        params: arrays by name, or a network's dicts and lists of them. `result.params` holds a
            guide's too.
    """
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a dict of arrays by name, but it is a {type(params).__name__}. Write "
            "ebm.save(path, result.params)."
        )
    file = Path(path).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but it is {file}.")
    storage.write(file, {"params": dict(params), "columns": labels_of(params)})


def load(host: Host, path: str | os.PathLike[str]) -> Params:
    """Read the params that `save` wrote, in the host's default floats, for `with_params`.

    Args:
        path: the file; or a folder that `fit` was given as its `checkpoint`, for the latest params.
    """
    file = Path(path).expanduser()
    file = file / CHECKPOINT if file.is_dir() else file
    if not file.exists():
        raise FileNotFoundError(f"There is no {file}.")
    content = storage.read(file, lambda array: array)
    return as_params(host, labelled(content["params"], content.get("columns", {})))
