"""The `Backend` protocol, and the functions that choose a backend by array type."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NewType, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from ebmppl.arrays.tree import tree_leaves, tree_map

Array: TypeAlias = Any
"""A `jax.Array` or a `torch.Tensor`."""
Key = NewType("Key", object)
"""A JAX key or a `torch.Generator`. Only a backend looks inside one."""

RawKey: TypeAlias = Any
"""A `Key` as a backend sees it."""
Shape: TypeAlias = tuple[int, ...]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Shortcut(Protocol):
    """A faster way to multiply some states by a matrix."""

    def __call__(self, x: Array, matrix: Array, transposed: bool) -> Array | None:
        """Return x @ matrix, or x @ matrix.T.

        The result is None if the shortcut wouldn't pay.
        """


class Backend(Protocol):
    """The array functions of one host: the array API namespace `xp`, and what that standard lacks.

    Wherever there is a `like`, the result takes its dtype and device.
    """

    xp: Any
    HAS_GLOBAL_GENERATOR: bool
    """Whether `key(None)` is another key at each call."""
    COMPILES_LOOPS: bool
    """Whether the steps of a `loop` cost no time in Python."""

    def asarray(self, x: Any, like: Array = None) -> Array:
        """Convert `x` to the backend's array type.

        Without `like`, NumPy floats get the default width, and other dtypes keep their kind.
        """

    def to_numpy(self, x: Array) -> np.ndarray: ...

    def exactly(self, x: np.ndarray) -> Array:
        """Convert a NumPy array and keep its dtype, as far as the host is set to allow it."""

    def saved(self, tree: Any) -> list[Any]:
        """The leaves of a tree of arrays and keys, in a fixed order, as plain data."""

    def restored(self, like: T, saved: list[Any]) -> T:
        """Rebuild a tree from its `saved` leaves, given a tree `like` of the same structure."""

    def is_array(self, x: Any) -> bool: ...

    def is_concrete(self, x: Array) -> bool:
        """Whether the values of `x` can be read now, as they can't while JAX traces."""

    def is_within_reach(self, x: Array) -> bool:
        """Whether `x` is on the CPU, and `on_host` could hand it to NumPy from here."""

    def key(self, seed: Any) -> Key:
        """Make a key from an integer, from a key, or from None for the host's default."""

    def split(self, key: Key, num: int = 2) -> tuple[Key, ...]: ...

    def numpy_generator(self, key: Key) -> np.random.Generator:
        """A generator for work outside the device, seeded from `key`."""

    def seeds(self, key: Key, count: int) -> tuple[Key, np.ndarray]:
        """The key to go on with, and `count` pairs of random uint32 words.

        Two calls give the same words as one call for all of them.
        """

    def uniform(self, key: Key, shape: Shape, like: Array) -> Array:
        """Uniform draws on the open interval (0, 1)."""

    def exponential(self, key: Key, shape: Shape, like: Array) -> Array:
        """Exponential draws of rate 1, which are as fine near 0 as `uniform`'s are."""

    def normal(self, key: Key, shape: Shape, like: Array) -> Array: ...

    def gamma(self, key: Key, concentration: Array) -> Array:
        """Gamma draws of rate 1."""

    def poisson(self, key: Key, rate: Array) -> Array:
        """Poisson draws, with the shape and dtype of `rate`."""

    def binomial(self, key: Key, count: int, probs: Array) -> Array:
        """Binomial draws of `count` trials, with the shape and dtype of `probs`."""

    def bernoulli(self, key: Key, logits: Array, shape: Shape) -> Array:
        """Bernoulli draws of 0 or 1, with the dtype of `logits`, which broadcast to `shape`."""

    def affine(self, x: Array, matrix: Array, bias: Array) -> Array:
        """Return x @ matrix + bias."""

    def sparse_product(self, x: Array, matrix: Array, transposed: bool) -> Array | None:
        """A `Shortcut` for data that are mostly 0. It keeps the gradient in `matrix`."""

    def symmetric_blocks(self, blocks: Array, count: int) -> Array | None:
        """The result of `PairBlocks.symmetric`, if the backend has a faster way to it."""

    def convolve(self, x: Array, filters: Array, stride: int, transposed: bool) -> Array:
        """Correlate (rows, channels, height, width) with (filters, channels, height, width).

        There is no padding. `transposed` takes the adjoint, from the maps to the images.
        """

    def take(self, x: Array, index: Any, axis: int = -1) -> Array:
        """Take entries along one axis. The index, which may be a NumPy array, must be in range."""

    def moveaxis(self, x: Array, source: int, destination: int) -> Array: ...

    def sigmoid(self, x: Array) -> Array: ...

    def softplus(self, x: Array) -> Array: ...

    def lgamma(self, x: Array) -> Array: ...

    def erfc(self, x: Array) -> Array: ...

    def ndtri(self, p: Array) -> Array:
        """The quantile function of the standard Normal."""

    def soft_threshold(self, x: Array, width: Array) -> Array:
        """Move `x` by `width` towards 0, and stop there."""

    def logsumexp(self, x: Array, axis: int) -> Array: ...

    def cholesky(self, matrix: Array) -> Array:
        """The lower Cholesky factor, or NaN where the matrix is not positive definite."""

    def invert_lower(self, matrix: Array) -> Array:
        """The inverse of a lower triangular matrix."""

    def in_numpy(
        self, fn: Callable[..., np.ndarray], width: int, *arrays: Array, pull_back: Any = None
    ) -> Array:
        """Call a NumPy function that gives `width` numbers for each row, even in compiled code.

        `pull_back(gradient, result, *arrays)` returns the gradient of each of the arrays.
        """

    def on_host(self, fn: Callable[..., T], like: T, *args: Any) -> T:
        """Call `fn` on trees of NumPy arrays, even in compiled code. No gradient passes through.

        Its result must have the structure and the shapes of `like`.
        """

    def loop(self, count: Any, body: Callable[[Any, T], T], carry: T) -> T:
        """Fold `body(i, carry)` over `range(count)`. A new count causes no new compilation."""

    def loop_while(self, goes_on: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        """Repeat `body` for as long as `goes_on(carry)`. No gradient passes through."""

    def scan(
        self, body: Callable[[T], tuple[T, Any]], carry: T, length: int, count: Any = None
    ) -> tuple[T, Any]:
        """Repeat `carry, output = body(carry)`, and stack `length` outputs.

        With a `count` it repeats that often instead, and a new count causes no new compilation.
        The stack then starts with the outputs, if there are no more than `length`.
        """

    def grad(self, fn: Callable[[T], Array], at: T) -> T:
        """The gradient of the sum of `fn` at `at`, which is 0 for an input that it doesn't use."""

    def value_and_grad(self, fn: Callable[[T], Array], at: T) -> tuple[Array, T]:
        """The value of `fn` at `at`, unsummed, and the gradient of its sum."""

    def differentiable_grad(self, fn: Callable[[T], Array], at: T) -> T:
        """The gradient of the sum of `fn`, in a form that can itself be differentiated.

        It can be differentiated in `at`, and in all that `fn` closes over.
        """

    def vmap(self, fn: F) -> F: ...

    def each(self, fn: Callable[[Key, Any], T], key: Key, tree: Any) -> T:
        """Map `fn(key, part)` over the first axis of `tree`, with independent random numbers."""

    def fingerprint(self, fn: Callable[..., Any], *args: Any) -> Hashable:
        """A hashable value that identifies the code that `fn` compiles to.

        It is equal for two functions only if code compiled from one may stand in for the other.
        """

    def materialized(self, x: Array) -> Array:
        """Return `x`, and keep a compiler from computing it again inside each of its uses."""

    def stop_gradient(self, x: Array) -> Array: ...

    def checkpoint(self, fn: F) -> F:
        """Have a gradient recompute the intermediates of `fn` rather than keep them."""

    def jit(self, fn: F, static: tuple[str, ...] = ()) -> F: ...

    def jit_shared(self, fn: F) -> F:
        """Compile `fn` as it is now, unless a recent function came down to the same program."""

    def replayed(self, fn: F) -> F:
        """`fn` without its Python, where nothing is compiled. It must do the same at every call."""

    def repeated(self, key: Key, fn: Callable[[Any, Any], T], fixed: Any) -> Callable[[Any], T]:
        """`fn(fixed, moving)` as a function of `moving`, for a loop that calls it at every step.

        On torch its operations are replayed, with any gradients and maps within it. So `fn` may
        draw no random numbers, and hand no values to NumPy. No gradient passes through.
        """

    def computation(self, fn: Callable[..., Any], *args: Any) -> Any:
        """A value that is equal for two calls that do the same operations with the same constants.

        It is None if the call can't be `replayed`.
        """

    def run_captured(self, fn: Callable[..., T], key: Key, *args: Any) -> T:
        """Call `fn(key, *args)`, the pure body of a loop, which torch on a GPU runs as one graph.

        `fn` and whatever in `args` is no array must be hashable, and the same from call to call.
        """

    # Devices.

    def on_device(self, device: Any) -> AbstractContextManager[None]:
        """Work `precisely`, and make new arrays on `device`; None means the host's default."""

    def precisely(self) -> AbstractContextManager[Any]:
        """Multiply matrices at full precision. TF32 would put a log density off by tenths."""

    def thread_settings(self) -> Callable[[], object]:
        """Take a snapshot of this thread's own modes, and return the function that restores it."""

    def placed(self, tree: T) -> T:
        """Move a tree's arrays to the device of the enclosing `on_device`."""

    def working_device(self) -> Any:
        """The device of the enclosing `on_device`, or None if that left the choice to the host."""

    def device_of(self, x: Any) -> Any:
        """The device that somebody has put `x` on. It is None for torch's CPU, and for no array."""

    # Several processes.

    def rank_and_size(self) -> tuple[int, int]:
        """This process's rank, and the number of processes. Raises if they haven't been joined."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Send `message` to every process, and return all their messages by rank."""

    def fork(self, key: Key, rank: int) -> Key:
        """Derive a key for one process alone from a key that all the processes share."""

    def jit_together(self, fn: F) -> F:
        """Compile a function that all the processes call at once, each on its own arrays."""

    def averaged(self, tree: T) -> T:
        """Average a tree over the processes, inside a function compiled by `jit_together`."""


def backend(x: Array | Key) -> Backend:
    """The backend that owns an array or a key."""
    return _backend_for(type(x))  # type: ignore[arg-type]


@functools.cache
def _backend_for(kind: type) -> Backend:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor | torch.Generator):
        from ebmppl.arrays import torch_backend

        return torch_backend
    if any(base.__module__.startswith("jax") for base in kind.__mro__):
        from ebmppl.arrays import jax_backend

        return jax_backend
    raise TypeError(f"Expected a JAX or torch array, but got {kind.__module__}.{kind.__name__}.")


def to_numpy(x: Any) -> np.ndarray:
    """Convert an array of either host, or anything that NumPy takes, to a NumPy array."""
    return backend(x).to_numpy(x) if hasattr(x, "detach") else np.asarray(x)


def compiled(*static: str) -> Callable[[F], F]:
    """Compile a function for the backend of its first argument, a tree of arrays or a key.

    The arguments named in `static` must be hashable; each new value compiles anew.
    """

    def decorate(fn: F) -> F:
        for_backend: Any = functools.cache(lambda ops: ops.jit(fn, static))

        @functools.wraps(fn)
        def call(first: Any, *args: Any, **kwargs: Any) -> Any:
            return for_backend(backend(tree_leaves(first)[0]))(first, *args, **kwargs)

        return cast(F, call)

    return decorate


def capturable(fn: F) -> F:
    """Have `Backend.run_captured` call a function whose first argument is a key."""
    return cast(
        F, functools.wraps(fn)(lambda key, *args: backend(key).run_captured(fn, key, *args))
    )


def off_the_device() -> AbstractContextManager[Any]:
    """A context in which torch's default device is the CPU.

    It is for a caller's loader, which can't shuffle while a GPU is the default device.
    """
    torch = sys.modules.get("torch")
    is_elsewhere = torch is not None and torch.get_default_device().type != "cpu"
    return torch.device("cpu") if torch and is_elsewhere else nullcontext()


def detached(tree: T) -> T:
    """Return a tree's arrays with no gradient flowing through them."""
    return tree_map(lambda x: backend(x).stop_gradient(x), tree)
