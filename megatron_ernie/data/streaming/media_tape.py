"""A class of media as an endless tape of positions: its documents end to end, one shuffled epoch after another."""

from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import draw, draws
from megatron_ernie.data.streaming.classes import MediaClass

_RANKS, _SEEDS = 2**61, 2**62
"""Where the draws for documents begin among those of an epoch."""


class Pick(NamedTuple):
    """A document in the stream."""

    source: MediaClass
    turn: int
    row: int
    """In the turn's table."""
    seed: int


class MediaTape:
    """An epoch shuffles the blocks of its turn's table, and the documents within each."""

    def __init__(self, source: MediaClass, seed: int) -> None:
        self.source, self._seed = source, seed
        self._edges = [0, *accumulate(source.totals)]
        self._order = lru_cache(maxsize=2)(self._shuffle_blocks)

    def take(self, begin: int, end: int) -> tuple[np.ndarray, list[int], int]:
        """The documents whose middle is in [begin, end), their lengths, and the position at which they start.

        The documents are uint64 [3, documents]: the turn, row and seed of a `Pick`.
        """
        picks: list[np.ndarray] = []
        sizes: list[int] = []
        start = None
        while start is None or begin < end:
            rounds, rest = divmod(begin, self._edges[-1])
            turn = bisect_right(self._edges, rest) - 1
            base, key = begin - rest + self._edges[turn], draw(self._seed, rounds, turn)
            low, high = begin - base, min(end - base, self.source.totals[turn])
            rows, edges = self._around(turn, key, low, high)
            first, last = ((edges[:-1] + edges[1:] - 1) // 2).searchsorted([low, high]).tolist()
            start = base + int(edges[first]) if start is None else start
            rows = rows[first:last]
            picks.append(np.array([np.full(len(rows), turn), rows, draws(key, _SEEDS + rows)], np.uint64))
            sizes += np.diff(edges[first : last + 1]).tolist()
            begin = base + high
        return np.hstack(picks), sizes, start

    def _around(self, turn: int, key: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """The documents in the blocks that hold the epoch's positions [low, high), and the n + 1 edges between them."""
        size, order, edges = self._order(turn, key)
        first = edges.searchsorted(low, "right") - 1
        rows = order[first : edges.searchsorted(high), None] * size + np.arange(size)
        rows = np.take_along_axis(rows, draws(key, _RANKS + rows).argsort(axis=1), axis=1)
        rows = rows[rows < self.source.counts[turn]]
        return rows, np.append(0, self.source.lengths(turn, rows)).cumsum() + edges[first]

    def _shuffle_blocks(self, turn: int, key: int) -> tuple[int, np.ndarray, np.ndarray]:
        size, positions = self.source.blocks(turn)
        order = draws(key, np.arange(len(positions))).argsort()
        return size, order, np.append(0, positions[order]).cumsum()


class MediaShare(NamedTuple):
    tape: MediaTape
    share: Fraction
    """Of all positions, text included."""
    first: int
    """The position on its tape at which this stage begins."""
