"""Streams of packed sequences, addressed by global sample number. They hold no state, so any thread may read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import draws, spread
from megatron_ernie.data.indexing.shard import Shard
from megatron_ernie.data.streaming.bins import spread_evenly
from megatron_ernie.data.streaming.classes import MediaClass
from megatron_ernie.data.streaming.documents import Composer
from megatron_ernie.data.streaming.media_tape import Pick
from megatron_ernie.data.streaming.text_tape import MixedText, Span, TextTape, take_turns
from megatron_ernie.data.streaming.windows import Windows
from megatron_ernie.sequence.batch import Batch, Tally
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


class _Row(NamedTuple):
    """What one sequence holds."""

    picks: Sequence[Pick] = ()
    spans: Iterable[Span] = ()


class Stream(ABC):
    def __init__(self, shape: Shape, composer: Composer | None) -> None:
        self._shape, self._composer = shape, composer
        self._start, self._end = np.array([shape.start_id]), np.array([shape.end_id])

    def batch(self, samples: Sequence[int], level: float = 0.0) -> Batch:
        """On the CPU: a row for each sample number, then any further rows of theirs. The number -1 gives padding."""
        documents, tally = self._load(samples, level)
        return lay_out(documents, self._shape.seq_len, self._shape.mtp_depth, tally)

    def documents(self, samples: Sequence[int], level: float = 0.0) -> list[list[Piece | Document]]:
        """What each row holds. `level` is the place in the series of vision tokenizers, fractions included."""
        return self._load(samples, level)[0]

    @abstractmethod
    def _rows(self, sample: int) -> list[_Row]: ...

    def _load(self, samples: Sequence[int], level: float) -> tuple[list[list[Piece | Document]], Tally | None]:
        if min(samples, default=0) < PADDING:
            raise IndexError(f"There is no sample {min(samples)}.")
        own = [[_Row()] if sample == PADDING else self._rows(int(sample)) for sample in samples]
        rows = [each[0] for each in own] + [row for each in own for row in each[1:]]
        if not self._composer:
            return [list(map(self._piece, row.spans)) for row in rows], None
        media, records = (
            self._composer.documents([row.picks for row in rows], level),
            sum(len(row.picks) for row in rows),
        )
        tally = Tally(records, records - sum(map(len, media)))
        return [[*documents, *map(self._piece, row.spans)] for documents, row in zip(media, rows, strict=True)], tally

    def _piece(self, span: Span) -> Piece:
        """Position i of a document reads entry i of (start id, tokens, end id), and predicts those after it."""
        tokens, first, size, begin, end = span
        reach = end + self._shape.mtp_depth
        ids = tokens[first + max(begin - 1, 0) : first + min(reach, size)]
        parts = (self._start, ids, self._end)[begin > 0 : 2 + (reach > size)]
        # Always a copy: a view would keep its shard's file open.
        return Piece(np.concatenate(parts), end - begin)


class TrainStream(Stream):
    """Endless. Without media, sample n is the n-th sequence of the text."""

    def __init__(self, text: MixedText, windows: Windows | None, shape: Shape, composer: Composer) -> None:
        super().__init__(shape, composer if windows else None)
        self._text, self._windows = text, windows

    def _rows(self, sample: int) -> list[_Row]:
        if not self._windows:
            return [_Row((), self._text.read(sample * self._shape.seq_len, (sample + 1) * self._shape.seq_len))]
        return [
            _Row(picks, [span for begin, end in ranges for span in self._text.read(begin, end)])
            for picks, ranges in self._windows.sample(sample)
        ]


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
        super().__init__(shape, composer if classes else None)
        self._tape = TextTape([shards], shape.seq_len, seed=0)
        self._positions = sum(shard.positions for shard in shards)
        self._text_sequences = -(-self._positions // shape.seq_len)
        self._media, self._leading = _pack_all(classes, shape.seq_len)
        self.sequences = self._text_sequences + len(self._media)

    def _rows(self, sample: int) -> list[_Row]:
        if sample >= self.sequences:
            raise IndexError(f"There is no sample {sample} among {self.sequences} validation sequences.")
        # First come a sequence of text and those that hold every class, however small. Then both take turns.
        text = min(1, self._text_sequences)
        if sample < text:
            return [self._text(sample)]
        if sample < (head := text + self._leading):
            return [_Row(self._media[sample - text])]
        is_text, number = take_turns(sample - head, self._text_sequences - text, self.sequences - head)
        return [self._text(text + number) if is_text else _Row(self._media[self._leading + number])]

    def _text(self, number: int) -> _Row:
        length = self._shape.seq_len
        full = self._positions // length
        begin = (spread(number, full) if number < full else number) * length
        return _Row((), self._tape.read(begin, min(begin + length, self._positions)))


def _pack_all(classes: Sequence[MediaClass], seq_len: int) -> tuple[list[list[Pick]], int]:
    """The sequences of all documents in order, and how many at the start it takes to hold every class."""
    picks = [
        Pick(source, 0, row, seed)
        for number, source in enumerate(classes)
        for row, seed in enumerate(draws(number, np.arange(source.counts[0])).tolist())
    ]
    lengths = [length for source in classes for length in source.documents(0)[:]["length"].tolist()]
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
