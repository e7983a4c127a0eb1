"""Counter-based randomness: any draw is computed from its keys alone, so there is no state to save."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
_FEISTEL_ROUNDS = 8


def key_of(*parts: object) -> int:
    """A 63-bit key that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def mix(key: ArrayLike, counter: ArrayLike) -> NDArray[np.uint64]:
    """The `counter`-th output of the SplitMix64 generator seeded with `key`."""
    with np.errstate(over="ignore"):
        bits = _unsigned(key) + (_unsigned(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def uniform(key: ArrayLike, counter: ArrayLike) -> NDArray[np.float64]:
    """Draws from [0, 1)."""
    return (mix(key, counter) >> np.uint64(11)) * 2.0**-53


def permute(index: ArrayLike, size: ArrayLike, key: ArrayLike) -> Indices:
    """Element `index` of the permutation of range(`size`) that `key` names, without building the permutation.

    A Feistel network shuffles the enclosing power of four; a result outside the range goes through it again.
    """
    values, sizes, keys = (array.copy() for array in np.broadcast_arrays(*map(_unsigned, (index, size, key))))
    halves = np.maximum(2, np.ceil(np.log2(sizes) / 2)).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        half, pending_keys = halves[pending], keys[pending]
        mask: Any = (np.uint64(1) << half) - np.uint64(1)
        left, right = values[pending] >> half, values[pending] & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, (left + mix(pending_keys, right * np.uint64(_FEISTEL_ROUNDS) + np.uint64(turn))) & mask
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


def _unsigned(value: Any) -> NDArray[np.uint64]:
    return np.asarray(value).astype(np.uint64, copy=False)
