"""Shuffling as a pure function of an index."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.schemas.hashing import mix

_ROUNDS = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def permute(index: ArrayLike, size: ArrayLike, key: ArrayLike) -> NDArray[np.int64]:
    """Where `index` goes in the permutation of `range(size)` that `key` names. The arguments broadcast.

    A Feistel network permutes the next power of four, and is applied again until the value is in range.
    """
    value, size, key = (each.astype(np.uint64) for each in np.broadcast_arrays(index, size, key))
    # Halves of under three bits would make some permutations much likelier than others.
    half = np.maximum((np.frexp(size - 1)[1] + 1) // 2, 3).astype(np.uint64)
    pending = np.flatnonzero(size > 1)
    while len(pending):
        value[pending] = _feistel(value[pending], half[pending], key[pending])
        pending = pending[value[pending] >= size[pending]]
    return value.astype(np.int64)


def _feistel(
    value: NDArray[np.uint64], half: NDArray[np.uint64], key: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    left = value >> half
    right = value - (left << half)
    excess = np.uint64(64) - half
    for _ in range(_ROUNDS):
        key = key * _MULTIPLIER + _MULTIPLIER
        left, right = right, left ^ (mix(right ^ key) >> excess)
    return (left << half) | right
