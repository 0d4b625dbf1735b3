"""The folder of work in progress, and the note that the scan leaves in it for every document."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

from megatron_ernie.data.curation.pieces import content_of
from megatron_ernie.data.curation.plan import Plan
from megatron_ernie.data.curation.settings import PrepareConfig

OFFSET_BITS = 40
"""A document's id is its span's number, above this many bits of its note's offset. So ids rise in input order."""


class Removal(NamedTuple):
    step: str
    reason: str
    detail: str


class Note(NamedTuple):
    place: int | str
    """As a `Document`'s."""
    removal: Removal | None
    digest: str = ""
    """Equal for exact copies."""
    modalities: Sequence[str] = ()
    """Of its media."""
    is_pair: bool = False
    signature: str = ""
    """In Base64: of a pair's picture, or else of the text."""

    def line(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def parse(cls, line: bytes) -> "Note":
        place, removal, *rest = json.loads(line)
        return cls(place, removal and Removal(*removal), *rest)


class Scanned(NamedTuple):
    """Where a span's documents lie in the files of its chunk's scan."""

    offset: int
    """Of its first note."""
    first: int
    """The documents before it."""
    documents: int
    damaged: int
    """Of those."""
    unreadable: int
    """Damaged records that gave no document, and so have no note."""
    lines: int


@dataclass(frozen=True)
class Work:
    """What every worker knows."""

    config: PrepareConfig
    plan: Plan
    folder: Path
    key: str
    """Changes with the settings and the input. Only a scan, which has its own name, is of use after such a change."""
    scanned: Sequence[Scanned] = ()
    first_lines: Sequence[int] = ()
    """Both for each span, once all are scanned."""

    @property
    def scans(self) -> list[Path]:
        return [self.scan(chunk) for chunk in range(len(self.plan.chunks))]

    @property
    def tokenizers(self) -> Path:
        return self.folder / self.key / "tokenizers"

    @property
    def benchmarks(self) -> Path:
        return self.folder / self.key / "benchmarks"

    def scan(self, chunk: int) -> Path:
        return self.folder / "scans" / self.plan.names[chunk]

    def piece(self, kind: str, number: int) -> Path:
        return self.folder / self.key / kind / str(number)

    def pieces(self, kind: str, count: int) -> list[Path]:
        return [self.piece(kind, number) for number in range(count)]

    def with_scans(self) -> Self:
        scanned, lines = [Scanned(*fields) for scan in self.scans for fields in content_of(scan)["spans"]], [1]
        for (span, following), each in zip(pairwise(self.plan.spans), scanned, strict=False):
            lines.append(lines[-1] + each.lines if following.path == span.path else 1)
        return replace(self, scanned=scanned, first_lines=lines)

    def notes(self, span: int) -> Iterator[tuple[int, Note]]:
        """The span's documents' ids and notes."""
        with (self.scan(self.plan.chunk_of(span)) / "notes").open("rb") as file:
            file.seek(self.scanned[span].offset)
            for _ in range(self.scanned[span].documents):
                yield span << OFFSET_BITS | file.tell(), Note.parse(file.readline())

    def note(self, document: int) -> Note:
        span, offset = divmod(document, 2**OFFSET_BITS)
        with (self.scan(self.plan.chunk_of(span)) / "notes").open("rb", buffering=2**10) as file:
            file.seek(offset)
            return Note.parse(file.readline())

    def where(self, document: int, note: Note) -> str:
        if isinstance(note.place, str):
            return note.place
        span = document >> OFFSET_BITS
        return f"{self.plan.spans[span].path}, line {self.first_lines[span] + note.place}"
