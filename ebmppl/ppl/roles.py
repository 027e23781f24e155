"""What part each site plays, from what flows into what in the model function."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ebmppl.arrays import Array, tree_map
from ebmppl.ppl.recording import Recording, Site

_ONLY_COUPLINGS = "A layer may enter the rest of the model only as an operand of ebm.couple."


@dataclass(frozen=True)
class Roles:
    """The layers are the sites that vary: the free ones, and the `visible` ones that data fill.

    Every other observed site is a constant.
    """

    layers: tuple[str, ...]
    visible: tuple[str, ...]
    has_covariates: bool
    obstacles: dict[str, str]
    """For each layer that has no exact conditional, why not."""

    def check(self) -> None:
        for name, reason in self.obstacles.items():
            raise ValueError(f"Site {name!r} has no exact conditional: {reason}")


def find_roles(recording: Recording, has_data: bool) -> Roles:
    """Run the model once more, with its inputs tagged.

    With `has_data`, an observed site is visible if its value comes from the model's arguments,
    and all are if none does. Without, no site is visible.
    """
    samples = [site for site in recording.sites.values() if not site.about.is_factor]
    observed = [site for site in samples if not site.is_free]
    arrays = recording.arrays if has_data else []
    tags = {id(x): f"argument {i}" for i, x in enumerate(arrays)}
    flows = _flows(recording, tags, samples if has_data else [s for s in samples if s.is_free])

    fed = [site for site in observed if flows[f"given {site.name}"] & set(tags.values())]
    visible = (fed or observed) if has_data else []
    layers = [site for site in samples if site.is_free or site in visible]
    # Using an argument that is observed unchanged is the same as using its site.
    layer_tags = {f"site {site.name}": site.name for site in layers}
    layer_tags |= {tags[id(site.given)]: site.name for site in visible if id(site.given) in tags}

    obstacles = dict(_declared_obstacles(recording, layers))
    has_covariates = False
    for output, sources in flows.items():
        kind, user = output.split(" ", 1)
        if kind == "given" and recording.sites[user] in visible:
            sources = {tag for tag in sources if tag.startswith("site ")}
        for tag in sorted(sources & layer_tags.keys()):
            obstacles.setdefault(layer_tags[tag], _reason(kind, recording.sites[user]))
        has_covariates |= bool((sources - layer_tags.keys()) & set(tags.values()))
    return Roles(_names(layers), _names(visible), has_covariates, obstacles)


def _names(sites: list[Site]) -> tuple[str, ...]:
    return tuple(site.name for site in sites)


def _flows(recording: Recording, tags: dict[int, str], watched: list[Site]) -> dict[str, set[str]]:
    """For each array that shapes the density, the tags of the arguments and sites behind it."""
    host = recording.host
    inputs = {f"site {site.name}": site.value for site in watched}
    inputs |= {tags[id(x)]: x for x in recording.arrays if id(x) in tags}

    def rerun(inputs: dict[str, Array]) -> dict[str, list[Array]]:
        call = recording.args, recording.kwargs
        args, kwargs = tree_map(lambda x: inputs[tags[id(x)]] if id(x) in tags else x, call)
        values = {site.name: inputs[f"site {site.name}"] for site in watched}
        again = Recording(host, recording.model, args, kwargs, recording.values_of_params, values)
        with host.hidden(), host.isolated(0), host.unvalidated():
            sites = again.run().sites
            if list(sites) != list(recording.sites):
                raise ValueError("The model must declare the same sites each time it runs.")
            return {
                f"{kind} {name}": [host.ops.asarray(x) for x in arrays if x is not None]
                for name, site in sites.items()
                for kind, arrays in _ingredients(site)
            }

    return host.dependencies(rerun, inputs)


def _ingredients(site: Site) -> Iterator[tuple[str, list[Array | None]]]:
    about = site.about
    yield "strength", [about.strength]
    if site.pairing is not None:
        yield "weight", [site.pairing.weight]
        yield "operand", [x.value for x in site.pairing.operands if x.source is None]
    elif about.declared is not None:
        yield "distribution", [about.declared.bias, about.declared.scale]
    elif not site.is_free:
        yield "distribution", [site.distribution.log_prob(site.value)]
    if not about.is_factor:
        yield "given", [site.given]


def _declared_obstacles(recording: Recording, layers: list[Site]) -> Iterator[tuple[str, str]]:
    for site in layers:
        if site.about.declared is None:
            yield (
                site.name,
                (
                    f"it is {site.about.label}, and a layer must be Bernoulli, Normal, ebm.Spin or "
                    "ebm.OneHot. Change its distribution, fix its value, or make it a param."
                ),
            )
    for name, (left, _, right) in recording.pairings.items():
        if left.source and left.source == right.source and recording.sites[left.source] in layers:
            yield (
                left.source,
                (
                    f"{name!r} couples it to itself, so its units can't be drawn together. Split "
                    "it into layers that have no couplings within them."
                ),
            )


def _reason(kind: str, user: Site) -> str:
    if kind == "weight":
        return (
            f"the weight of the coupling {user.name!r} depends on it. {_ONLY_COUPLINGS} To learn "
            "a weight, make it a param."
        )
    if kind == "operand":
        return (
            f"the coupling {user.name!r} takes a function of it, not its value. {_ONLY_COUPLINGS} "
            "Move the function into the weight, use ebm.reshape to change its shape, or use "
            "ebm.clamp to observe a part of it."
        )
    noun = "factor" if user.about.is_factor else "site"
    return f"the {noun} {user.name!r} depends on it. {_ONLY_COUPLINGS}"
