"""Kernels as a caller meets them: bound to a model. Each host adds its `MCMCKernel` interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ebmppl.arrays import Key, Shape
from ebmppl.density.target import Values
from ebmppl.errors import quoted
from ebmppl.kernels import block_gibbs
from ebmppl.kernels.base import Kernel, compiled_start
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.binding import check_model
from ebmppl.ppl.checks import check_values
from ebmppl.ppl.data import as_numpy
from ebmppl.ppl.host import Host, Message, Model
from ebmppl.ppl.reader import Reader


class Sampler:
    """A Markov kernel, and the model whose free sites it samples."""

    host: ClassVar[Host]

    def __init__(self, model: Model, kernel: Kernel) -> None:
        check_model(model)
        self._model, self._kernel = model, kernel

    @property
    def model(self) -> Model:
        """The model as ArviZ's converters should see it: with its free sites only.

        They would export each factor and observed site as a pointwise log-likelihood, which
        without log Z it is not, and `loo` would then be silently meaningless.
        """
        return self._free_sites

    def _free_sites(self, *args: Any, **kwargs: Any) -> Any:
        def hide_observed(message: Message) -> None:
            if message["type"] == "sample" and message["is_observed"]:
                message["stop"] = True

        with self.host.intercept(hide_observed, lambda message: None):
            self._reader().record((args, kwargs))

    def _reader(self) -> Reader:
        return Reader(self.host, self._model, has_data=False)

    def _start(
        self, key: Key, declaration: Declaration, chains: Shape, init_values: Any | None
    ) -> Any:
        """The first state of chains with the leading shape `chains`."""
        batch_shape = (*chains, *declaration.rows)
        given = {} if init_values is None else _checked(init_values, declaration, batch_shape)
        return compiled_start(key, declaration.target, self._kernel, batch_shape, given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self._model, '__name__', self._model)})"


class BlockGibbs(Sampler):
    """Block Gibbs sampling: each sweep redraws every free layer from its exact conditional.

    A layer x with the bias b and neighbours y is drawn from its own family under the field
    b + Σ weight · y (Smolensky 1986; Geman and Geman 1984). Clamped sites stay fixed, so the same
    kernel samples the joint or a posterior. It is a kernel of the host's `MCMC`, of `run_chains`,
    and of the contrastive objectives.

    Args:
        model: a model function whose free sites are all conjugate; `explain` shows which are.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model, block_gibbs.BlockGibbs())


def check_sampler(host: Host, kernel: Any) -> None:
    if not isinstance(kernel, Sampler):
        raise TypeError(
            f"kernel must be an ebmppl kernel, such as ebm.BlockGibbs(model), but it is "
            f"{kernel!r:.80}."
        )
    if kernel.host.name != host.name:
        raise TypeError(
            f"This kernel comes from ebmppl.{kernel.host.name}, but it was given to "
            f"ebmppl.{host.name}. Use one of them throughout."
        )


def check_free_sites(option: str, names: Any, declaration: Declaration) -> None:
    if unknown := [name for name in names if name not in declaration.target.names]:
        raise ValueError(
            f"{option} names {quoted(unknown)}, but the model's free sites are "
            f"{quoted(declaration.target.names)}. Choose among those."
        )


def _checked(init_values: Any, declaration: Declaration, batch_shape: Shape) -> Values:
    """A caller's starting values, flat."""
    if not isinstance(init_values, Mapping):
        raise TypeError(
            f"The initial values must be a dict by site name, not a {type(init_values).__name__}."
        )
    check_free_sites("The dict of initial values", init_values, declaration)
    target, values = declaration.target, {}
    for name, x in init_values.items():
        layer = target[name]
        if target.ops.is_concrete(x):
            x = as_numpy(x, f"The initial values of {name!r}")
        allowed = dict.fromkeys(
            [(*batch_shape, *layer.shape), (*declaration.rows, *layer.shape), layer.shape]
        )
        if tuple(x.shape) not in allowed:
            raise ValueError(
                f"The initial values of {name!r} have the shape {tuple(x.shape)}, but they need "
                f"one of {list(allowed)}: a value for each chain, or one for all."
            )
        if isinstance(x, np.ndarray):
            check_values(name, layer.family, x)
        values[name] = layer.flattened(target.ops.asarray(x, target.offset))
    return values
