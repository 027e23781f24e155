"""What flows into what in a model function, found by running it again with tagged inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ebmppl.arrays import Array, tree_leaves, tree_map
from ebmppl.ppl.tracing.trace import ModelTrace, Site

Flows = dict[str, set[str]]
"""The tags of the inputs that flow into each ingredient of a statement.

A key is "kind name", such as "weight vh". Tags are such as "site v" and "argument 0".
"""
KINDS = "strength", "weight", "operand", "distribution", "prior", "support", "given"


def argument_tags(trace: ModelTrace) -> dict[int, str]:
    """The tag of each array among the model's arguments, by its `id`."""
    return {id(x): f"argument {i}" for i, x in enumerate(trace.arrays)}


def find_flows(trace: ModelTrace, tags: dict[int, str], watched: list[Site]) -> Flows:
    """For each array that shapes the density, the tags of the arguments and sites behind it."""
    host = trace.host
    inputs = {f"site {site.name}": site.value for site in watched}
    inputs |= {tags[id(x)]: x for x in trace.arrays if id(x) in tags}

    def rerun(inputs: dict[str, Array]) -> dict[str, list[Array]]:
        call = trace.args, trace.kwargs
        args, kwargs = tree_map(lambda x: inputs[tags[id(x)]] if id(x) in tags else x, call)
        values = {site.name: inputs[f"site {site.name}"] for site in watched}
        with host.hidden(), host.isolated(0), host.unvalidated():
            sites = trace.again(args, kwargs, trace.values_of_params, values).sites
            if list(sites) != list(trace.sites):
                raise ValueError("The model must declare the same sites each time it runs.")
            return {
                f"{kind} {name}": [host.ops.asarray(x) for x in arrays if x is not None]
                for name, site in sites.items()
                for kind, arrays in ingredients(trace, site)
            }

    return host.dependencies(rerun, inputs)


def ingredients(trace: ModelTrace, site: Site) -> Iterator[tuple[str, list[Array | None]]]:
    """Yield each kind of ingredient of a statement's term, with its arrays."""
    info = site.info
    yield "strength", [info.strength]
    if site.coupling is not None:
        yield "weight", [site.coupling.weight]
        yield "operand", [x.value for x in site.coupling.operands if x.source is None]
    elif info.declared is not None:
        predictor = [] if info.predictor is None else info.predictor[bool(site.parent) : 2]
        yield "distribution", [info.declared.bias, *info.declared.others, *predictor]
    else:
        yield "prior", tree_leaves(info.prior)
        yield "distribution", [site.distribution.log_prob(site.value)]
        if site.is_free and info.codec is not None:
            yield "support", [trace.host.stand_in(info)]
    if not info.is_factor:
        yield "given", [site.given]


def outlive_their_rows(trace: ModelTrace, names: Collection[str]) -> bool:
    """Whether any of these statements keeps all its rows when the arguments are cut to one.

    It then takes them from elsewhere: from an array that the model closes over, or from a param.
    """
    host, count = trace.host, len(trace.arrays[0])
    rowed = [name for name in names if trace.sites[name].info.batch_shape[:1] == (count,)]
    kept: list[bool] = []

    def rerun(inputs: dict[str, Array]) -> dict[str, list[Array]]:
        args, kwargs = tree_map(
            lambda x: inputs[tags[id(x)]][:1] if id(x) in tags else x,
            (trace.args, trace.kwargs),
        )
        with host.hidden(), host.isolated(0), host.unvalidated():
            again = ModelTrace(host, trace.model, args, kwargs, trace.values_of_params)
            sites = again.run().sites
        kept.extend(sites[name].info.batch_shape[:1] == (count,) for name in rowed)
        return {}

    if count == 1 or not rowed:
        return False
    tags = argument_tags(trace)
    try:  # as a trace, which JAX needn't compile
        host.dependencies(rerun, {tags[id(x)]: x for x in trace.arrays})
    except (TypeError, ValueError, RuntimeError, IndexError):
        return True
    return any(kept)
