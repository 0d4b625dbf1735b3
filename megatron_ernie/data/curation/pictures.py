"""A perceptual hash: the signs of random projections of a thumbnail. The thumbnails themselves confirm a match.

A hash alone, of any kind, cannot tell two small pictures of similar things from two encodings of one.
"""

from functools import cache

import numpy as np

from megatron_ernie.data.draws import draws

SIDE = 16
BANDS = 24
TOLERANCE = 0.08
"""How far a copy may be from its original, as a share of their contrast (both as root mean squares)."""
LOCAL_TOLERANCE = 0.4
"""The same at any one point, so that pictures which differ only in a detail both stay."""

_LUMA = np.array([0.299, 0.587, 0.114])


def sketch_picture(thumbnail: np.ndarray) -> tuple[np.ndarray, bytes]:
    """From uint8 [SIDE, SIDE, 3]: uint64 [BANDS] keys, of which copies share some, and a signature."""
    pixels = thumbnail.astype(np.float32)
    # Codecs keep little of the colour's detail, so colour counts in blocks of 4 x 4 points.
    colour = pixels.reshape(SIDE // 4, 4, SIDE // 4, 4, 3).mean((1, 3))
    signature = np.concatenate([(pixels @ _LUMA).ravel(), colour.ravel()]).round().astype(np.uint8)
    # Whole numbers, so that the sums are exact on every machine.
    centred = signature.astype(np.float32) - np.float32(signature.mean().round())
    keys = np.packbits(_directions(len(signature)) @ centred > 0).view("<u8")
    return keys, signature.tobytes()


def look_alike(first: bytes, second: bytes) -> bool:
    one, other = (np.frombuffer(signature, np.uint8).astype(np.float64) for signature in (first, second))
    contrast, difference = min(one.std(), other.std()), np.abs(one - other)
    return np.sqrt(np.mean(difference**2)) <= TOLERANCE * contrast and difference.max() <= LOCAL_TOLERANCE * contrast


@cache
def _directions(size: int) -> np.ndarray:
    return (draws(2, np.arange(BANDS * 64 * size)) >> 63).astype(np.float32).reshape(-1, size) * 2 - 1
