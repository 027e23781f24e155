"""The torch implementation of `Backend`.

A key is a stateful generator, so splitting hands out the same one.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Hashable
from typing import Any, cast

import array_api_compat.torch
import numpy as np
import torch
import torch.utils.checkpoint

from ebmppl.arrays import torch_graphs
from ebmppl.arrays.base import Array, F, RawKey, Shape, T
from ebmppl.arrays.torch_callbacks import in_numpy as in_numpy
from ebmppl.arrays.torch_devices import device_of as device_of
from ebmppl.arrays.torch_devices import on_device as on_device
from ebmppl.arrays.torch_devices import placed as placed
from ebmppl.arrays.torch_devices import working_device as working_device
from ebmppl.arrays.torch_processes import averaged as averaged
from ebmppl.arrays.torch_processes import exchange as exchange
from ebmppl.arrays.torch_processes import jit_together as jit_together
from ebmppl.arrays.torch_processes import rank_and_size as rank_and_size
from ebmppl.arrays.torch_random import IS_MAPPED
from ebmppl.arrays.torch_random import bernoulli as bernoulli
from ebmppl.arrays.torch_random import exponential as exponential
from ebmppl.arrays.torch_random import uniform as uniform
from ebmppl.arrays.torch_recording import IS_RECORDING
from ebmppl.arrays.torch_recording import computation as computation
from ebmppl.arrays.torch_recording import replayed as replayed
from ebmppl.arrays.torch_replay import repeated as repeated
from ebmppl.arrays.torch_settings import precisely as precisely
from ebmppl.arrays.torch_settings import thread_settings as thread_settings
from ebmppl.arrays.torch_tracing import IS_TRACING
from ebmppl.arrays.torch_wide import sparse_product as sparse_product
from ebmppl.arrays.torch_wide import symmetric_blocks as symmetric_blocks
from ebmppl.arrays.tree import tree_leaves, tree_map
from ebmppl.arrays.turns import Turn
from ebmppl.internals import of_pyro

xp: Any = array_api_compat.torch
HAS_GLOBAL_GENERATOR, COMPILES_LOOPS = True, False


class _Key(torch.Generator):
    """A generator that a caller's `preprocess` can use, with a faster one seeded from it."""

    @functools.cached_property
    def bulk_source(self) -> np.random.BitGenerator:
        return numpy_generator(self).bit_generator

    @functools.cached_property
    def bodies(self) -> torch_graphs.Bodies:
        """A graph draws from one key, and is dropped with it."""
        return torch_graphs.Bodies()

    @functools.cached_property
    def programs(self) -> dict[Hashable, Any]:
        """The functions that `repeated` has recorded for loops that draw from this key."""
        return {}

    def saved(self) -> dict[str, Any]:
        bulk = self.bulk_source.state if "bulk_source" in vars(self) else None
        return {"torch": self.get_state().numpy(), "bulk": bulk}

    def restored(self, saved: dict[str, Any]) -> _Key:
        if saved["bulk"] is None:
            vars(self).pop("bulk_source", None)
        else:
            self.bulk_source.state = saved["bulk"]
        if len(saved["torch"]) == len(self.get_state()):
            self.set_state(torch.tensor(saved["torch"], device="cpu"))
        else:  # another kind of device has another generator, so the stream can only branch
            self.manual_seed(zlib.crc32(saved["torch"].tobytes()))
        return self


def asarray(x: Any, like: Array = None) -> Array:
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        dtype = torch.get_default_dtype() if x.dtype.kind == "f" and like is None else None
        x = torch.as_tensor(np.require(x, requirements=["C", "W"]), dtype=dtype)
    return x if like is None else x.to(like)


def to_numpy(x: Array) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def exactly(x: np.ndarray) -> Array:
    return torch.tensor(x)


def saved(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(lambda x: leaves.append(x.saved() if isinstance(x, _Key) else x), tree, sort=True)
    return leaves


def restored(like: T, saved: list[Any]) -> T:
    """Rebuild a tree from its `saved` leaves.

    A key is set in place, since every split of it is the same object.
    """
    leaves = iter(saved)
    return tree_map(
        lambda x: x.restored(next(leaves)) if isinstance(x, _Key) else next(leaves), like, sort=True
    )


def is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def is_concrete(x: Array) -> bool:
    return not (IS_TRACING.get() or IS_RECORDING.get())


def is_within_reach(x: Array) -> bool:
    return x.is_cpu and not (IS_TRACING.get() or IS_MAPPED.get())


def on_host(fn: Callable[..., T], like: T, *args: Any) -> T:
    return tree_map(asarray, fn(*tree_map(to_numpy, args)), like)


def key(seed: Any) -> RawKey:
    if isinstance(seed, _Key) and seed.device == torch.get_default_device():
        return seed
    if seed is None or isinstance(seed, torch.Generator):
        device = "cpu" if seed is None else seed.device
        with Turn():  # in another thread's, the global generator may have a fixed seed
            seed = int(torch.randint(2**62, (), generator=seed, device=device))
    if not isinstance(seed, int):
        raise TypeError(
            f"seed must be an integer, a torch.Generator or None, but it is {seed!r:.60}."
        )
    return _Key(torch.get_default_device()).manual_seed(seed)


def split(key: RawKey, num: int = 2) -> tuple[RawKey, ...]:
    return (key,) * num


def fork(shared: RawKey, rank: int) -> RawKey:
    """Derive a key for the process of this `rank` from a shared key.

    torch keeps only 32 bits of a seed, so the ranks are added to one seed, and can't collide.
    """
    return key((int(numpy_generator(shared).integers(2**32)) + rank) % 2**32)


def numpy_generator(key: RawKey) -> np.random.Generator:
    seed = torch.randint(2**62, (2,), generator=key, device=key.device).tolist()
    return np.random.Generator(np.random.SFC64(seed))


def seeds(key: RawKey, count: int) -> tuple[RawKey, np.ndarray]:
    words = torch.randint(2**32, (count, 2), generator=key, device=key.device)
    return key, to_numpy(words).astype(np.uint32)


def normal(key: RawKey, shape: Shape, like: Array) -> Array:
    return torch.randn(shape, generator=key, dtype=like.dtype, device=key.device).to(like.device)


def poisson(key: RawKey, rate: Array) -> Array:
    return torch.poisson(rate.detach().to(key.device), key).to(rate)


def binomial(key: RawKey, count: int, probs: Array) -> Array:
    there = probs.detach().to(key.device)
    return torch.binomial(torch.full_like(there, count), there, key).to(probs)


def gamma(key: RawKey, concentration: Array) -> Array:
    return of_pyro.standard_gamma(concentration.to(key.device), key).to(concentration)


def affine(x: Array, matrix: Array, bias: Array) -> Array:
    is_fusable = (x.ndim, matrix.ndim, bias.ndim) == (2, 2, 1)
    return torch.addmm(bias, x, matrix) if is_fusable else x @ matrix + bias


def convolve(x: Array, filters: Array, stride: int, transposed: bool) -> Array:
    if transposed:
        return torch.nn.functional.conv_transpose2d(x, filters, stride=stride)
    return torch.nn.functional.conv2d(x, filters, stride=stride)


def take(x: Array, index: Any, axis: int = -1) -> Array:
    index = torch.as_tensor(index, device=x.device)
    if axis == -1:  # along the last axis, gather is several times as fast as index_select
        flat = torch.gather(x, -1, index.reshape(-1).expand(*x.shape[:-1], -1))
        return flat.reshape((*x.shape[:-1], *index.shape))
    flat = x.index_select(axis, index.reshape(-1))
    return flat.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def sigmoid(x: Array) -> Array:
    return torch.sigmoid(x)


def softplus(x: Array) -> Array:
    return torch.nn.functional.softplus(x, threshold=40)  # the default of 20 is coarse for float64


def lgamma(x: Array) -> Array:
    return torch.lgamma(x)


def erfc(x: Array) -> Array:
    return torch.erfc(x)


def ndtri(p: Array) -> Array:
    return torch.special.ndtri(p)


def soft_threshold(x: Array, width: Array) -> Array:
    return x - torch.clamp(x, -width, width)


def logsumexp(x: Array, axis: int) -> Array:
    return torch.logsumexp(x, axis)


def cholesky(matrix: Array) -> Array:
    factor, failure = torch.linalg.cholesky_ex(matrix)
    return torch.where(failure[..., None, None] == 0, factor, math.nan)


def invert_lower(matrix: Array) -> Array:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(matrix, identity, upper=False)


def loop(count: Any, body: Callable[[Any, T], T], carry: T) -> T:
    for i in range(count):
        carry = body(i, carry)
    return carry


def loop_while(goes_on: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    while goes_on(carry):
        carry = body(carry)
    return carry


def scan(
    body: Callable[[T], tuple[T, Any]], carry: T, length: int, count: Any = None
) -> tuple[T, Any]:
    if count is not None:
        carry, length = loop(count - length, lambda _, x: body(x)[0], carry), min(count, length)
    outputs = []
    for _ in range(length):
        carry, output = body(carry)
        outputs.append(output)
    return carry, tree_map(lambda *steps: torch.stack(steps), *outputs)


def grad(fn: Callable[[T], Array], at: T) -> T:
    return value_and_grad(fn, at)[1]


def value_and_grad(fn: Callable[[T], Array], at: T) -> tuple[Array, T]:
    if IS_MAPPED.get():
        value, pull_back = torch.func.vjp(fn, at)[:2]
        return value, pull_back(torch.ones_like(value))[0]
    at = tree_map(lambda x: x.detach().requires_grad_(), at)
    with torch.enable_grad():
        value = fn(at)
        if not value.requires_grad:
            return value, tree_map(torch.zeros_like, at)
        gradients = iter(torch.autograd.grad(value.sum(), tree_leaves(at), materialize_grads=True))
    return value.detach(), tree_map(lambda _: next(gradients).detach(), at)


def differentiable_grad(fn: Callable[[T], Array], at: T) -> T:
    at = tree_map(lambda x: x if x.requires_grad else x.detach().requires_grad_(), at)
    with torch.enable_grad():
        total = fn(at).sum()
        if not total.requires_grad:
            return tree_map(torch.zeros_like, at)
        leaves = tree_leaves(at)
        gradients = iter(
            torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        )
    return tree_map(lambda _: next(gradients), at)


def each(fn: Callable[[RawKey, Any], T], key: RawKey, tree: Any) -> T:
    """Map `fn(key, part)` over the first axis of `tree`, with independent random numbers.

    torch can't see into our trees, so only their leaves pass through its map.
    """
    outline: list[Any] = []

    def on_leaves(*leaves: Array) -> list[Array]:
        parts = iter(leaves)
        outline.append(fn(key, tree_map(lambda _: next(parts), tree)))
        return tree_leaves(outline[0])

    token = IS_MAPPED.set(True)
    try:
        with torch.no_grad():
            results = iter(torch.vmap(on_leaves, randomness="different")(*tree_leaves(tree)))
    finally:
        IS_MAPPED.reset(token)
    return tree_map(lambda _: next(results), outline[0])


def moveaxis(x: Array, source: int, destination: int) -> Array:
    return x.movedim(source, destination)  # its alias in the array API can't be mapped over


def vmap(fn: F) -> F:
    return cast(F, torch.vmap(fn, randomness="same"))  # a param's initial value may be random


def fingerprint(fn: Callable[..., Any], *args: Any) -> Hashable:
    return object()  # nothing is compiled


def materialized(x: Array) -> Array:
    return x


def stop_gradient(x: Array) -> Array:
    return x.detach()


def checkpoint(fn: F) -> F:
    def call(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(
            fn, *args, use_reentrant=False, preserve_rng_state=False
        )

    return cast(F, call) if torch.is_grad_enabled() and not IS_MAPPED.get() else fn


def jit(fn: F, static: tuple[str, ...] = ()) -> F:
    return fn


def jit_shared(fn: F) -> F:
    return fn


def run_captured(fn: Callable[..., T], key: RawKey, *args: Any) -> T:
    return fn(key, *args) if IS_MAPPED.get() else torch_graphs.run_captured(fn, key, *args)
