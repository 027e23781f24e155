"""The JAX implementation of `Backend`."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from ebmppl.arrays import cells
from ebmppl.arrays.base import Array, F, RawKey, Shape, T
from ebmppl.arrays.jax_callbacks import in_numpy as in_numpy
from ebmppl.arrays.jax_callbacks import on_host as on_host
from ebmppl.arrays.jax_devices import averaged as averaged
from ebmppl.arrays.jax_devices import device_of as device_of
from ebmppl.arrays.jax_devices import exchange as exchange
from ebmppl.arrays.jax_devices import fork as fork
from ebmppl.arrays.jax_devices import is_on_the_cpu
from ebmppl.arrays.jax_devices import jit_together as jit_together
from ebmppl.arrays.jax_devices import on_device as on_device
from ebmppl.arrays.jax_devices import placed as placed
from ebmppl.arrays.jax_devices import precisely as precisely
from ebmppl.arrays.jax_devices import rank_and_size as rank_and_size
from ebmppl.arrays.jax_devices import thread_settings as thread_settings
from ebmppl.arrays.jax_devices import working_device as working_device
from ebmppl.arrays.jax_programs import jit_shared as jit_shared
from ebmppl.arrays.threefry import threefry
from ebmppl.arrays.tree import on_array_tree
from ebmppl.arrays.xla_guard import avoid_wrong_sums

xp: Any = jnp
HAS_GLOBAL_GENERATOR, COMPILES_LOOPS = False, True

_BLOCK = 10
avoid_wrong_sums()
on_array_tree(jax.tree_util.register_dataclass)


def asarray(x: Any, like: Array = None) -> Array:
    dtype = None if like is None else like.dtype
    if isinstance(x, jax.Array) and (like is None or (x.dtype == dtype and not x.weak_type)):
        return x  # jnp.asarray takes longer to see this than a small operation takes
    return jnp.asarray(x, dtype=dtype)


def to_numpy(x: Array) -> np.ndarray:
    return np.asarray(x)


def exactly(x: np.ndarray) -> Array:
    return jnp.asarray(x)


def saved(tree: Any) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def restored(like: T, saved: list[Any]) -> T:
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure,
        [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if _is_key(old) else x
            for old, x in zip(leaves, saved, strict=True)
        ],
    )


def _is_key(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def is_concrete(x: Array) -> bool:
    return not isinstance(x, jax.core.Tracer)


def is_within_reach(x: Array) -> bool:
    return is_on_the_cpu() and not (is_concrete(x) and {d.platform for d in x.devices()} - {"cpu"})


def key(seed: Any) -> RawKey:
    if seed is None or isinstance(seed, int):
        return placed(jax.random.key(seed or 0))
    if isinstance(seed, jax.Array):
        if seed.dtype == jnp.uint32 and seed.ndim == 1:
            return placed(jax.random.wrap_key_data(seed))
        if _is_key(seed) and seed.ndim == 0:
            return placed(seed)
    raise TypeError(f"seed must be an integer, one JAX key or None, but it is {seed!r:.60}.")


def split(key: RawKey, num: int = 2) -> tuple[RawKey, ...]:
    if is_concrete(key) or not _is_fusable(key):
        return tuple(jax.random.split(key, num))
    return tuple(jax.random.wrap_key_data(jnp.stack(_random_words(key, (num,)), axis=-1)))


def numpy_generator(key: RawKey) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def seeds(key: RawKey, count: int) -> tuple[RawKey, np.ndarray]:
    key, words = _seeds(key, count, max(256, 1 << count.bit_length()))
    return key, np.array(words)[:count]


@functools.partial(jax.jit, static_argnums=2)
def _seeds(key: RawKey, count: Any, length: int) -> tuple[RawKey, Array]:
    def draw(key: RawKey) -> tuple[RawKey, Array]:
        key, own = split(key)
        return key, jax.random.key_data(own)[:2]

    return scan(draw, key, length, count)


def _cells(key: RawKey, shape: Shape) -> Array:
    """Draw random `cells`, with the unrolled Threefry where that is faster."""
    if math.prod(shape) >= 2**32 or not _is_fusable(key):
        words = jax.random.bits(key, shape, jnp.uint32)
    else:
        high, low = _random_words(key, shape)
        words = high ^ low
    return (words >> (32 - cells.BITS)).astype(jnp.int32)


def _is_fusable(key: RawKey) -> bool:
    """Whether the unrolled Threefry is faster than JAX's own here, and gives the same bits."""
    is_default = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    return is_default and jax.default_backend() == "cpu"


@functools.partial(jax.jit, static_argnums=1)  # so that it is traced and lowered once a shape
def _random_words(key: RawKey, shape: Shape) -> tuple[Array, Array]:
    """Two arrays of random uint32 words, each of `shape`."""
    # With a split and a draw from its key fused into one kernel, LLVM can fail to finish compiling.
    words = materialized(jax.random.key_data(key))
    counter = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return threefry((words[0], words[1]), (jnp.zeros_like(counter), counter))


def uniform(key: RawKey, shape: Shape, like: Array) -> Array:
    if like.dtype == jnp.float32:
        return _uniform(key, shape)
    half_step = jnp.finfo(like.dtype).eps / 2  # moves the grid off 0, so that p = 0 never fires
    return jax.random.uniform(key, shape, like.dtype) + half_step


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _uniform(key: RawKey, shape: Shape) -> Array:
    return cells.uniform(jnp, _cells(key, shape))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _exponential(key: RawKey, shape: Shape) -> Array:
    return -jnp.log1p(-cells.complement(jnp, _cells(key, shape)))


def exponential(key: RawKey, shape: Shape, like: Array) -> Array:
    if like.dtype == jnp.float32:
        return _exponential(key, shape)
    return -jnp.log(uniform(key, shape, like))


def normal(key: RawKey, shape: Shape, like: Array) -> Array:
    return jax.random.normal(key, shape, like.dtype)


def poisson(key: RawKey, rate: Array) -> Array:
    return jax.random.poisson(key, lax.stop_gradient(rate)).astype(rate.dtype)


def binomial(key: RawKey, count: int, probs: Array) -> Array:
    return jax.random.binomial(key, count, lax.stop_gradient(probs), dtype=probs.dtype)


def gamma(key: RawKey, concentration: Array) -> Array:
    """Draw Gamma variates of rate 1 by the method of Marsaglia and Tsang (2000).

    The whole array is drawn at once, where JAX's own function takes a draw at a time.
    """
    (key, boost_key), shape = split(key), concentration.shape
    is_small = concentration < 1
    d = concentration + is_small - 1 / 3

    def propose(carry: tuple[RawKey, Array]) -> tuple[RawKey, Array]:
        key, normal_key, uniform_key = split(carry[0], 3)
        z = normal(normal_key, shape, d)
        cube = (1 + z * lax.rsqrt(9 * d)) ** 3
        bound = 0.5 * z * z + d * (1 - cube + jnp.log(cube))
        is_taken = (carry[1] < 0) & (jnp.log(uniform(uniform_key, shape, d)) < bound)
        return key, jnp.where(is_taken, d * cube, carry[1])

    pending = jnp.where((concentration > 0) & jnp.isfinite(d), -1.0, jnp.nan).astype(d.dtype)
    draws = lax.while_loop(lambda carry: (carry[1] < 0).any(), propose, (key, pending))[1]
    return jnp.where(is_small, draws * uniform(boost_key, shape, d) ** (1 / concentration), draws)


@functools.partial(jax.jit, static_argnames="shape", inline=True)
def _bernoulli(key: RawKey, logits: Array, shape: Shape) -> Array:
    return cells.bernoulli(jnp, jax.nn.sigmoid, _cells(key, shape), jnp.broadcast_to(logits, shape))


def bernoulli(key: RawKey, logits: Array, shape: Shape) -> Array:
    if logits.dtype == jnp.float32:
        return _bernoulli(key, logits, shape)
    probs = jnp.broadcast_to(jax.nn.sigmoid(logits), shape)
    return (uniform(key, shape, logits) < probs).astype(logits.dtype)


def affine(x: Array, matrix: Array, bias: Array) -> Array:
    return x @ matrix + bias


def sparse_product(x: Array, matrix: Array, transposed: bool) -> None:
    """Offer no shortcut, since compiled code can't count the zeros in `x`."""


def symmetric_blocks(blocks: Array, count: int) -> Array:
    """Scatter the blocks, so that the gradient is one gather, with no copy of the whole matrix."""
    (i, j), size = np.triu_indices(count, 1), blocks.shape[-1]
    grid = jnp.zeros((count, size, count, size), blocks.dtype)
    grid = grid.at[i, :, j].add(blocks, unique_indices=True, mode="promise_in_bounds")
    grid = grid.at[j, :, i].add(blocks.mT, unique_indices=True, mode="promise_in_bounds")
    return grid.reshape((count * size, count * size))


def convolve(x: Array, filters: Array, stride: int, transposed: bool) -> Array:
    if not transposed:
        return lax.conv_general_dilated(x, filters, (stride, stride), "VALID")
    padding = [(side - 1, side - 1) for side in filters.shape[2:]]
    adjoint = filters[..., ::-1, ::-1].swapaxes(0, 1)
    return lax.conv_general_dilated(x, adjoint, (1, 1), padding, (stride, stride))


def take(x: Array, index: Any, axis: int = -1) -> Array:
    place = (..., index) if axis == -1 else (*(slice(None),) * axis, index)
    return x.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def moveaxis(x: Array, source: int, destination: int) -> Array:
    return jnp.moveaxis(x, source, destination)


def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


def softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


def lgamma(x: Array) -> Array:
    return lax.lgamma(x)


def erfc(x: Array) -> Array:
    return lax.erfc(x)


def ndtri(p: Array) -> Array:
    return special.ndtri(p)


def soft_threshold(x: Array, width: Array) -> Array:
    return x - jnp.clip(x, -width, width)


def logsumexp(x: Array, axis: int) -> Array:
    return jax.nn.logsumexp(x, axis=axis)


def cholesky(matrix: Array) -> Array:
    return jnp.linalg.cholesky(matrix)


def invert_lower(matrix: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True)


def loop(count: Any, body: Callable[[Any, T], T], carry: T) -> T:
    """A GPU has the host wait at each test of a traced count, so there it tests once in a block."""
    if not isinstance(count, jax.core.Tracer) or is_on_the_cpu():
        return lax.fori_loop(0, count, body, carry)
    once = jax.jit(body)  # so that it is traced once

    def block(b: Array, carry: T) -> T:
        return lax.fori_loop(0, _BLOCK, lambda i, x: once(b * _BLOCK + i, x), carry)

    carry = lax.fori_loop(0, count // _BLOCK, block, carry)
    return lax.fori_loop(count - count % _BLOCK, count, once, carry)


def loop_while(goes_on: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    return lax.while_loop(goes_on, body, carry)


def scan(
    body: Callable[[T], tuple[T, Any]], carry: T, length: int, count: Any = None
) -> tuple[T, Any]:
    if count is None:
        return lax.scan(lambda carry, _: body(carry), carry, length=length)
    once = jax.jit(body)  # so that it is traced once, for its shapes and for the loop
    stack = jax.tree.map(
        lambda x: jnp.zeros((length, *x.shape), x.dtype), once.eval_shape(carry)[1]
    )

    def step(i: Array, both: tuple[T, Any]) -> tuple[T, Any]:
        carry, output = once(both[0])
        put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return carry, jax.tree.map(put, both[1], output)

    return loop(count, step, (carry, stack))


def grad(fn: Callable[[T], Array], at: T) -> T:
    return value_and_grad(fn, at)[1]


def value_and_grad(fn: Callable[[T], Array], at: T) -> tuple[Array, T]:
    value, pull_back = jax.vjp(fn, at)
    return value, pull_back(jnp.ones_like(value))[0]


differentiable_grad = grad


def vmap(fn: F) -> F:
    return jax.vmap(fn)


def each(fn: Callable[[RawKey, Any], T], key: RawKey, tree: Any) -> T:
    return jax.vmap(fn)(jax.random.split(key, len(jax.tree.leaves(tree)[0])), tree)


def fingerprint(fn: Callable[..., Any], *args: Any) -> Hashable:
    """Hash the lowered program, whose text holds every constant that `fn` has closed over."""
    text = jax.jit(fn, keep_unused=True).lower(*args).as_text()
    return hashlib.sha256(text.encode()).digest(), jax.tree.structure(args)


def materialized(x: Array) -> Array:
    return lax.optimization_barrier(x)


def stop_gradient(x: Array) -> Array:
    return x if is_array(x) and is_concrete(x) else lax.stop_gradient(x)


def checkpoint(fn: F) -> F:
    return jax.checkpoint(fn, prevent_cse=False)  # type: ignore[return-value]


def jit(fn: F, static: tuple[str, ...] = ()) -> F:
    return jax.jit(fn, static_argnames=static)  # type: ignore[return-value]


def replayed(fn: F) -> F:
    return fn  # the loop around it is compiled whole


def repeated(key: RawKey, fn: Callable[[Any, Any], T], fixed: Any) -> Callable[[Any], T]:
    return functools.partial(fn, fixed)


def computation(fn: Callable[..., Any], *args: Any) -> Any:
    return fingerprint(lambda *x: fn(*x), *args)  # or JAX would give an earlier trace of it


def run_captured(fn: Callable[..., T], key: RawKey, *args: Any) -> T:
    return fn(key, *args)  # the loop around it is compiled whole
