"""One pass over the media, which finds their flaws and notes each file's header and a draw of its bytes.

A catalog is the only thing in the cache that holds paths. It stands for as long as no file behind it is touched.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.cache import Advance, Job, Manifest, provide, read_manifest
from megatron_ernie.data.draws import DRAWS, digest, draw, text_draw
from megatron_ernie.data.indexing import survey
from megatron_ernie.data.indexing.shard import mapped
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.records import Record, files_behind, read_records
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.sequence.shapes import Modality

CATALOG_BYTES = 2**28
"""Small tars and folders share a catalog, up to about this size."""


class Item(NamedTuple):
    file: MediaFile
    header: Header
    draw: int
    """Of its bytes."""


class Described(NamedTuple):
    """A record with what its files hold. A pair always has a caption, which may be empty."""

    parts: tuple[str | Item, ...]
    paired: bool
    speaker: int
    """A draw of the name, or 0."""
    turns: Sequence[tuple[str, int]] = ()

    @property
    def items(self) -> list[Item]:
        return [part for part in self.parts if isinstance(part, Item)]

    @property
    def draw(self) -> int:
        parts = [part if isinstance(part, str) else part.draw for part in self.parts]
        return draw(self.paired, self.speaker, parts, *map(list, self.turns))

    @property
    def held(self) -> int:
        """The draw that holds it out. It is its first file's, so a picture with two captions stays on one side."""
        return items[0].draw if (items := self.items) else self.draw


def describe(record: Record) -> Described:
    from megatron_ernie.media.probe import probe  # Text alone needs neither Pillow nor av.

    parts = [part if isinstance(part, str) else Item(part, probe(part), _file_draw(part)) for part in record.parts]
    caption = [""] * (record.paired and len(parts) == 1)
    speaker = text_draw(record.speaker) if record.speaker else 0
    return Described((*parts, *caption), record.paired, speaker, record.turns)


class RecordTally:
    """Sums up records."""

    def __init__(self) -> None:
        self._order, self._sum, self._lowest, self._highest = hashlib.sha256(), 0, DRAWS, 0
        self._modalities: set[str] = set()
        self._has_chats = False

    def add(self, record: Described) -> None:
        own, held = record.draw, record.held
        self._order.update(own.to_bytes(8))
        self._sum, self._lowest, self._highest = self._sum + own, min(self._lowest, held), max(self._highest, held)
        self._modalities |= {"text" if isinstance(part, str) else part.header.modality for part in record.parts if part}
        self._has_chats |= bool(record.turns)

    def summary(self) -> Manifest:
        return {
            "key": self._order.hexdigest()[:32],
            "content": self._sum,
            "draw_range": (self._lowest, self._highest),
            "modalities": sorted(self._modalities | {"text"} if self._has_chats else self._modalities),
            "has_chats": self._has_chats,
        }


@dataclass(frozen=True, eq=False)
class Catalog:
    folder: Path
    key: str
    """Names the records in their order."""
    content: int
    """The sum of their draws, which is the same in any order and however they are divided."""
    draw_range: tuple[int, int]
    modalities: Sequence[Modality]
    size: int
    """How many there are."""
    has_chats: bool = False

    def record(self, number: int) -> Described:
        begin, end = mapped(self, "offsets", "<i8")[number : number + 2].tolist()
        return _parse(mapped(self, "records", "u1")[begin:end].tobytes())

    def records(self) -> Iterator[Described]:
        with reading(self.folder), (self.folder / "records").open("rb") as file:
            yield from map(_parse, file)


def open_catalogs(paths: Sequence[Path], cache: Path, report: Callable[[float], None]) -> list[Catalog]:
    """Of paths in `RECORD_FORMATS`. Those that the cache lacks are built, which reads every file."""
    jobs, waiting, stamps, total = {}, [], [], 0
    for number, path in enumerate(paths, 1):
        stamp, size = _stamp(path)
        waiting.append(path)
        stamps.append(stamp)
        total += size
        # Each path decides by itself whether it ends a catalog, so a change in one leaves the others' as they are.
        if number == len(paths) or draw(path.name, size) / DRAWS < size / CATALOG_BYTES:
            jobs[cache / "catalogs" / digest(stamps)] = Job(total, partial(_fill, waiting, total))
            waiting, stamps, total = [], [], 0
    provide(jobs, report)
    manifests = {entry: read_manifest(entry) for entry in jobs}
    return [Catalog(entry, **manifest["summary"], size=manifest["size"]) for entry, manifest in manifests.items()]


def _stamp(path: Path) -> tuple[str, int]:
    """What changes whenever the records of `path` do, and their files' bytes."""
    hasher, size = hashlib.sha256(), 0
    for file in files_behind(path):
        with reading(file):
            stat = file.stat()
        is_young = stat.st_size and time.time() - stat.st_ctime <= survey.SETTLING_SECONDS
        hasher.update(repr((str(file.absolute()), survey.marks(stat), is_young and _young_draw(file))).encode())
        size += stat.st_size
    return hasher.hexdigest(), size


def _young_draw(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_draw(file: MediaFile) -> int:
    with file.open() as source:
        return int.from_bytes(hashlib.file_digest(source, "sha256").digest()[:8])  # type: ignore[call-overload]


def _fill(paths: Sequence[Path], left: int, draft: Path, advance: Advance) -> Manifest:
    tally, offsets = RecordTally(), [0]
    with (draft / "records").open("wb") as file:
        for record in (describe(record) for path in paths for record in read_records(path)):
            tally.add(record)
            offsets.append(offsets[-1] + file.write(_line(record)))
            size = min(left, sum(item.file.size or item.file.path.stat().st_size for item in record.items))
            left -= size
            advance(size)
    advance(left)
    np.array(offsets, "<i8").tofile(draft / "offsets")
    return {"summary": tally.summary(), "size": len(offsets) - 1}


def _line(record: Described) -> bytes:
    def fields(item: Item) -> list[object]:
        file = item.file
        return [str(file.path.absolute()), file.offset, file.size, file.member, item.header, item.draw]

    parts = [part if isinstance(part, str) else fields(part) for part in record.parts]
    return json.dumps([parts, record.paired, record.speaker, *record.turns]).encode() + b"\n"


def _parse(line: bytes) -> Described:
    def item(path: str, offset: int, size: int | None, member: str, header: list, draw: int) -> Item:
        return Item(MediaFile(Path(path), offset, size, member), Header(*header), draw)

    parts, paired, speaker, *turns = json.loads(line)
    return Described(tuple(part if isinstance(part, str) else item(*part) for part in parts), paired, speaker, turns)
