"""What ebmppl needs from Pyro and torch that they don't make public."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ebmppl.internals.call_stack import running

VALIDATION_CHECK = "_is_all_true"
"""The name of the tensor method with which a distribution tests its arguments."""
VALUE_READERS = "_local_scalar_dense", "_nnz"
"""The names of the private functions that give a Python number from a tensor's values."""


def mask_of(masked: Any) -> Any:
    """The mask of a `MaskedDistribution`."""
    return masked._mask


def is_left_by_do(message: Any) -> bool:
    """Whether a message is the unused copy of a site that `do` leaves behind."""
    return "_intervener_id" in message


def is_deterministic(message: Any) -> bool:
    """Whether a sample message comes from `pyro.deterministic`."""
    return "_deterministic" in message["infer"]


def has_logits(distribution: Any) -> bool:
    """Whether a distribution holds logits already, and needn't compute them from `probs`."""
    return "logits" in vars(getattr(distribution, "_categorical", distribution))


def with_batch_shape(distribution: Any, batch_shape: Any) -> Any:
    """A shallow copy of a distribution, which claims another batch shape."""
    expanded = copy.copy(distribution)
    expanded._batch_shape = batch_shape
    return expanded


def handler_stacks() -> tuple[list[Any], ...]:
    """The lists of the handlers in force, and of the plates' dimensions."""
    from pyro.poutine import runtime

    return runtime._PYRO_STACK, runtime._DIM_ALLOCATOR._stack


def store_contents() -> tuple[dict[str, Any], dict[str, Any]]:
    """The param store's unconstrained values and its constraints, by name.

    The public `get_state` would cut the links by which `SVI` finds its leaves.
    """
    import pyro

    store = pyro.get_param_store()
    return store._params, store._constraints


def validation_flags() -> list[tuple[Any, str]]:
    """The owner and the name of each flag that `enable_validation` sets."""
    import pyro
    import torch

    modules = pyro.distributions.util, pyro.infer.util, pyro.poutine.util
    own = [(module, "_VALIDATION_ENABLED") for module in modules]
    return [*own, (torch.distributions.Distribution, "_validate_args")]


def modes() -> Callable[[], None]:
    """A function that ends every mode and map of torch's that this thread enters from now on."""
    import torch

    core, maps = torch._C, torch._C._functorch
    stacks = [
        (maps.get_dynamic_layer_stack_depth, maps.pop_dynamic_layer_stack),
        (core._len_torch_dispatch_stack, lambda: core._pop_torch_dispatch_stack(None)),
        (core._len_torch_function_stack, core._pop_torch_function_stack),
    ]
    depths = [length() for length, _ in stacks]

    def undo() -> None:
        for (length, pop), depth in zip(stacks, depths, strict=True):
            for _ in range(length() - depth):
                pop()

    return undo


def running_operations(
    run: Callable[[Any, Any, dict[str, Any]], Any],
) -> AbstractContextManager[Any]:
    """A mode in which `run(operation, args, kwargs)` does each elementary operation of torch's."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Runner(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or else the compiler is imported, which takes seconds

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(func, args, kwargs or {})

    return Runner()


def unwatched() -> AbstractContextManager[Any]:
    """A context whose operations no such mode sees, and no tracer."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def unwatched_functions() -> AbstractContextManager[Any]:
    """A context whose calls no `TorchFunctionMode` sees."""
    import torch

    return torch._C.DisableTorchFunction()


def is_under_svi() -> bool:
    """Whether `SVI` is on the call stack. No handler marks its `evaluate_loss`."""
    from pyro.infer import SVI

    return running(SVI.step, SVI.evaluate_loss) is not None


def kernel_for_workers() -> Any:
    """The kernel for which this thread's `MCMC` is starting worker processes, or None."""
    from pyro.infer.mcmc.api import _MultiSampler

    frame = running(_MultiSampler.run)
    return None if frame is None else frame.f_locals["self"].kernel


def call_of(mcmc: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments in the last run of an `MCMC`."""
    return mcmc._args, mcmc._kwargs


def chain_diagnostics(mcmc: Any) -> list[dict[str, Any]] | None:
    """What the kernel reported for each chain, or None before any run.

    The public `diagnostics` would first take an ESS of every unit.
    """
    return None if mcmc._samples is None else mcmc._diagnostics


def version_of(tensor: Any) -> int:
    """A count that rises whenever a tensor is written in place."""
    return 0 if tensor.is_inference() else tensor._version  # which can't be written in a call


def standard_gamma(concentration: Any, generator: Any) -> Any:
    """Gamma draws of rate 1. The public distribution takes no generator."""
    import torch

    return torch._standard_gamma(concentration, generator=generator)


def copy_all(into: list[Any], tensors: list[Any]) -> None:
    """Copy several tensors in one launch."""
    import torch

    if into:
        torch._foreach_copy_(into, tensors)


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base


def is_transformed(tensor: Any) -> bool:
    """Whether `vmap` or another of torch's function transforms has wrapped a tensor."""
    import torch

    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def constant_in(tensor: Any) -> Any:
    """The plain tensor in any wrappers, or None if it is mapped over or needs a gradient.

    `torch.func.vjp` wraps every tensor that is made under it, even a constant.
    """
    import torch

    while torch._C._functorch.is_gradtrackingtensor(tensor) and not tensor.requires_grad:
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return None if tensor.requires_grad or is_transformed(tensor) else tensor


def untransformed() -> AbstractContextManager[Any]:
    """A context in which torch's function transforms wrap nothing new."""
    import torch

    return torch._C._DisableFuncTorch()


def written_by(operation: Any, args: Any) -> list[Any]:
    """The positional arguments that an elementary operation of torch's writes to."""
    if not operation._schema.is_mutable:
        return []
    pairs = zip(operation._schema.arguments, args, strict=False)
    return [x for formal, x in pairs if formal.alias_info and formal.alias_info.is_write]
