"""Packs text into numbered sequences, any of which is found in constant time.

Think of a source as an endless tape of positions, one epoch after another, that is cut every `length` positions.
An epoch reads the documents in their stored order, starting from a random one. It is divided into windows of
`WINDOW_SEQUENCES` sequences, and the documents of each window are shuffled. Since that moves no window's edges, a
window is packed knowing nothing of the others. Last, the whole sequences of each epoch are shuffled.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import lcm
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.arrays import Array
from megatron_ernie.data.draws import draw, draws, shuffled
from megatron_ernie.data.indexing.shard import Shard

# Nearly every sequence of a large corpus packs a new window, so larger windows cost time in proportion.
WINDOW_SEQUENCES = 64


class Span(NamedTuple):
    """The positions [begin, end) of the document `tokens[first : first + size]`, which has size + 1 of them."""

    tokens: Array
    first: int
    size: int
    begin: int
    end: int


class _Documents:
    """The documents of some shards, end to end."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.positions]
        self._edges = [0, *accumulate(shard.positions for shard in self.shards)]
        self.positions = self._edges[-1]

    def between(self, begin: int, end: int) -> np.ndarray:
        """The documents in the positions [begin, end), which carry on from the last document to the first.

        int64 [documents, 5]: the shard, the first token, the number of tokens, and the document's own positions
        [begin, end) that are in the range.
        """
        parts = []
        while begin < end:
            wrapped = begin % self.positions
            shard = bisect_right(self._edges, wrapped) - 1
            low = wrapped - self._edges[shard]
            high = min(low + end - begin, self.shards[shard].positions)
            offsets, starts = self.shards[shard].between(low, high).T
            left, right = offsets[:-1], offsets[1:]
            inside = np.maximum(left, low) - left, np.minimum(right, high) - left
            parts.append(np.stack([np.full(len(left), shard), starts[:-1], right - left - 1, *inside], 1))
            begin += high - low
        return np.concatenate(parts)


class TextTape:
    """`variants` holds the source's shards once for each dropout variant. Epochs use the variants in turn."""

    def __init__(self, variants: Sequence[Sequence[Shard]], length: int, seed: int) -> None:
        self._variants = [_Documents(shards) for shards in variants]
        self._edges = [0, *accumulate(documents.positions for documents in self._variants)]
        self._length, self._seed = length, seed
        self._window, self._start = lru_cache(maxsize=8)(self._pack_window), lru_cache(maxsize=2)(self._draw_start)

    def read_shuffled(self, begin: int, end: int) -> Iterator[Span]:
        """The positions [begin, end) in training order, where the sequences of each epoch are shuffled."""
        for number, low, high in _cut(begin, end, self._length):
            epoch, epoch_begin, epoch_end = self._epoch_at(number * self._length)
            first, last = -(-epoch_begin // self._length), epoch_end // self._length
            # A sequence that two epochs share keeps its place between them.
            if number < last:
                number = first + shuffled(number - first, last - first, draw(self._seed, "sequences", epoch))
            yield from self.read(number * self._length + low, number * self._length + high)

    def read(self, begin: int, end: int) -> Iterator[Span]:
        """What lies at the positions [begin, end) of the tape."""
        window_size = WINDOW_SEQUENCES * self._length
        while begin < end:
            epoch, epoch_begin, _ = self._epoch_at(begin)
            documents = self._variants[epoch % len(self._variants)]
            rows, edges = self._window(epoch, epoch_begin, begin // window_size)
            first, last = edges.searchsorted(begin, "right") - 1, edges.searchsorted(end, "left")
            for edge, row in zip(edges[first:last].tolist(), rows[first:last].tolist(), strict=False):
                shard, start, size, low, high = row
                span = Span(
                    documents.shards[shard].tokens, start, size, low + begin - edge, min(high, low + end - edge)
                )
                begin += span.end - span.begin
                yield span

    def _epoch_at(self, position: int) -> tuple[int, int, int]:
        """The epoch that holds `position`, and where on the tape it begins and ends."""
        rounds, rest = divmod(position, self._edges[-1])
        variant = bisect_right(self._edges, rest) - 1
        base = position - rest
        return rounds * len(self._variants) + variant, base + self._edges[variant], base + self._edges[variant + 1]

    def _draw_start(self, epoch: int) -> int:
        """The position among the stored documents of the one with which the epoch begins."""
        documents = self._variants[epoch % len(self._variants)]
        position = draw(self._seed, "start", epoch) % documents.positions
        return position - int(documents.between(position, position + 1)[0, 3])

    def _pack_window(self, epoch: int, epoch_begin: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's documents in the window, shuffled, and the n + 1 edges between them on the tape."""
        documents = self._variants[epoch % len(self._variants)]
        window_size = WINDOW_SEQUENCES * self._length
        begin = max(window * window_size, epoch_begin)
        end = min((window + 1) * window_size, epoch_begin + documents.positions)
        shift = self._start(epoch) - epoch_begin
        rows = documents.between(begin + shift, end + shift)

        # A document that the window's edge cuts stays at that edge, so that only a sequence's end ever cuts one.
        first = int(rows[0, 3] > 0)
        last = max(first, len(rows) - int(rows[-1, 4] <= rows[-1, 2]))
        order = draws(draw(self._seed, "documents", epoch, window), np.arange(last - first)).argsort()
        rows[first:last] = rows[first:last].take(order, axis=0)
        return rows, np.concatenate([[0], (rows[:, 4] - rows[:, 3]).cumsum()]) + begin


class TextShare(NamedTuple):
    tape: TextTape
    share: Fraction
    first: int
    """The position on its tape at which this stage begins."""


class MixedText:
    """One endless tape of all the text. Each `length` positions come from one source, and the sources take turns."""

    def __init__(self, sources: Sequence[TextShare], length: int) -> None:
        self._sources, self._length = sources, length
        self._edges = [0, *accumulate(whole_numbers([source.share for source in sources]))]

    def read(self, begin: int, end: int) -> Iterator[Span]:
        for number, low, high in _cut(begin, end, self._length):
            (tape, _, first), own = self._turn(number)
            start = (-(-first // self._length) + own) * self._length
            yield from tape.read_shuffled(start + low, start + high)

    def _turn(self, number: int) -> tuple[TextShare, int]:
        """The source of sequence `number`, and how many it has given before."""
        low, high = 0, len(self._sources)
        while high - low > 1:
            middle = (low + high) // 2
            share, whole = self._edges[middle] - self._edges[low], self._edges[high] - self._edges[low]
            is_lower, number = take_turns(number, share, whole)
            low, high = (low, middle) if is_lower else (middle, high)
        return self._sources[low], number


def take_turns(number: int, share: int, whole: int) -> tuple[bool, int]:
    """Whether turn `number` is the first side's, and how many turns its side has had before.

    Of any first n turns, the first side gets its share of n, rounded.
    """
    earlier, remainder = divmod(number * share + whole // 2, whole)
    return (True, earlier) if remainder + share >= whole else (False, number - earlier)


def whole_numbers(shares: Sequence[Fraction]) -> list[int]:
    """The least in the same ratios. With them no rounding drifts over a long run."""
    whole = sum(shares)
    scale = lcm(*((share / whole).denominator for share in shares))
    return [int(share * scale / whole) for share in shares]


def _cut(begin: int, end: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Each sequence that the positions [begin, end) touch, and the part of it that they cover."""
    while begin < end:
        number, low = divmod(begin, length)
        high = min(length, low + end - begin)
        yield number, low, high
        begin += high - low
