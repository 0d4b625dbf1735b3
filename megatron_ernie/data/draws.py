"""Random choices as pure functions of what they are about, so that there is no random state to save or share."""

import hashlib
import json
from math import gcd, isqrt

import numpy as np

DRAWS = 2**64
"""A draw is uniform below this."""

_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))


def digest(*parts: object) -> str:
    """A short name for JSON values, which any change in them changes."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def draw(*parts: object) -> int:
    return int(digest(*parts)[:16], 16)


def text_draw(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def draws(key: int | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """A uint64 draw for each of `numbers`, distinct for distinct numbers (SplitMix64). Several keys broadcast."""
    mixed = numbers.astype(np.uint64) * _STEP + np.asarray(key, np.uint64)
    for shift, factor in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> 31
    return mixed


def uniform(key: int, numbers: np.ndarray) -> np.ndarray:
    """The same draws as floats in [0, 1)."""
    return (draws(key, numbers) >> 11).view(np.int64) * 2.0**-53


def shuffled(index: int, count: int, key: int) -> int:
    """Entry `index` of a random permutation of range(count), found without building it."""
    # A Feistel network permutes a square just over `count`; repeating it until the result is in range permutes that.
    side = isqrt(count) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(6):
            noise = hashlib.sha256(b"%d %d %d" % (key, turn, right)).digest()
            left, right = right, (left + int.from_bytes(noise[:8])) % side
        index = left * side + right
        if index < count:
            return index


def spread(index: int, count: int) -> int:
    """Entry `index` of a permutation of range(count) of which every prefix covers the range evenly."""
    golden_stride = (isqrt(5 * count**2) - count + 1) // 2
    stride = next(stride for stride in range(golden_stride, count + 1) if gcd(stride, count) == 1)
    return index * stride % count
