"""Near-duplicate texts, by MinHash and locality-sensitive hashing.

One hash of each shingle serves all bins (one-permutation hashing): its top bits choose a bin, which keeps its least
hash. So the cost does not grow with the size of the signature.
"""

import numpy as np

from megatron_ernie.data.curation.letters import hash_runs
from megatron_ernie.data.draws import draws

BINS = 256
ROWS = 4
"""Bins in a band. Two texts of similarity s share one of the bands with chance 1 - (1 - s^4)^32: 99% at 0.6."""
BANDS = 32
FEWEST_LETTERS = 60
"""In a shorter text one changed word is a different statement, so only exact copies of it count."""

_EMPTY = np.iinfo(np.uint64).max
# An empty bin borrows from the first filled one in an order of its own, which keeps the estimate unbiased.
_LENDERS = draws(0, np.arange(BINS**2)).reshape(BINS, BINS).argsort().astype(np.uint8)
_MIXERS = draws(1, np.arange(BANDS * ROWS)).reshape(BANDS, ROWS) | np.uint64(1)


def sketch_text(letters: np.ndarray, shingle: int) -> tuple[np.ndarray, bytes]:
    """uint64 [BANDS] keys, of which similar texts share some, and a signature for `text_similarity`."""
    least = np.full(BINS, _EMPTY, np.uint64)
    for hashes in hash_runs(letters, shingle):
        np.minimum.at(least, (hashes >> 56).view(np.int64), hashes)
    filled = least != _EMPTY
    if len(empty := np.flatnonzero(~filled)):
        least[empty] = least[_LENDERS[empty, filled.take(_LENDERS[empty]).argmax(1)]]
    keys = (least[: BANDS * ROWS].reshape(BANDS, ROWS) * _MIXERS).sum(1)
    return keys, (least >> 32).astype(np.uint8).tobytes()


def text_similarity(first: bytes, second: bytes) -> float:
    """The Jaccard similarity of two texts' shingles, within about 0.03."""
    equal = np.count_nonzero(np.frombuffer(first, np.uint8) == np.frombuffer(second, np.uint8)) / BINS
    by_chance = 1 / 256
    return (equal - by_chance) / (1 - by_chance)
