"""The first pass over media, which finds their flaws and notes each file's header and a draw of its bytes.

A catalog is the only thing in the cache that holds paths. It stands for as long as no file behind it is touched.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.arrays import Folder, append
from megatron_ernie.data.cache import Advance, Job, Manifest, Report, provide
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import DRAWS, draw, text_draw
from megatron_ernie.data.indexing.stamps import stamp_groups
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.records import Record, files_behind, read_records
from megatron_ernie.errors import DamagedRecordError, OnDamage, skipping
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.sequence.shapes import Modality

_RECORDS_AT_ONCE = 4096


class Item(NamedTuple):
    file: MediaFile
    header: Header
    draw: int
    """Of its bytes."""


@dataclass(frozen=True)
class Described:
    """A record with what its files hold. A pair always has a caption, which may be empty."""

    parts: tuple[str | Item, ...]
    paired: bool
    speaker: int
    """A draw of the name, or 0."""
    turns: Sequence[tuple[str, int]] = ()

    @property
    def items(self) -> list[Item]:
        return [part for part in self.parts if isinstance(part, Item)]

    @cached_property
    def draw(self) -> int:
        parts = [part if isinstance(part, str) else part.draw for part in self.parts]
        return draw(self.paired, self.speaker, parts, *map(list, self.turns))

    @property
    def held(self) -> int:
        """The draw that holds it out. It is its first file's, so a picture with two captions stays on one side."""
        return items[0].draw if (items := self.items) else self.draw


def describe(record: Record) -> Described:
    from megatron_ernie.media.probe import probe  # Text alone needs neither Pillow nor av.

    parts = [part if isinstance(part, str) else Item(part, probe(part), file_draw(part)) for part in record.parts]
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
    folder: Folder
    damage: Damage
    key: str
    """Names the records in their order."""
    content: int
    """The sum of their draws, which is the same in any order and however they are divided."""
    draw_range: tuple[int, int]
    modalities: Sequence[Modality]
    has_chats: bool

    @property
    def size(self) -> int:
        return self.damage.sound

    def record(self, number: int) -> Described:
        return self._read(number, number + 1)[0]

    def records(self) -> Iterator[Described]:
        for first in range(0, self.size, _RECORDS_AT_ONCE):
            yield from self._read(first, first + _RECORDS_AT_ONCE)

    def _read(self, first: int, last: int) -> list[Described]:
        offsets = self.folder.array("offsets", "<i8")[first : last + 1].tolist()
        lines = self.folder.array("records", "u1")[offsets[0] : offsets[-1]].tobytes()
        return list(map(_parse, lines.splitlines()))


def open_catalogs(paths: Sequence[Path], cache: Path, report: Report) -> list[Catalog]:
    """Of paths in `RECORD_FORMATS`. Those that the cache lacks are built, which reads every file."""
    groups = stamp_groups(paths, partial(_files_behind, cache))
    jobs = [Job(cache / "catalogs" / stamp, size, partial(_fill, own, size)) for own, stamp, size in groups]
    folders = provide(jobs, report)
    return [Catalog(each, Damage(**each.manifest["damage"]), **each.manifest["summary"]) for each in folders]


def file_draw(file: MediaFile) -> int:
    with file.open() as source:
        return int.from_bytes(hashlib.file_digest(source, "sha256").digest()[:8])  # type: ignore[call-overload]


def _files_behind(cache: Path, path: Path) -> Iterable[Path]:
    """Most files of chats name no media. It takes reading them to know, so the cache remembers it."""

    def look(*_: object) -> Manifest:
        damage: list[DamagedRecordError] = []  # It may be a missing file, which could still come.
        parts = (part for record in read_records(path, damage.append) for part in record.parts)
        return {"is_alone": all(isinstance(part, str) and not damage for part in parts) and not damage}

    if format_of(path) is not Format.JSON_LINES:
        return files_behind(path)
    (own,) = stamp_groups([path], lambda each: [each])
    (known,) = provide([Job(cache / "chats" / own.stamp, 1, look)])
    return [path] if known.manifest["is_alone"] else files_behind(path)


def _fill(paths: Sequence[Path], left: int, draft: Path, advance: Advance) -> Manifest:
    tally, damage, offsets = RecordTally(), Damage(), [0]
    with (draft / "records").open("wb") as file:
        for record in (record for path in paths for record in damage.sift(path, partial(_describe_all, path))):
            tally.add(record)
            offsets.append(offsets[-1] + file.write(_line(record)))
            size = min(left, sum(item.file.size or item.file.path.stat().st_size for item in record.items))
            left -= size
            advance(size)
    advance(left)
    append(draft / "offsets", np.array(offsets, "<i8"))
    return {"summary": tally.summary(), "damage": vars(damage)}


def _describe_all(path: Path, on_damage: OnDamage) -> Iterator[Described]:
    for record in read_records(path, on_damage):
        with skipping(on_damage):
            yield describe(record)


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
