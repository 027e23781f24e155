"""The settings of a kernel, a guide or an objective, as plain data that identify it."""

from __future__ import annotations

import dataclasses
from typing import Any

from ebmppl.moved import first_name


def settings_of(name: str, settings: Any) -> dict[str, Any]:
    """The kind of an object and its plain fields, all the way down, by names like "guide.alpha".

    Checkpoints hold these, so a class is tagged with the name that it was first released under.
    """
    if settings is None or isinstance(settings, bool | int | float | str):
        return {name: settings}
    if isinstance(settings, tuple) and all(isinstance(x, float | int) for x in settings):
        return {name: list(settings)}
    found = {name: first_name(type(settings))}
    for field in dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ():
        found |= settings_of(f"{name}.{field.name}", getattr(settings, field.name))
    return found
