"""Save a trained model, and open it on either host."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ebmppl import storage
from ebmppl.ppl.data.columns import Names, labelled, labels_of, plain
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model, Params, Wrapper
from ebmppl.ppl.language.binding import as_params, with_params
from ebmppl.ppl.language.checkpoint_folder import CHECKPOINT
from ebmppl.ppl.language.identity import Identity, identity_of, note_origin


def save(host: Host, path: str | os.PathLike[str], params: Any) -> None:
    """Write params to a safetensors file, which either host can `load`.

    The file also says which model they belong to, if they came from `fit` or `load`, or are bound
    to a model. A file that is already there is replaced at one stroke, or not at all.

    Args:
        path: the file, such as "rbm.safetensors". Its folder must exist.
        params: the result of `fit`, or its `params`, which hold a guide's too; a model with params
            bound; or any arrays by name, a network's dicts and lists of them included.
    """
    params, identity = _with_identity(params)
    file = Path(path).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but it is {file}.")
    storage.write(file, described(params, labels_of(params), identity))


@on_its_device
def load(host: Host, path: str | os.PathLike[str], *, device: Any = None) -> Params:
    """Read the params that `save` wrote, in the host's default floats, for `with_params`.

    `with_params` warns if it is given them for another model than the file names.

    Args:
        path: the file; or a folder that `fit` was given as its `checkpoint`, for the latest params.
        device: where to put the params, such as "cuda". By default, on the host's default device.
    """
    return _read(host, path)[0]


@on_its_device
def load_model(host: Host, path: str | os.PathLike[str], *, device: Any = None) -> Model:
    """Rebuild one of the ready-made `models` from its file, with its params bound.

    No code is stored, so for a model function of your own, or a `Classifier` and its network, use
    `with_params(model, load(path))`.

    Args:
        path: as for `load`.
        device: where to put the params, such as "cuda". By default, on the host's default device.
    """
    params, identity = _read(host, path)
    if (model := identity and identity.rebuilt(host)) is None:
        found = "params alone" if identity is None else f"the params of the model {identity}"
        raise ValueError(
            f"{path} holds {found}, but only a ready-made model that is not clamped, and holds no "
            "network, can be rebuilt from a file. Use ebm.with_params(model, ebm.load(path))."
        )
    return with_params(host, model, params)


def described(
    params: Mapping[str, Any], columns: Mapping[str, Names], identity: Identity | None
) -> dict[str, Any]:
    """The part of a file that `load` reads."""
    return {
        "params": dict(params),
        "columns": {name: tuple(map(plain, labels)) for name, labels in columns.items()},
        "model": identity and identity.stored(),
    }


def bound_params(model: Model | Wrapper) -> Params:
    """All the values that `with_params` has bound to a model. The outermost ones count."""
    if not isinstance(model, Wrapper):
        return {}
    inner, own = bound_params(model.model), model.bound_params
    return labelled({**inner, **own}, labels_of(inner) | labels_of(own))


def _with_identity(trained: Any) -> tuple[Mapping[str, Any], Identity | None]:
    if isinstance(trained, Mapping):
        return trained, identity_of(trained)
    if isinstance(trained, Wrapper) and (params := bound_params(trained)):
        return params, Identity.of(trained)
    if isinstance(getattr(trained, "params", None), Mapping) and hasattr(trained, "model"):
        return trained.params, Identity.of(trained.model, getattr(trained, "guide", None))
    raise TypeError(
        "params must be a dict of arrays by name, the result of ebm.fit, or a model from "
        f"ebm.with_params, but it is a {type(trained).__name__}. Write ebm.save(path, result). "
        "To keep a stack, pickle it, or save each of its layers."
    )


def _read(host: Host, path: str | os.PathLike[str]) -> tuple[Params, Identity | None]:
    file = Path(path).expanduser()
    file = file / CHECKPOINT if file.is_dir() else file
    if not file.exists():
        raise FileNotFoundError(f"There is no {file}.")
    content = storage.read(file, lambda array: array)
    if "params" not in content:
        raise ValueError(
            f"{file} is a checkpoint of run_chains, and holds no params. To get its draws, make "
            "the same call of run_chains again."
        )
    params = as_params(host, labelled(content["params"], content.get("columns", {})))
    params = labelled(host.ops.placed(dict(params)), labels_of(params))
    if content.get("model") is None:
        return params, None
    note_origin(params, identity := Identity(**content["model"]), str(file))
    return params, identity
