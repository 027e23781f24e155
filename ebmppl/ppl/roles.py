"""What part each site plays, from what flows into what in the model function."""

from __future__ import annotations

from dataclasses import dataclass, field

from ebmppl.density.families import Gamma, SpikeAndSlab
from ebmppl.density.statistics import VALUES
from ebmppl.ppl import directed
from ebmppl.ppl.codecs import Index
from ebmppl.ppl.flows import argument_tags, find_flows, outlive_their_rows
from ebmppl.ppl.global_latents import GLOBAL_LATENT, find_global_latents
from ebmppl.ppl.recording import Pairing, Recording, Site


@dataclass
class Roles:
    """The layers are the sites that vary: the free ones, and the `visible` ones that data fill.

    Every other observed site is a constant.
    """

    layers: tuple[str, ...]
    visible: tuple[str, ...]
    has_covariates: bool = False
    obstacles: dict[str, str] = field(default_factory=dict)
    """For each layer that no kernel can sample, why not."""
    non_conjugate: dict[str, str] = field(default_factory=dict)
    """For each layer that the remainder reads, why."""
    dependents: tuple[str, ...] = ()
    """The statements whose terms make up the remainder."""
    fields: dict[str, str] = field(default_factory=dict)
    """For each such `couple` that still takes a layer directly, that layer."""
    children: tuple[str, ...] = ()
    """The layers that the remainder acts on as a field."""
    priors: tuple[str, ...] = ()
    """The layers that keep a sparse prior as a term of their own."""
    links: dict[str, str] = field(default_factory=dict)
    """For each linear site that is a link, its parent."""
    is_directed: bool = False
    """Whether every layer is normalized given its parents, and no other term depends on one."""

    def check(self) -> None:
        for name, reason in self.obstacles.items():
            raise ValueError(f"Site {name!r} can't be sampled: {reason}")


def find_roles(recording: Recording, has_data: bool) -> Roles:
    """Run the model once more, with its inputs tagged.

    With `has_data`, an observed site is visible if its value comes from the model's arguments,
    and all are if none does. Without, no site is visible.
    """
    samples = [site for site in recording.sites.values() if not site.about.is_factor]
    observed = [site for site in samples if not site.is_free]
    tags = argument_tags(recording) if has_data else {}
    flows = find_flows(recording, tags, samples if has_data else [s for s in samples if s.is_free])

    fed = [site for site in observed if flows[f"given {site.name}"] & set(tags.values())]
    visible = (fed or observed) if has_data else []
    layers = [site for site in samples if site.is_free or site in visible]
    _pass_on(flows, recording, [site for site in observed if site not in visible])
    # Using an argument that is observed unchanged is the same as using its site.
    layer_tags = {f"site {site.name}": site.name for site in layers}
    layer_tags |= {tags[id(site.given)]: site.name for site in visible if id(site.given) in tags}

    roles = Roles(_names(layers), _names(visible))
    plain = [
        site for site in layers if not flows.get(f"prior {site.name}", set()) & layer_tags.keys()
    ]
    roles.priors = directed.sparse_priors(recording, plain)
    opaque = [site for site in layers if site.name not in roles.priors]
    dependents = {site.name for site in opaque if site.about.declared is None}
    for site in opaque:
        _note_family(roles, site)
    order, is_cyclic = list(recording.sites), False
    for output, sources in flows.items():
        kind, name = output.split(" ", 1)
        user = recording.sites[name]
        if kind == ("distribution" if name in roles.priors else "prior"):
            continue
        if kind == "given" and user in visible:
            sources = {tag for tag in sources if tag.startswith("site ")}
        for tag in sorted(sources & layer_tags.keys()):
            _note_use(roles, layer_tags[tag], kind, user)
            dependents.add(name)
            # An argument can feed a site that comes before its own, and then no order normalizes.
            is_cyclic |= order.index(layer_tags[tag]) >= order.index(name) and tag in tags.values()
        roles.has_covariates |= bool((sources - layer_tags.keys()) & set(tags.values()))
    for name, shaped in find_global_latents(recording, flows).items():
        reason = f"it shapes {shaped!r} from outside the layers. {GLOBAL_LATENT}"
        roles.obstacles.setdefault(name, reason)
    _note_links(roles, recording, dependents)
    _note_dependents(roles, recording, dependents)
    roles.is_directed = not is_cyclic and directed.is_directed(
        recording, roles.layers, {*dependents, *roles.links}
    )
    # Rows that the model closes over can't be told from one another's covariates.
    roles.has_covariates |= bool(dependents and visible and not fed)
    if dependents and fed and not roles.has_covariates:
        roles.has_covariates = outlive_their_rows(recording, dependents)
    return roles


def _pass_on(flows: dict[str, set[str]], recording: Recording, constants: list[Site]) -> None:
    """What uses an observed site depends on whatever its value was computed from."""
    for site in constants:
        behind = set(flows[f"given {site.name}"])
        for sources in flows.values():
            sources |= behind if f"site {site.name}" in sources else set()
        for name, pairing in recording.pairings.items():
            if any(x.source == site.name for x in pairing.operands):
                flows[f"operand {name}"] |= behind
        for child in recording.sites.values():
            if child.parent == site.name:
                flows[f"distribution {child.name}"] |= behind


def _names(sites: list[Site]) -> tuple[str, ...]:
    return tuple(site.name for site in sites)


def _note_family(roles: Roles, site: Site) -> None:
    about, name = site.about, site.name
    if about.declared is not None:
        return
    if about.codec is None:
        roles.obstacles[name] = (
            f"it is {about.label}, and a free site must be binary, categorical or continuous. "
            "Change its distribution, fix its value, or make it a param."
        )
    elif not about.codec.is_identity and (name in roles.visible or site.partial is not None):
        roles.obstacles[name] = (
            f"it is {about.label}, and a site that is visible or partly clamped must be Bernoulli, "
            "ebm.Spin, ebm.OneHot, or continuous over all real numbers. Recode its values."
        )
    if isinstance(about.codec, Index):
        reason = "it is an index, so no gradient guides its proposals; ebm.OneHot has one"
    else:
        reason = f"it is {about.label}, which no field leaves in its family"
    roles.non_conjugate[name] = reason


def _note_use(roles: Roles, layer: str, kind: str, user: Site) -> None:
    noun = "coupling" if user.pairing else "factor" if user.about.is_factor else "site"
    if kind == "weight":
        reason = f"the weight of the coupling {user.name!r} depends on it. {GLOBAL_LATENT}"
        roles.obstacles.setdefault(layer, reason)
    elif kind == "support":
        roles.obstacles.setdefault(
            user.name,
            f"its support depends on the site {layer!r}. Draw it from a fixed support, and "
            "rescale it afterwards.",
        )
    elif kind == "given" and user.name in roles.visible:
        reason = f"its observed value depends on the site {layer!r}. Observe the data themselves."
        roles.obstacles.setdefault(user.name, reason)
    elif kind == "operand":
        roles.non_conjugate.setdefault(layer, f"the coupling {user.name!r} takes a function of it")
    else:
        roles.non_conjugate.setdefault(layer, f"the {noun} {user.name!r} depends on it")


def _note_links(roles: Roles, recording: Recording, dependents: set[str]) -> None:
    """A linear site that can't be a link joins the remainder."""
    children = {s.name: s.parent for s in recording.sites.values() if s.parent in roles.layers}
    has_rows = directed.share_their_rows(recording, {*roles.layers, *dependents, *children})
    for name, parent in children.items():
        assert parent is not None
        is_direct = directed.takes_it_directly(recording, name, parent in roles.priors)
        if has_rows and is_direct and name not in dependents:
            roles.links[name] = parent
        else:
            dependents.add(name)
            roles.non_conjugate.setdefault(parent, f"the site {name!r} depends on it")


def _note_dependents(roles: Roles, recording: Recording, dependents: set[str]) -> None:
    declared = [name for name in roles.layers if recording.sites[name].about.declared is not None]
    for name, pairing in recording.pairings.items():
        sources = [x.source for x in pairing.operands if x.source and x.source in roles.layers]
        if len(sources) == 2 and _has_no_colouring(recording, pairing):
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
    roles.dependents = tuple(name for name in recording.sites if name in dependents)
    roles.children = tuple(n for n in declared if n in dependents or n in roles.fields.values())


def _has_no_colouring(recording: Recording, pairing: Pairing) -> bool:
    """Whether it couples a layer to itself in a way that leaves no group an exact conditional."""
    left, right = pairing.operands
    if left.source is None or left.source != right.source:
        return False
    family = recording.sites[left.source].about.family
    is_pooled = isinstance(family, SpikeAndSlab) and family.pool_size > 1
    return is_pooled or isinstance(family, Gamma) or (left.statistic, right.statistic) != VALUES
