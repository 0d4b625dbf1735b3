"""The folder of work in progress, and the note that the scan leaves in it for every document."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.cache import read_manifest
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
    lines: int


@dataclass(frozen=True)
class Work:
    """What every worker knows. A task's result is a folder that appears all at once, so what is there is done."""

    config: PrepareConfig
    plan: Plan
    folder: Path

    def scan(self, chunk: int) -> Path:
        return self.folder / "scans" / self.plan.names[chunk]

    def entry(self, kind: str, number: int) -> Path:
        return self.folder / kind / str(number)

    @cached_property
    def scanned(self) -> list[Scanned]:
        """For each span, once all are scanned."""
        manifests = (read_manifest(self.scan(chunk)) for chunk in range(len(self.plan.chunks)))
        return [Scanned(*fields) for manifest in manifests for fields in manifest["spans"]]

    @cached_property
    def first_lines(self) -> list[int]:
        spans, lines = self.plan.spans, [1]
        for number in range(1, len(spans)):
            goes_on = spans[number].path == spans[number - 1].path
            lines.append(lines[-1] + self.scanned[number - 1].lines if goes_on else 1)
        return lines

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
