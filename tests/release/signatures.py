"""Describes the public names, and tells a break from compatible growth."""

import importlib
import inspect
from inspect import Parameter

MODULES = {
    "ebmppl": None,
    "ebmppl.datasets": None,
    "ebmppl.plots": None,
    "ebmppl.sklearn": "sklearn",
    "ebmppl.numpyro": "numpyro",
    "ebmppl.numpyro.models": "numpyro",
    "ebmppl.pyro": "pyro",
    "ebmppl.pyro.models": "pyro",
}
"""Each with the library that it needs."""

_WITHOUT_DOCSTRINGS = {
    *("allow_off", "dictionary", "loc", "logits", "mean", "pool_size", "variance"),
    *("components_", "fit", "inverse_transform", "score", "transform"),
    *("__bool__", "__float__", "is_reversible"),
}
_POSITIONAL, _VARIADIC = (
    ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"),
    ("VAR_POSITIONAL", "VAR_KEYWORD"),
)


def parameters(function):
    """Each one's name, kind and default, which is None if it is required."""
    return [
        [x.name, x.kind.name, None if x.default is Parameter.empty else repr(x.default)]
        for x in inspect.signature(function).parameters.values()
    ]


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "ebmppl"


def _full_name(cls):
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _members(cls):
    """Those that the reference lists, and those that a host asks for."""
    inherited = {name for base in cls.__mro__ if not _is_ours(base) for name in vars(base)}
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member)
            is_listed = (is_method or isinstance(member, property)) and member.__doc__
            is_public = not name.startswith("_") and (is_listed or name in inherited)
            is_field = name in getattr(cls, "__dataclass_fields__", ())
            if (is_public or name in _WITHOUT_DOCSTRINGS) and not is_field:
                found[name] = parameters(member)[1:] if is_method else None
    return found


def describe(thing):
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return {}
    if inspect.isfunction(thing):
        return {"parameters": parameters(thing)}
    bases = [x for x in thing.__mro__[1:-1] if not _is_ours(x) and x.__module__ != "abc"]
    found = {"members": _members(thing), "bases": [_full_name(x) for x in bases]}
    if issubclass(thing, tuple):
        found["fields"] = list(thing._fields)
    if not issubclass(thing, Warning):
        own = parameters(thing)
        if not any(name.startswith("_") for name, _, _ in own):  # else only ebmppl makes one
            found["parameters"] = own
    return found


def describe_all():
    modules = {name: importlib.import_module(name) for name in MODULES}
    return {
        f"{prefix}.{name}": describe(getattr(module, name))
        for prefix, module in modules.items()
        for name in module.__all__
    }


def broken_calls(old, new):
    """How a call that suited the `old` parameters could fail, or mean something else."""
    by_name, kinds = {x[0]: x for x in new}, {x[1] for x in new}
    positional, kept = [x for x in new if x[1] in _POSITIONAL], set()
    for position, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            if kind not in kinds:
                yield f"*{name} is gone"
            elif kind == "VAR_POSITIONAL" and len(positional) != position:
                yield f"*{name} has moved"
            continue
        if kind in _POSITIONAL:
            now = positional[position] if position < len(positional) else None
        else:
            now = by_name.get(name)
        takes_keyword = now and now[0] == name and now[1] not in ("POSITIONAL_ONLY", *_VARIADIC)
        if now is None or not (takes_keyword or kind == "POSITIONAL_ONLY"):
            yield f"{name} is gone, has moved, or is passed in another way"
            continue
        kept.add(now[0])
        if default is not None and now[2] != default:
            yield f"the default of {name} was {default}, and is {now[2]}"
    for name, kind, default in new:
        if name not in kept and default is None and kind not in _VARIADIC:
            yield f"{name} is newly required"


def breaks(recorded, thing):
    if "parameters" in recorded:
        yield from broken_calls(recorded["parameters"], parameters(thing))
    if "fields" in recorded and list(getattr(thing, "_fields", ())) != recorded["fields"]:
        yield f"it no longer unpacks as {recorded['fields']}"
    for base in recorded.get("bases", ()):
        if base not in map(_full_name, getattr(thing, "__mro__", ())):
            yield f"it is no longer a {base}"
    for name, old in recorded.get("members", {}).items():
        if not hasattr(thing, name):
            yield f".{name} is gone"
        elif old is not None:
            new = parameters(getattr(thing, name))[1:]
            yield from (f".{name}: {why}" for why in broken_calls(old, new))
