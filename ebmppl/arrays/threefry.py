"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011).

This is JAX's own generator. On the CPU, JAX runs its rounds as a loop that passes over memory
each time; written out, they fuse with the comparison that consumes the bits.
"""

from __future__ import annotations

import numpy as np

from ebmppl.arrays.base import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Encrypt pairs of uint32 words under a key of two uint32 words."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x = x + schedule[group % 3]
        y = y + schedule[(group + 1) % 3] + np.uint32(group)
    return x, y
