"""Packs media documents, which cannot be cut, into numbered sequences, any of which is found in constant time.

The stream is divided into windows of some sequences, and window n takes from each class's tape the documents whose
middle lies in its n-th stretch. They are spread over the window's sequences, and text fills the gaps. So the text
before a window is all positions before it minus the media's, and a window is packed knowing nothing of the others.

No window of a useful size is sure to fit. One that does not gets further sequences, which go with some of its samples.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from math import hypot
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import spread
from megatron_ernie.data.streaming.bins import pack_tightly, spread_evenly
from megatron_ernie.data.streaming.media_tape import MediaShare, Pick

WINDOW_DOCUMENTS = 256
"""A window has room for about this many of the longest documents, so that one more or less hardly matters."""
WINDOW_SEQUENCES = (16, 256)
TRIAL_WINDOWS = 6
LONG_SEQUENCE = 8192
"""From this length on, half of the text has sequences to itself. Otherwise no text would ever be that long."""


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
    def fill(self) -> Fraction:
        """The share of the positions that are not padding."""
        return Fraction(self._size, self.sequences * self._seq_len)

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
        return pack_tightly(lengths, self.sequences, self._seq_len)


def _wrap(begin: int, length: int, count: int) -> Iterator[tuple[int, int]]:
    """The ranges of `length` positions from `begin` on a ring of `count`."""
    if length:
        begin %= count
        yield begin, min(begin + length, count)
        if begin + length > count:
            yield 0, begin + length - count
