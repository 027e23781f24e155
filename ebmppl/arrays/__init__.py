"""The seam between torch and JAX.

Shared code follows JAX's rules (explicit keys, no mutation, static shapes), which torch can run
too. It asks `backend(x)` for the functions that suit an array or key, and never stores the answer.
"""

from ebmppl.arrays.seam import (
    Array,
    Backend,
    Key,
    Shape,
    backend,
    compiled,
    detached,
    off_the_device,
    replayed,
)
from ebmppl.arrays.team import Team
from ebmppl.arrays.tree import array_tree, tree_leaves, tree_map

__all__ = [
    "Array",
    "Backend",
    "Key",
    "Shape",
    "Team",
    "array_tree",
    "backend",
    "compiled",
    "detached",
    "off_the_device",
    "replayed",
    "tree_leaves",
    "tree_map",
]
