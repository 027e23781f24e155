"""The array backends, through which shared code runs on torch or on JAX.

Shared code follows JAX's rules (explicit keys, no mutation, static shapes), which torch can run
too. It asks `backend(x)` for the functions that suit an array or key, and never stores the answer.
"""

from ebmppl.arrays.base import (
    Array,
    Backend,
    Key,
    Shape,
    backend,
    capturable,
    compiled,
    detached,
    off_the_device,
    to_numpy,
)
from ebmppl.arrays.process_group import ProcessGroup
from ebmppl.arrays.tree import array_tree, tree_leaves, tree_map

__all__ = [
    "Array",
    "Backend",
    "Key",
    "ProcessGroup",
    "Shape",
    "array_tree",
    "backend",
    "capturable",
    "compiled",
    "detached",
    "off_the_device",
    "to_numpy",
    "tree_leaves",
    "tree_map",
]
