"""Streams of packed sequences, addressed by global sample number. They hold no state, so any thread may read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import draws, spread
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.streaming.classes import MediaClass
from megatron_ernie.data.streaming.documents import Composer
from megatron_ernie.data.streaming.packing import MixedText, Span, Tape, take_turns
from megatron_ernie.data.streaming.windows import Pick, Windows, spread_evenly
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.document import Document, Piece
from megatron_ernie.sequence.layout import lay_out

PADDING = -1
"""The sample number of a sequence with nothing in it."""


class Shape(NamedTuple):
    """What a stream needs to make a batch of documents."""

    seq_len: int
    mtp_depth: int
    start_id: int
    end_id: int


class Stream(ABC):
    def __init__(self, shape: Shape, composer: Composer | None) -> None:
        self._shape, self._composer = shape, composer
        self._start, self._end = np.array([shape.start_id]), np.array([shape.end_id])

    def batch(self, samples: Sequence[int], level: float = 0.0) -> Batch:
        """One row for each sample number, on the CPU. The number -1 gives a row of padding."""
        return lay_out(self.documents(samples, level), self._shape.seq_len, self._shape.mtp_depth)

    def documents(self, samples: Sequence[int], level: float = 0.0) -> list[list[Piece | Document]]:
        """What each sample holds. `level` is the place in the series of vision tokenizers, fractions included."""
        if min(samples, default=0) < PADDING:
            raise IndexError(f"There is no sample {min(samples)}.")
        contents = [((), ()) if sample == PADDING else self._contents(int(sample)) for sample in samples]
        picks = [picks for picks, _ in contents]
        media = self._composer.documents(picks, level) if self._composer else [[] for _ in picks]
        return [[*documents, *map(self._piece, spans)] for documents, (_, spans) in zip(media, contents, strict=True)]

    @abstractmethod
    def _contents(self, sample: int) -> tuple[Sequence[Pick], Iterable[Span]]: ...

    def _piece(self, span: Span) -> Piece:
        """Position i of a document reads entry i of (start id, tokens, end id), and predicts those after it."""
        ids, begin, end = span
        reach = end + self._shape.mtp_depth
        parts = [self._start, ids[:reach]] if begin == 0 else [ids[begin - 1 : reach]]
        if reach > len(ids):
            parts.append(self._end)
        # Always a copy: a view would keep its shard's file open.
        return Piece(np.concatenate(parts), end - begin)


class TrainStream(Stream):
    """Endless. Without media, sample n is the n-th sequence of the text."""

    def __init__(self, text: MixedText, windows: Windows | None, shape: Shape, composer: Composer) -> None:
        super().__init__(shape, composer if windows else None)
        self._text, self._windows = text, windows

    def _contents(self, sample: int) -> tuple[Sequence[Pick], Iterable[Span]]:
        if not self._windows:
            return (), self._text.read(sample * self._shape.seq_len, (sample + 1) * self._shape.seq_len)
        picks, ranges = self._windows.sequence(sample)
        return picks, (span for begin, end in ranges for span in self._text.read(begin, end))


class ValidStream(Stream):
    """Every position once, in `sequences` samples, of which any prefix is a fair sample.

    Text has sequences of its own, so that its loss does not depend on the media beside it.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        shape: Shape,
        classes: Sequence[MediaClass] = (),
        composer: Composer | None = None,
    ) -> None:
        super().__init__(shape, composer)
        self._tape = Tape([shards], shape.seq_len, seed=0)
        self._positions = sum(shard.positions for shard in shards)
        self._text_sequences = -(-self._positions // shape.seq_len)
        self._media, self._leading = _pack_all(classes, shape.seq_len)
        self.sequences = self._text_sequences + len(self._media)

    def _contents(self, sample: int) -> tuple[Sequence[Pick], Iterable[Span]]:
        if sample >= self.sequences:
            raise IndexError(f"There is no sample {sample} among {self.sequences} validation sequences.")
        # First come a sequence of text and those that hold every class, however small. Then both take turns.
        text = min(1, self._text_sequences)
        if sample < text:
            return (), self._text(sample)
        if sample < (head := text + self._leading):
            return self._media[sample - text], ()
        is_text, number = take_turns(sample - head, self._text_sequences - text, self.sequences - head)
        return ((), self._text(text + number)) if is_text else (self._media[self._leading + number], ())

    def _text(self, number: int) -> Iterable[Span]:
        length = self._shape.seq_len
        full = self._positions // length
        begin = (spread(number, full) if number < full else number) * length
        return self._tape.read(begin, min(begin + length, self._positions))


def _pack_all(classes: Sequence[MediaClass], seq_len: int) -> tuple[list[list[Pick]], int]:
    """The sequences of all documents in order, and how many at the start it takes to hold every class."""
    picks = [
        Pick(source, 0, row, seed)
        for number, source in enumerate(classes)
        for row, seed in enumerate(draws(number, np.arange(source.counts[0])).tolist())
    ]
    lengths = [length for source in classes for length in source.documents(0)["length"].tolist()]
    packed = spread_evenly(lengths, -(-sum(lengths) // seq_len), seq_len)
    leading: list[list[Pick]] = []
    others: list[list[Pick]] = []
    held: set[MediaClass] = set()
    for place in range(len(packed)):
        sequence = [picks[number] for number in packed[spread(place, len(packed))]]
        sources = {pick.source for pick in sequence}
        (others if sources <= held else leading).append(sequence)
        held |= sources
    return [*leading, *filter(None, others)], len(leading)
