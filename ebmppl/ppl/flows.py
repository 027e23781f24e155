"""What flows into what in a model function, found by running it again with tagged inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ebmppl.arrays import Array, tree_leaves, tree_map
from ebmppl.ppl.recording import Recording, Site

Flows = dict[str, set[str]]
"""By "kind name", such as "weight vh", tags such as "site v" and "argument 0"."""


def argument_tags(recording: Recording) -> dict[int, str]:
    return {id(x): f"argument {i}" for i, x in enumerate(recording.arrays)}


def find_flows(recording: Recording, tags: dict[int, str], watched: list[Site]) -> Flows:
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
                for kind, arrays in _ingredients(recording, site)
            }

    return host.dependencies(rerun, inputs)


def _ingredients(recording: Recording, site: Site) -> Iterator[tuple[str, list[Array | None]]]:
    about = site.about
    yield "strength", [about.strength]
    if site.pairing is not None:
        yield "weight", [site.pairing.weight]
        yield "operand", [x.value for x in site.pairing.operands if x.source is None]
    elif about.declared is not None:
        drive = [] if about.drive is None else about.drive[bool(site.parent) : 2]
        yield "distribution", [*about.declared[1:], *drive]
    else:
        yield "prior", tree_leaves(about.prior)
        yield "distribution", [site.distribution.log_prob(site.value)]
        if site.is_free and about.codec is not None:
            yield "support", [recording.host.stand_in(about)]
    if not about.is_factor:
        yield "given", [site.given]


def outlive_their_rows(recording: Recording, names: Collection[str]) -> bool:
    """Whether any of these statements keeps all its rows when the arguments are cut to one.

    It then takes them from elsewhere: from an array that the model closes over, or from a param.
    """
    host, count = recording.host, len(recording.arrays[0])
    rowed = [name for name in names if recording.sites[name].about.batch_shape[:1] == (count,)]
    kept: list[bool] = []

    def rerun(inputs: dict[str, Array]) -> dict[str, list[Array]]:
        args, kwargs = tree_map(
            lambda x: inputs[tags[id(x)]][:1] if id(x) in tags else x,
            (recording.args, recording.kwargs),
        )
        with host.hidden(), host.isolated(0), host.unvalidated():
            again = Recording(host, recording.model, args, kwargs, recording.values_of_params)
            sites = again.run().sites
        kept.extend(sites[name].about.batch_shape[:1] == (count,) for name in rowed)
        return {}

    if count == 1 or not rowed:
        return False
    tags = argument_tags(recording)
    try:  # as a trace, which JAX needn't compile
        host.dependencies(rerun, {tags[id(x)]: x for x in recording.arrays})
    except (TypeError, ValueError, RuntimeError, IndexError):
        return True
    return any(kept)
