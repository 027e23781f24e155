"""Which model some params belong to, so that a file can say what it holds."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from ebmppl.arrays import tree_leaves
from ebmppl.errors import warn
from ebmppl.ppl.host.hosted import Hosted
from ebmppl.ppl.host.protocol import Host, Model, Wrapper
from ebmppl.ppl.host.reprs import shown


class Identity(NamedTuple):
    """A model, as a file describes it."""

    name: str
    """The name of its class or function."""
    settings: dict[str, Any] | None
    """The arguments of a ready-made model, and None for one that holds code."""
    is_plain: bool
    """Whether nothing but the values of its params has been changed, as by `clamp`."""
    guide: str | None = None
    """The name of any guide function whose params were trained beside the model's."""

    @classmethod
    def of(cls, model: Any, guide: Any = None) -> Identity:
        if (function := getattr(guide, "function", None)) is not None:
            return cls.of(model)._replace(guide=cls.of(function).name)
        is_plain = True
        while isinstance(model, Wrapper | functools.partial):
            is_plain &= isinstance(model, Wrapper) and model.keeps_the_density
            model = model.model if isinstance(model, Wrapper) else model.func
        name = getattr(model, "__name__", type(model).__name__)
        if type(model).__module__ not in ("ebmppl.pyro.models", "ebmppl.numpyro.models"):
            return cls(name, None, is_plain)
        if dataclasses.is_dataclass(model):
            fields = [field.name for field in dataclasses.fields(model) if field.init]
            return cls(name, {x: _plain(getattr(model, x)) for x in fields}, is_plain)
        return cls(name, getattr(model, "constructor_arguments", None), is_plain)

    def stored(self) -> dict[str, Any]:
        return {n: x for n, x in self._asdict().items() if n != "guide" or x is not None}

    def rebuilt(self, host: Host) -> Model | None:
        """The model on this host, if these settings are all that it needs."""
        if self.settings is None or not self.is_plain:
            return None

        def made(x: Any) -> Any:
            if isinstance(x, dict) and x.keys() == set(self._fields) - {"guide"}:
                return Identity(**x).rebuilt(host)
            return tuple(map(made, x)) if isinstance(x, tuple) else x

        models = importlib.import_module(f"ebmppl.{host.name}.models")
        return getattr(models, self.name)(**{n: made(x) for n, x in self.settings.items()})

    def contradicts(self, other: Identity) -> bool:
        """Whether the two are different models. A function may well spell a ready-made one."""
        if self.settings is None or other.settings is None:
            return self.settings is other.settings and self.name != other.name
        shared = self.settings.keys() & other.settings.keys()  # a later release may add some
        return self.name != other.name or any(
            _plain(self.settings[x]) != _plain(other.settings[x]) for x in shared
        )

    def __str__(self) -> str:
        if self.settings is None:
            return repr(self.name)
        return f"{self.name}({', '.join(f'{n}={shown(x)}' for n, x in self.settings.items())})"


class _Origin(NamedTuple):
    """Where an array came from."""

    param: str
    identity: Identity
    source: str | None
    """The file that it was read from, if any."""


_ORIGINS: dict[int, _Origin] = {}
"""By the `id` of each live array.

A dict of params has to stay a plain dict, which JAX and torch tell from any subclass. So it is the
arrays that are known, through any copies of the dict.
"""


def note_origin(params: Mapping[str, Any], identity: Identity, source: str | None = None) -> None:
    """Remember, for as long as these arrays live, that they are the params of that model."""
    for name, value in params.items():
        for x in tree_leaves(value):
            if id(x) not in _ORIGINS:
                weakref.finalize(x, _ORIGINS.pop, id(x), None)
            _ORIGINS[id(x)] = _Origin(name, identity, source)


def identity_of(params: Mapping[str, Any]) -> Identity | None:
    """The model that all of these params came from, under these names, if there is one."""
    origin = _origin_of(params)
    return origin and origin.identity


def warn_if_of_another_model(model: Model, params: Mapping[str, Any]) -> None:
    """Warn if `params` were read from the file of a model other than this one."""
    origin = _origin_of(params)
    if not (origin and origin.source):
        return
    if (own := Identity.of(model)).name != origin.identity.guide and origin.identity.contradicts(
        own
    ):
        warn(
            f"The params in {origin.source} were saved from the model {origin.identity}, but they "
            f"are being bound to {own}. Check that you mean to use them in another model."
        )


def _origin_of(params: Mapping[str, Any]) -> _Origin | None:
    found = [(name, _ORIGINS.get(id(x))) for name in params for x in tree_leaves(params[name])]
    first = found[0][1] if found else None
    is_one = first and all(x and x.param == n and x.identity is first.identity for n, x in found)
    return first if is_one else None


def _plain(x: Any) -> Any:
    """A setting in Python's own types, with a tuple for any sequence."""
    if isinstance(x, Hosted):  # a model that another is made of
        return Identity.of(x).stored()
    x = x.tolist() if hasattr(x, "tolist") else x
    return tuple(map(_plain, x)) if isinstance(x, list | tuple | range) else x
