"""Text as the steps compare it: its letters and digits alone, so that case, spacing and punctuation do not matter.

A Chinese, Japanese or Korean character says about as much as three Latin letters, so it counts as three. One length in
letters then suits every language, and nothing has to find the words of unspaced text.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache

import numpy as np

LONGEST_RUN = 1024

_DENSE = ((0x3040, 0x3100), (0x3400, 0xA000), (0xAC00, 0xD7B0), (0xF900, 0xFB00), (0x20000, 0x32400))
_BLOCK = 2**16
_BASE = 0x9E3779B97F4A7C15


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def letters_of(text: str) -> np.ndarray:
    """uint32 [letters]. Full-width forms and ligatures become the plain letters."""
    codes = code_points(unicodedata.normalize("NFKC", text).casefold())
    return codes.repeat(weights().take(codes))


def hash_runs(letters: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """A uint64 hash of each run of `length` letters, in blocks of bounded size. A shorter text has none."""
    rising, falling = _powers()
    for start in range(0, len(letters) - length + 1, _BLOCK):
        block = letters[start : start + _BLOCK + length - 1]
        # A run's polynomial is the difference of two prefix sums, shifted back to where the run begins.
        sums = np.zeros(len(block) + 1, np.uint64)
        np.cumsum(block * rising[: len(block)], out=sums[1:])
        hashes = sums[length:] - sums[:-length]
        hashes *= falling[: len(hashes)]
        hashes ^= hashes >> 32
        hashes *= np.uint64(_BASE)
        yield hashes


@cache
def weights() -> np.ndarray:
    """How many letters each code point counts as."""
    table = np.strings.isalnum(np.arange(0x110000, dtype=np.uint32).view("U1")).astype(np.uint8)
    for begin, end in _DENSE:
        table[begin:end] *= 3
    return table


@cache
def _powers() -> tuple[np.ndarray, ...]:
    bases = _BASE, pow(_BASE, -1, 2**64)
    rising, falling = (np.full(_BLOCK + LONGEST_RUN, base, np.uint64).cumprod() for base in bases)
    return rising, falling * np.uint64(_BASE)
