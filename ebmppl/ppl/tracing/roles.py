"""What part each site plays, from what flows into what in the model function."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from ebmppl.density.edges import Pattern
from ebmppl.density.statistics import VALUES
from ebmppl.moved import HasMovedFields
from ebmppl.ppl.tracing.energies import Scope
from ebmppl.ppl.tracing.flows import outlive_their_rows
from ebmppl.ppl.tracing.global_latents import (
    GLOBAL_LATENT,
    SharedSiteError,
    find_global_latents,
    find_unnormalized_priors,
)
from ebmppl.ppl.tracing.trace import CouplingArgs, ModelTrace, Site
from ebmppl.ppl.tracing.uses import Uses


@dataclass(frozen=True)
class Reading:
    """Which statements have structure in plain code, and why the others have none."""

    scope: Scope
    """How the `energies` are read. It follows the layers that they depend on."""
    energies: tuple[str, ...] = ()
    """The statements that are fields and couplings, whatever the other sites are."""
    coupled: tuple[str, ...] = ()
    """The sites that owe their family to a coupling among those."""
    conditionals: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The layers that are conjugate only given the other sites, each with the statements on it."""
    gates: tuple[tuple[str, str], ...] = ()
    """The pairs of a binary and a Normal conditional that are only ever used as their product."""
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """For each layer that is neither, the statement and the operation that stand in the way."""


@dataclass
class Roles(HasMovedFields):
    """The part that each site of a model plays in its target.

    The layers are the sites that vary: the free ones, and the `visible` ones that data fill. Every
    other observed site is a constant.
    """

    layers: tuple[str, ...]
    visible: tuple[str, ...]
    has_covariates: bool = False
    refusals: dict[str, str] = field(default_factory=dict)
    """The reason for each layer that no kernel can sample."""
    non_conjugate: dict[str, str] = field(default_factory=dict)
    """The reason for each layer that is not conjugate, and so is read by the remainder."""
    dependents: tuple[str, ...] = ()
    """The statements whose terms make up the remainder."""
    fields: dict[str, str] = field(default_factory=dict)
    """For each `couple` in the remainder that still takes a layer directly, that layer."""
    children: tuple[str, ...] = ()
    """The layers that the remainder acts on as a field."""
    priors: tuple[str, ...] = ()
    """The layers that keep a sparse prior as a term of their own."""
    links: dict[str, str] = field(default_factory=dict)
    """For each linear site that is a link, its parent."""
    is_directed: bool = False
    """Whether every layer is normalized given its parents, and no other term depends on one."""
    fed_by_covariates: tuple[str, ...] = ()
    """The statements whose terms depend on a covariate."""
    unlisted: tuple[str, ...] = ()
    """The visible sites that no family or codec can hold as they are. They are only scored."""
    leaves: tuple[str, ...] = ()
    """The `unlisted` sites and visible labels that are normalized, and on which nothing depends."""
    sinks: tuple[str, ...] = ()
    """In an undirected model, the `children` that are normalized, and on which nothing depends."""
    unnormalized: tuple[tuple[str, str], ...] = ()
    """Each factor that is a prior on a hidden discrete layer, with a continuous site in it."""
    reading: Reading | None = None
    """What was found by following the operations of the statements that depend on layers."""

    @property
    def has_shared_sites(self) -> bool:
        """Whether some site is refused as a parameter that all the rows share."""
        return any(GLOBAL_LATENT in reason for reason in self.refusals.values())

    def check(self) -> None:
        """Raise for the first of the `refusals`, if there is any."""
        for name, reason in self.refusals.items():
            kind = SharedSiteError if GLOBAL_LATENT in reason else ValueError
            raise kind(f"Site {name!r} can't be sampled: {reason}")


def find_roles(trace: ModelTrace, uses: Uses, energies: Collection[str] = ()) -> Roles:
    """Find each site's role, given the statements that have been read as `energies`."""
    flows, layers, visible, fed, layer_tags, arguments = uses
    samples = [site for site in trace.sites.values() if not site.info.is_factor]
    roles = Roles(_names(layers), _names(visible))
    plain = [
        site for site in layers if not flows.get(f"prior {site.name}", set()) & layer_tags.keys()
    ]
    roles.priors = () if trace.is_one_copy else _sparse_priors(trace, plain)
    opaque = [site for site in layers if site.name not in roles.priors]
    dependents = {site.name for site in opaque if site.info.declared is None}
    for site in opaque:
        _note_family(roles, site)
    order, is_cyclic = list(trace.sites), False
    used = {x.source for coupling in trace.declared_couplings.values() for x in coupling.operands}
    used |= {site.parent for site in samples}
    for output, sources in flows.items():
        kind, name = output.split(" ", 1)
        user = trace.sites[name]
        if kind == ("distribution" if name in roles.priors else "prior"):
            continue
        if kind == "given" and user in visible:
            sources = {tag for tag in sources if tag.startswith("site ")}
        for tag in sorted(sources & layer_tags.keys()):
            if name not in energies:
                _note_use(roles, layer_tags[tag], kind, user)
                dependents.add(name)
            used |= {layer_tags[tag]} - {name}
            # An argument can feed a site that comes before its own, and then no order normalizes.
            is_cyclic |= order.index(layer_tags[tag]) >= order.index(name) and tag in arguments
        if (sources - layer_tags.keys()) & arguments:
            roles.has_covariates, roles.fed_by_covariates = True, (*roles.fed_by_covariates, name)
    for name, shaped in find_global_latents(trace, flows).items():
        reason = f"it shapes {shaped!r} from outside the layers. {GLOBAL_LATENT}"
        roles.refusals.setdefault(name, reason)
    _note_leaves(roles, trace, used, dependents)
    _note_links(roles, trace, dependents, energies)
    _note_dependents(roles, trace, dependents, energies)
    roles.is_directed = not (is_cyclic or energies) and _is_directed(
        trace, roles.layers, {*dependents, *roles.links}
    )
    if not roles.is_directed:
        spare = dependents - used - {*roles.leaves, *roles.non_conjugate}
        sinks = [trace.sites[name] for name in roles.children if name in spare]
        roles.sinks = _names([x for x in sinks if x.info.is_normalized and _is_plain(x)])
    roles.unnormalized = tuple(find_unnormalized_priors(trace, uses, roles.dependents))
    # Rows that the model closes over can't be told from one another's covariates.
    roles.has_covariates |= bool(dependents and visible and not fed)
    if dependents and fed and not roles.has_covariates:
        roles.has_covariates = outlive_their_rows(trace, dependents)
    return roles


def _names(sites: list[Site]) -> tuple[str, ...]:
    return tuple(site.name for site in sites)


def _note_family(roles: Roles, site: Site) -> None:
    """Mark a layer of no known family as non-conjugate, and refuse it if no codec serves."""
    info, name = site.info, site.name
    if info.declared is not None:
        return
    is_held_as_it_is = info.codec is not None and info.codec.is_identity
    if name in roles.visible and site.partial is None and not is_held_as_it_is:
        roles.unlisted += (name,)
    elif info.codec is None:
        roles.refusals[name] = (
            f"it is {info.label}, and a free site must be binary, categorical or continuous. "
            "Change its distribution, fix its value, or make it a param."
        )
    elif site.partial is not None and not is_held_as_it_is:
        roles.refusals[name] = (
            f"it is {info.label}, and a site that is partly clamped must be Bernoulli, "
            "ebm.Spin, ebm.OneHot, Categorical, or continuous over all real numbers. Recode its "
            "values."
        )
    if info.is_index:
        reason = "it is an index, so no gradient guides its proposals; ebm.OneHot has one"
    else:
        reason = f"it is {info.label}, which no field leaves in its family"
    roles.non_conjugate[name] = reason


def _note_use(roles: Roles, layer: str, kind: str, user: Site) -> None:
    """Note what follows from `layer` flowing into the `kind` ingredient of `user`."""
    noun = "coupling" if user.coupling else "factor" if user.info.is_factor else "site"
    if kind == "weight":
        reason = f"the weight of the coupling {user.name!r} depends on it. {GLOBAL_LATENT}"
        roles.refusals.setdefault(layer, reason)
    elif kind == "support":
        roles.refusals.setdefault(
            user.name,
            f"its support depends on the site {layer!r}. Draw it from a fixed support, and "
            "rescale it afterwards.",
        )
    elif kind == "given" and user.name in roles.visible:
        reason = f"its observed value depends on the site {layer!r}. Observe the data themselves."
        roles.refusals.setdefault(user.name, reason)
    elif kind == "operand":
        roles.non_conjugate.setdefault(layer, f"the coupling {user.name!r} takes a function of it")
    else:
        roles.non_conjugate.setdefault(layer, f"the {noun} {user.name!r} depends on it")


def _note_leaves(
    roles: Roles, trace: ModelTrace, used: Collection[str | None], dependents: set[str]
) -> None:
    """Find the remainder's visible sites that leave log Z alone, as they are `used` by nothing."""
    sites = [trace.sites[name] for name in roles.visible if name in dependents - set(used)]
    sites = [site for site in sites if site.name in roles.unlisted or site.info.is_index]
    roles.leaves = _names([x for x in sites if x.info.is_normalized and _is_plain(x)])


def _note_links(
    roles: Roles, trace: ModelTrace, dependents: set[str], energies: Collection[str]
) -> None:
    """Make a link of each linear site that can be one, and add the others to `dependents`."""
    children = {s.name: s.parent for s in trace.sites.values() if s.parent in roles.layers}
    children = {name: x for name, x in children.items() if name not in energies}
    has_rows = _share_their_rows(trace, {*roles.layers, *dependents, *children})
    for name, parent in children.items():
        assert parent is not None
        is_direct = _takes_it_directly(trace, name, parent in roles.priors)
        if has_rows and is_direct and name not in dependents:
            roles.links[name] = parent
        else:
            dependents.add(name)
            roles.non_conjugate.setdefault(parent, f"the site {name!r} depends on it")


def _note_dependents(
    roles: Roles, trace: ModelTrace, dependents: set[str], energies: Collection[str]
) -> None:
    """Add the couplings that the remainder must take, and fill in its statements and children."""
    declared = [name for name in roles.layers if trace.sites[name].info.declared is not None]
    for name, coupling in trace.declared_couplings.items():
        if name in energies:
            continue
        sources = [x.source for x in coupling.operands if x.source and x.source in roles.layers]
        if len(sources) == 2 and _has_no_colouring(trace, coupling):
            dependents.add(name)
            roles.non_conjugate.setdefault(sources[0], f"the coupling {name!r} joins it to itself")
        direct = [source for source in sources if source in declared]
        if name in dependents or len(direct) < len(sources):
            dependents.add(name)
            if len(direct) == 1:
                roles.fields[name] = direct[0]
            else:
                for source in direct:
                    reason = f"the scale of its coupling {name!r} depends on another site"
                    roles.non_conjugate.setdefault(source, reason)
    roles.dependents = tuple(name for name in trace.sites if name in dependents)
    roles.children = tuple(n for n in declared if n in dependents or n in roles.fields.values())


def _has_no_colouring(trace: ModelTrace, coupling: CouplingArgs) -> bool:
    """Whether a coupling joins a layer to itself so that no group has an exact conditional."""
    left, right = coupling.operands
    if left.source is None or left.source != right.source:
        return False
    family = trace.sites[left.source].info.family
    is_closed = family is None or family.can_couple_to_itself
    if family is not None and family.group_size == 1 and isinstance(coupling.pattern, Pattern):
        is_closed |= not (coupling.pattern.rows == coupling.pattern.columns).any()  # no squares
    return not is_closed or (left.statistic, right.statistic) != VALUES


def _sparse_priors(trace: ModelTrace, candidates: list[Site]) -> tuple[str, ...]:
    """The sites with a sparse prior that are codes of a linear site, or could have exact zeros."""
    parents = {site.parent for site in trace.sites.values()}
    coupled = {
        x.source for coupling in trace.declared_couplings.values() for x in coupling.operands
    }

    def qualifies(site: Site) -> bool:
        prior, codec = site.info.prior, site.info.codec
        if prior is None or codec is None or not (site.is_free and _is_plain(site)):
            return False
        is_wanted = site.name in parents or (prior.is_sharp and codec.is_identity)
        return is_wanted and site.name not in coupled

    return tuple(site.name for site in candidates if qualifies(site))


def _share_their_rows(trace: ModelTrace, names: Collection[str]) -> bool:
    sites = [trace.sites[name] for name in names]
    return len({(x.info.batch_shape, x.info.plates) for x in sites}) == 1 and not trace.is_one_copy


def _takes_it_directly(trace: ModelTrace, name: str, is_prior: bool) -> bool:
    """Whether a linear site has one matrix, and one vector of its parent's own values a row."""
    site = trace.sites[name]
    assert site.info.predictor is not None
    assert site.parent is not None
    (codes, weight, pattern), parent = site.info.predictor, trace.sites[site.parent].info
    is_as_it_is = parent.codec is None or parent.codec.is_identity
    flat = (*parent.batch_shape, math.prod(parent.unit_shape))
    return (
        (is_prior or parent.declared is not None or is_as_it_is)
        and tuple(codes.shape) == flat
        and (weight.ndim == 2 or pattern is not None)
        and len(site.info.event_shape) == 1
        and np.broadcast_shapes(tuple(site.value.shape), site.shape) == site.shape
    )


def _is_directed(trace: ModelTrace, layers: Collection[str], dependents: set[str]) -> bool:
    sites = [trace.sites[name] for name in layers]
    coupled = {
        x.source for coupling in trace.declared_couplings.values() for x in coupling.operands
    }
    are_normalized = all(site.info.is_normalized and _is_plain(site) for site in sites)
    return are_normalized and dependents <= set(layers) and coupled.isdisjoint(layers)


def _is_plain(site: Site) -> bool:
    """Whether a site is neither scaled, masked nor partly clamped."""
    return site.info.strength is None and site.partial is None
