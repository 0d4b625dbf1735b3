"""Packs media documents, which cannot be cut, into numbered sequences, any of which is found in constant time.

Each class is an endless tape of shuffled epochs. The stream is divided into windows of some sequences, and window n
takes from each tape the documents whose middle lies in its n-th stretch. They are spread over the window's sequences,
largest first, and text fills the gaps. So the text before a window is all positions before it minus the media's,
and a window is packed knowing nothing of the others.

No window of a useful size is sure to fit. One that does not gets further sequences, which go with some of its samples.
"""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import hypot
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import draw, draws, spread
from megatron_ernie.data.streaming.classes import MediaClass

WINDOW_DOCUMENTS = 256
"""A window has room for about this many of the longest documents, so that one more or less hardly matters."""
WINDOW_SEQUENCES = (16, 256)
TRIAL_WINDOWS = 6
LONG_SEQUENCE = 8192
"""From this length on, half of the text has sequences to itself. Otherwise no text would ever be that long."""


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


class Packed(NamedTuple):
    """One sequence."""

    picks: list[Pick]
    text: list[tuple[int, int]]
    """Ranges of positions on the text's tape."""


class _Contents(NamedTuple):
    picks: np.ndarray
    """uint64 [4, documents]: the class's number, and what its tape gave. A rank makes a `Pick` of only a few."""
    lengths: list[int]
    text_begin: int
    text_length: int


class Windows:
    def __init__(self, classes: Sequence[MediaShare], seq_len: int) -> None:
        self._classes, self._seq_len = classes, seq_len
        self._text_share = 1 - sum((each.share for each in classes), Fraction())
        self._longest = [each.tape.source.longest for each in classes]
        least, most = WINDOW_SEQUENCES
        self.sequences = min(max(least, round(WINDOW_DOCUMENTS * hypot(*self._longest) / seq_len)), most)
        """In a window."""
        self._excess = sum(tape.take(first, first)[2] - first for tape, _, first in classes)
        self._size = self._choose_size()
        self._window = lru_cache(maxsize=4)(self._pack)

    @property
    def fill(self) -> float:
        """The share of the positions that are not padding."""
        return self._size / (self.sequences * self._seq_len)

    def sample(self, number: int) -> list[Packed]:
        """One sequence, or seldom more."""
        window, place = divmod(number, self.sequences)
        picks, sequences = self._window(window)
        # Neighbours in the packing hold documents of the same sizes, so a step should not get them together.
        first = spread((place + window) % self.sequences, self.sequences)
        return [
            Packed([Pick(self._classes[own].tape.source, *rest) for own, *rest in picks.T[numbers].tolist()], text)
            for numbers, text in sequences[first :: self.sequences]
        ]

    def _choose_size(self) -> int:
        """The real positions of a window: all of them, or the most that a few trial windows leave room for."""
        room = self.sequences * self._seq_len
        margin = int((hypot(*self._longest) + room / 400) / (1 - self._text_share))
        low, high = margin + 1, room + margin
        if self._fits(high):
            return room
        while high - low > room // 1000 + 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._fits(middle) else (low, middle)
        return low - margin

    def _fits(self, size: int) -> bool:
        room = self.sequences * self._seq_len
        for window in range(TRIAL_WINDOWS):
            _, lengths, _, text = self._contents(window, size)
            total = sum(lengths) + (0 if self._text_yields(size) else text)
            if total > room or len(self._place(lengths, 0)) > self.sequences:
                return False
        return True

    def _text_yields(self, size: int) -> bool:
        """Whether there is enough text to make up for whatever the media take too much or too little."""
        return size * self._text_share > sum(self._longest) + len(self._longest)

    def _contents(self, window: int, size: int) -> _Contents:
        columns, lengths, media_before = [], [], -self._excess
        for number, (tape, share, first) in enumerate(self._classes):
            taken, sizes, start = tape.take(*(first + int(edge * size * share) for edge in (window, window + 1)))
            columns.append(np.insert(taken, 0, number, axis=0))
            lengths += sizes
            media_before += start - first
        picks = np.hstack(columns)
        if self._text_yields(size):
            return _Contents(picks, lengths, window * size - media_before, size - sum(lengths))
        begin, end = (int(edge * size * self._text_share) for edge in (window, window + 1))
        return _Contents(picks, lengths, begin, end - begin)

    def _pack(self, window: int) -> tuple[np.ndarray, list[tuple[list[int], list[tuple[int, int]]]]]:
        """The window's picks, and for each sequence the numbers of its own and its ranges of text."""
        picks, lengths, begin, count = self._contents(window, self._size)
        own = count // self._seq_len // 2 if self._seq_len >= LONG_SEQUENCE else 0
        # The text starts at a whole sequence of its tape, and comes round to what lies before that.
        done, shift, packed = 0, -begin % self._seq_len if own else 0, []
        placed = self._place(lengths, own)
        placed += [[] for _ in range(len(placed), -(-(sum(lengths) + count) // self._seq_len))]
        for numbers in placed:
            gap = min(self._seq_len - sum(map(lengths.__getitem__, numbers)), count - done)
            ranges = [(begin + low, begin + high) for low, high in _wrap(done + shift, gap, count)]
            packed.append((numbers, ranges))
            done += gap
        return picks, packed

    def _place(self, lengths: Sequence[int], empty: int) -> list[list[int]]:
        """The documents of each sequence: evenly spread, past the first `empty`, or else as tightly as can be."""
        for spared in dict.fromkeys([empty, 0]):
            sequences = spread_evenly(lengths, self.sequences - spared, self._seq_len)
            if len(sequences) + spared == self.sequences:
                return [*([] for _ in range(spared)), *sequences]
        return _pack_tightly(lengths, self.sequences, self._seq_len)


def spread_evenly(lengths: Sequence[int], sequences: int, seq_len: int) -> list[list[int]]:
    """Each document, largest first, goes to the emptiest sequence, or to a further one if it does not fit there."""
    placed: list[list[int]] = [[] for _ in range(sequences)]
    used = [(0, sequence) for sequence in range(sequences)]
    for number in _largest_first(lengths):
        if used[0][0] + lengths[number] > seq_len:
            heapq.heappush(used, (0, len(placed)))
            placed.append([])
        filled, sequence = used[0]
        heapq.heapreplace(used, (filled + lengths[number], sequence))
        placed[sequence].append(number)
    return placed


def _pack_tightly(lengths: Sequence[int], sequences: int, seq_len: int) -> list[list[int]]:
    """Each document, largest first, goes to the fullest sequence that has room. With none, it opens a further one."""
    placed: list[list[int]] = [[] for _ in range(sequences)]
    rooms = [(seq_len, sequence) for sequence in range(sequences)]
    for number in _largest_first(lengths):
        if (tightest := bisect_left(rooms, (lengths[number], 0))) == len(rooms):
            rooms.append((seq_len, len(placed)))
            placed.append([])
        room, sequence = rooms.pop(tightest)
        insort(rooms, (room - lengths[number], sequence))
        placed[sequence].append(number)
    return placed


def _largest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _wrap(begin: int, length: int, count: int) -> Iterator[tuple[int, int]]:
    """The ranges of `length` positions from `begin` on a ring of `count`."""
    if length:
        begin %= count
        yield begin, min(begin + length, count)
        if begin + length > count:
            yield 0, begin + length - count
