"""Put trained weights back into a caller's own network."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ebmppl.arrays import Array, Shape
from ebmppl.errors import quoted
from ebmppl.ppl.host.protocol import Host


def update_module(
    host: Host, module: Any, params: Mapping[str, Any], name: str | None = None
) -> Any:
    """Put the weights that training gave a network into that network, and return it.

    `fit` trains a copy of a network's weights, and leaves the network itself as it was. This call
    changes a torch or a Flax NNX module in place. An Equinox module can't be changed, so it gives a
    new one. A Flax Linen module holds no weights, so it gives the module bound to them.

    Args:
        module: a network that was part of a model or of a guide.
        params: arrays by param name, such as `result.params`, or what `load` gives.
        name: the name that the model registered the network under, or the guide's `name`. It is
            needed only if the weights of several networks would fit, as any would in Linen. It is
            "" for a `Classifier`.
    """
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a dict of arrays by name, but it is a {type(params).__name__}. From "
            "ebm.fit, pass result.params."
        )
    shapes = host.weight_shapes(module)
    flat = dict(x for key, value in params.items() for x in _by_paths(key, host.plain(value)))
    owners = _owners(flat, shapes) if name is None else [f"{name}." if name else ""]
    if len(owners) > 1:
        raise ValueError(
            f"The weights of {quoted(x[:-1] for x in owners)} are all here. Say which is this "
            "module's, by passing one of those as name."
        )
    own = {key.removeprefix(x): flat[key] for x in owners for key in flat if key.startswith(x)}
    if not own or not _fits(own, shapes or {}):
        wanted = f", with its weights {quoted(list(shapes)[:3])} in their shapes" if shapes else ""
        where = "" if name is None else f" under the name {name!r}"
        raise ValueError(
            f"params holds no network like this {type(module).__name__}{wanted}{where}. It has "
            f"{quoted(list(flat)[:8])}."
        )
    return host.with_weights(module, own)


def _by_paths(path: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Each array of a param, by a dotted path that is free of the hosts' own marks."""
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _by_paths(f"{path}.{str(key).lstrip('.')}", part)
    else:
        yield path.replace("$$$", ".").replace("$params", "").removesuffix(".value"), value


def _owners(flat: Mapping[str, Array], shapes: Mapping[str, Shape] | None) -> list[str]:
    """The prefixes under which the module's weights could lie. Without `shapes`, any network's."""
    if shapes is None:  # Linen numbers the layers that it names itself
        heads = {key.partition(".")[0] for key in flat if "." in key}
        return sorted(f"{x}." for x in heads if not re.fullmatch(r"[A-Z]\w*_\d+", x)) or [""]
    first = next(iter(shapes), "")
    prefixes = [key.removesuffix(first) for key in flat if f".{key}".endswith(f".{first}")]
    return [x for x in prefixes if _fits(flat, {x + key: shape for key, shape in shapes.items()})]


def _fits(weights: Mapping[str, Array], shapes: Mapping[str, Shape]) -> bool:
    return all(key in weights and tuple(weights[key].shape) == x for key, x in shapes.items())
