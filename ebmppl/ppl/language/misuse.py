"""Warn when one of the host's own tools takes an undirected model for a directed one."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from ebmppl.arrays import Array, tree_leaves, tree_map
from ebmppl.errors import quoted, warn
from ebmppl.ppl.data.conversion import Call
from ebmppl.ppl.host.protocol import Host, Message, Model
from ebmppl.ppl.tracing.model_reader import ModelReader
from ebmppl.ppl.tracing.uses import find_uses

_IS_WATCHING = ContextVar("ebmppl_is_watching", default=True)
_SEEN: weakref.WeakSet[Model] = weakref.WeakSet()
"""The models whose factors have been traced under one of the host's ELBOs."""


def watched(host: Host, what: str, x: Array | None) -> Array:
    """Warn if an energy is masked out. Return `x`, which warns when it gets a gradient."""
    if host.factors_are_ignored():
        warn(
            f"The {what} is masked out, as it is under Predictive, so its layers are drawn "
            "independently of each other. To sample the model, use "
            "ebm.run_chains(ebm.BlockGibbs(model))."
        )

    def warn_of_log_z() -> None:
        warn(
            f"A gradient is being taken through the weight of the {what}. The host's own ELBO and "
            "NUTS leave out log Z, which depends on that weight, so they run away. Learn it with "
            "ebm.fit, or with PersistentCD, ContrastiveDivergence or ExactLikelihood as the loss. "
            "For a posterior over it, use ebm.normalized(model) or ebm.Exchange(model)."
        )

    return None if x is None else host.on_gradient(x, warn_of_log_z)


@contextmanager
def unwatched() -> Iterator[None]:
    """A context for a factor that has been `watched` already."""
    token = _IS_WATCHING.set(False)
    try:
        yield
    finally:
        _IS_WATCHING.reset(token)


class EnergyWatch:
    """A hook for the messages of a `data_plate`, which has its energies `watched`.

    The host is running the model, so its operations can't be followed. A factor counts as an energy
    if it comes after layers of known families, of which one is observed if there are rows. Beside
    free sites alone, it may be a likelihood that was written out by hand.
    """

    def __init__(self, host: Host, has_rows: bool) -> None:
        self._host, self._has_rows = host, has_rows
        self._sites: list[Message] = []
        self._has_latent_factor = False

    def __call__(self, message: Message) -> None:
        host = self._host
        if message["type"] != "sample" or not host.is_site(message):
            return
        if type(message["fn"]) is not host.dist.Unit:
            self._sites.append(message)
            return
        if not (_IS_WATCHING.get() and self._sites):
            return
        # A gradient may be meant for a free site that is continuous, and not for a weight.
        is_weight = all(x["is_observed"] or x["fn"].support.is_discrete for x in self._sites)
        infos = [host.describe(x, {}) for x in self._sites]
        has_data = not self._has_rows or any(x["is_observed"] for x in self._sites)
        is_energy = has_data and all(x.declared or x.coupled for x in infos)
        self._has_latent_factor |= not (is_energy and is_weight)
        if not is_energy:
            return
        unit, what = message["fn"], f"factor {message['name']!r}"
        found = watched(host, what, unit.log_factor if is_weight and self._has_rows else None)
        unit.log_factor = unit.log_factor if found is None else found

    def finish(self) -> None:
        """Once the plate has closed, look into any factor that the messages left in doubt."""
        if not self._has_latent_factor or (running := self._host.running_elbo()) is None:
            return
        names: list[str] = []
        with suppress(Exception):  # the host runs models that ebmppl can't read
            if (function := getattr(running[0], "__func__", running[0])) not in _SEEN:
                _SEEN.add(function)
                names = _learned_energies(self._host, *running)
        if names:
            warn(
                f"The factor {quoted(names)} is an energy of the model's sites, and has weights "
                "that are being learned. The host's own ELBO leaves out log Z, which depends on "
                "them, so they run away unless you have normalized it yourself. Give your guide to "
                "ebm.fit, or use ebm.PersistentCD(ebm.Langevin(model), num_steps=20) as the loss."
            )


def _learned_energies(host: Host, model: Model, call: Call) -> list[str]:
    """The factors that depend on sites and on params, and on no data that a site doesn't observe.

    One that does may be a likelihood that was written out by hand.
    """
    with host.hidden(), host.watching_state() as watch:
        try:
            trace = ModelReader(host, model, has_data=True).trace_call(call)
            uses = find_uses(trace, has_data=True)
            covariates = uses.argument_tags - uses.layer_tags.keys()
            factors = [x for x in trace.sites.values() if x.info.is_factor and not x.coupling]
            names = [
                x.name
                for x in factors
                if uses.behind(x) and not uses.flows[f"distribution {x.name}"] & covariates
            ]
            values = {name: x.value for name, x in trace.sites.items() if not x.info.is_factor}
            learned = {name: x.value for name, x in trace.params.items() if not x.is_frozen}

            def terms(leaves: dict[str, Array]) -> dict[str, list[Array]]:
                own = iter(leaves[str(i)] for i in range(len(leaves)))
                params = trace.values_of_params | tree_map(lambda _: next(own), learned)
                with host.isolated(0), host.unvalidated():
                    sites = trace.again(trace.args, trace.kwargs, params, values).sites
                return {name: [sites[name].distribution.log_factor] for name in names}

            leaves = {str(i): host.ops.asarray(x) for i, x in enumerate(tree_leaves(learned))}
            return [name for name, tags in host.dependencies(terms, leaves).items() if tags]
        finally:
            watch.undo()
