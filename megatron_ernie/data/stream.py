"""Streams of packed sequences, addressed by global sample number. They hold no state, so any thread may read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.draws import draw, spread
from megatron_ernie.data.packing import Span, Tape
from megatron_ernie.data.shard import Shard
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.sequence.layout import Piece, lay_out

PADDING = -1
"""The sample number of a sequence with nothing in it."""


class Source(NamedTuple):
    variants: list[list[Shard]]
    """Its shards, once for each dropout variant."""
    share: int
    """Its weight in the mixture, as a whole number so that no rounding drifts over a long run."""


class Shape(NamedTuple):
    """What a stream needs to make a batch of documents."""

    seq_len: int
    mtp_depth: int
    start_id: int
    end_id: int


class Stream(ABC):
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._start, self._end = np.array([shape.start_id]), np.array([shape.end_id])

    def batch(self, samples: Sequence[int]) -> Batch:
        """One row for each sample number, on the CPU. The number -1 gives a row of padding."""
        if min(samples, default=0) < PADDING:
            raise IndexError(f"There is no sample {min(samples)}.")
        rows = [[] if sample == PADDING else list(map(self._piece, self._spans(int(sample)))) for sample in samples]
        return lay_out(rows, self._shape.seq_len, self._shape.mtp_depth)

    @abstractmethod
    def _spans(self, sample: int) -> Iterable[Span]: ...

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
    """Endless and full. Each sequence comes from one source, and the sources take turns by their shares."""

    def __init__(self, sources: Sequence[Source], shape: Shape, seed: int) -> None:
        super().__init__(shape)
        self._tapes = [Tape(source.variants, shape.seq_len, draw(seed, index)) for index, source in enumerate(sources)]
        self._edges = [0, *accumulate(source.share for source in sources)]

    def _spans(self, sample: int) -> Iterable[Span]:
        # Halve the sources until one is left. Of any first n samples, the lower half gets its share of n, rounded.
        low, high = 0, len(self._tapes)
        while high - low > 1:
            middle = (low + high) // 2
            share, whole = self._edges[middle] - self._edges[low], self._edges[high] - self._edges[low]
            earlier, remainder = divmod(sample * share + whole // 2, whole)
            if remainder + share >= whole:
                sample, high = earlier, middle
            else:
                sample, low = sample - earlier, middle
        return self._tapes[low].sequence(sample)


class ValidStream(Stream):
    """Every position once, in `sequences` samples. Only the last has padding, and any prefix is a fair sample."""

    def __init__(self, shards: Sequence[Shard], shape: Shape) -> None:
        super().__init__(shape)
        self._tape = Tape([shards], shape.seq_len, seed=0)
        self._positions = sum(shard.positions for shard in shards)
        self.sequences = -(-self._positions // shape.seq_len)

    def _spans(self, sample: int) -> Iterable[Span]:
        if sample >= self.sequences:
            raise IndexError(f"There is no sample {sample} among {self.sequences} validation sequences.")
        length = self._shape.seq_len
        full = self._positions // length
        begin = (spread(sample, full) if sample < full else sample) * length
        return self._tape.read(begin, min(begin + length, self._positions))


@dataclass(frozen=True)
class IndexedCorpus:
    """A corpus whose tokens are on disk."""

    sources: list[Source]
    valid: list[Shard]
    start_id: int
    end_id: int
    fingerprint: str
    """Changes with the training documents, their tokens or their weights, and not with paths, times or formats."""
    valid_fingerprint: str = ""
    """The same for `data.valid`."""

    @property
    def train_tokens(self) -> int:
        """The positions in the first epoch of every source."""
        return sum(shard.positions for source in self.sources for shard in source.variants[0])

    @property
    def valid_tokens(self) -> int:
        return sum(shard.positions for shard in self.valid)

    def train_stream(self, seq_len: int, mtp_depth: int, seed: int) -> TrainStream:
        return TrainStream(self.sources, Shape(seq_len, mtp_depth, self.start_id, self.end_id), seed)

    def valid_stream(self, seq_len: int, mtp_depth: int) -> ValidStream | None:
        shape = Shape(seq_len, mtp_depth, self.start_id, self.end_id)
        return ValidStream(self.valid, shape) if self.valid_tokens else None
