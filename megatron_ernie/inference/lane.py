"""One document on its way into the cache. Its positions, mask and media are those that training's `lay_out` gives."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron_ernie.inference.cache import count_pages
from megatron_ernie.sequence.document import Document, Drawn, Piece, Seen
from megatron_ernie.sequence.layout import lay_out


class Layout:
    """A document with media, on the host. What is yet to be generated has its rows here, with blank inputs."""

    def __init__(self, document: Document) -> None:
        ends = np.cumsum([part.length for part in document]).tolist()
        batch = lay_out([[document]], ends[-1])
        self.positions = batch.positions[0].numpy()
        # Nothing follows a generated video here, so no row has a second interval.
        self.intervals = np.ascontiguousarray(batch.intervals[0, :, 0].numpy().T)
        """[2, rows]: the rows [start, end) that see each row."""
        self.media = {
            kind: (each.rows.numpy(), {name: value.numpy() for name, value in each.values.items()})
            for kind, each in batch.media.items()
        }
        parts = list(zip(document, ends, strict=True))
        self.pictures_end = max((end for part, end in parts if isinstance(part, Seen | Drawn)), default=0)
        self.media_end = max(end for part, end in parts if not isinstance(part, Piece))

    def group_end(self, end: int) -> int:
        """The first place from `end` on that divides no rows which see each other."""
        starts = self.intervals[0]
        return end if end >= self.pictures_end else int(starts.searchsorted(starts[end - 1], "right"))

    def media_between(self, start: int, end: int) -> Iterator[tuple[str, np.ndarray, dict[str, np.ndarray]]]:
        """Each kind that these rows have, with its rows and their values."""
        for kind, (rows, values) in self.media.items():
            first, last = rows.searchsorted((start, end)).tolist()
            if first < last:
                yield kind, rows[first:last], {name: value[first:last] for name, value in values.items()}


class Lane:
    def __init__(self, document: Document, known: int, positions: int) -> None:
        """The inputs of the first `known` rows are given, and at most `positions` rows will be cached."""
        self.document, self.positions, self.page_count = document, positions, count_pages(positions)
        self.tokens: list[int] = []
        """One for each row whose input is known. It is 0 where media give the input."""
        for part in document:
            self.tokens += part.tokens.tolist() if isinstance(part, Piece) else [0] * part.length
        del self.tokens[known:]
        self.cached = 0
        self.pages = np.empty(0, np.int32)
        self.layout: Layout | None = None
        self.pictures_end = self.media_end = self.shift = 0
        """After the last picture, a row's index in Uni-RoPE is its number plus `shift`."""

    def start(self, pages: np.ndarray) -> None:
        """Only now is it laid out, so that a request takes little memory while it waits."""
        self.pages = pages
        if len(self.document) > 1:
            self.layout = layout = Layout(self.document)
            self.pictures_end, self.media_end = layout.pictures_end, layout.media_end
            self.shift = int(layout.positions[-1, 0]) + 1 - len(layout.positions)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    def reach(self, count: int) -> int:
        """The end of the next `count` unread rows, and of all rows that they see."""
        end = min(self.cached + count, len(self.tokens))
        return self.layout.group_end(end) if self.layout else end

    def span(self, end: int) -> "Span":
        return Span(self.tokens[self.cached : end], self.cached, self)

    def extend(self, kind: str, name: str, inputs: np.ndarray) -> None:
        """Fill in the `inputs` [rows, ...] of the next rows, which are media of that `kind`."""
        assert self.layout
        rows, values = self.layout.media[kind]
        values[name][rows.searchsorted(len(self.tokens)) :][: len(inputs)] = inputs
        self.tokens += [0] * len(inputs)


class Span(NamedTuple):
    """The consecutive rows of a lane that one step reads."""

    tokens: list[int]
    start: int
    lane: Lane

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def decodes(self) -> bool:
        """Whether it is one or two rows that see all before them. A tile of attention would be wasted on so few."""
        return len(self.tokens) <= 2 and self.start >= self.lane.pictures_end

    def seen_by(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row of the lane up to its end, the rows [start, end) of this span that see it."""
        if self.lane.layout and self.start < self.lane.pictures_end:
            starts, ends = (self.lane.layout.intervals[:, : self.end] - self.start).clip(0, len(self.tokens))
            return starts, ends
        return np.arange(-self.start, len(self.tokens)).clip(0), np.full(self.end, len(self.tokens))
