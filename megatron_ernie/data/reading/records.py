"""Records of media and text, from tar shards, folders, a metadata.jsonl, or JSON lines of documents or chats."""

import fnmatch
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from megatron_ernie.data.reading.captions import Caption, CaptionFiles
from megatron_ernie.data.reading.chats import chat_in
from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.formats import METADATA, Format, format_of
from megatron_ernie.data.reading.lines import read_objects
from megatron_ernie.data.reading.links import Bounds
from megatron_ernie.data.reading.listings import Listed, Named, interleaved_in, locator, pair_in
from megatron_ernie.data.reading.tar import read_tar
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, ignore, refuse, skipping
from megatron_ernie.media.file import MediaFile, modality_of

_LISTINGS = {
    Format.METADATA: (pair_in, ("file_name", "text")),
    Format.INTERLEAVED: (interleaved_in, ("content",)),
    Format.JSON_LINES: (chat_in, ("messages",)),
}
"""What reads a line, and the keys that a message shows as an example."""


@dataclass(frozen=True, slots=True)
class Record:
    parts: tuple[str | MediaFile, ...]
    """Of a pair, (file, caption) or just (file,). No text is empty."""
    paired: bool
    """False for an interleaved document, whose parts come in their order."""
    speaker: str | None
    where: str
    """Its place, for messages."""
    turns: tuple[tuple[str, int], ...] = ()
    """Of a chat or a task: each turn's role, and how many of the parts it has."""


def read_records(path: Path, on_damage: OnDamage = refuse) -> Iterator[Record]:
    """The records of what `find_files` returned in one of RECORD_FORMATS: at least one, unless some were damaged.

    No media file is opened, so their damage shows later: `probe` and every decoder raise `DamagedRecordError`.
    """
    if (format := format_of(path)) is None or format not in (Format.TAR, Format.MEDIA, *_LISTINGS):
        raise ValueError(f"{path} is not in a format of records.")
    empty = True

    def note(error: DamagedRecordError) -> None:
        nonlocal empty
        empty = False
        on_damage(error)

    with reading(path):
        for record in {Format.TAR: _tar, Format.MEDIA: _folder}.get(format, _listing)(path, note):
            empty = False
            yield record
    if empty:
        raise UserError(f"{path} is empty: it holds no image, video or sound in a known format. Fill it or remove it.")


def files_behind(path: Path) -> Iterator[Path]:
    """Every file that the records of `path` come from. While none of them changes, the records do not.

    Damaged records are left for `read_records` to report.
    """
    format = format_of(path)
    with reading(path):
        if format is Format.MEDIA:
            folder, media, captions, metadata = _list_folder(path)
            yield from (folder / name for file in media for name in (file, *captions.of(file).values()))
            yield from metadata
            return
    yield path
    if format is not Format.TAR:
        parts = (part for record in read_records(path, ignore) for part in record.parts)
        yield from (part.path for part in parts if isinstance(part, MediaFile))


def read_listing(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, Listed]]:
    """Each line of a metadata.jsonl, or of interleaved documents, chats or tasks, after its place for messages."""
    read, keys = _LISTINGS[format_of(path) or Format.JSON_LINES]
    for where, fields in read_objects(path, keys, on_damage):
        with skipping(on_damage):
            if (line := read(fields, where)).parts:
                yield where, line


def _pair(file: MediaFile, caption: Caption) -> Record:
    return Record((file, caption.text) if caption.text else (file,), True, caption.speaker, str(file))


def _tar(path: Path, on_damage: OnDamage) -> Iterator[Record]:
    return (_pair(file, caption) for file, caption in read_tar(path, on_damage))


def _listing(path: Path, on_damage: OnDamage) -> Iterator[Record]:
    locate = locator(path)
    for where, line in read_listing(path, on_damage):
        with skipping(on_damage):
            parts = tuple(part if isinstance(part, str) else locate(part, where) for part in line.parts)
            yield Record(parts, line.paired, line.speaker, where, line.turns)


def _folder(path: Path, on_damage: OnDamage) -> Iterator[Record]:
    folder, media, captions, metadata = _list_folder(path)
    listed, flaws = _captions_in(tuple((file, file.stat().st_ctime_ns, file.stat().st_size) for file in metadata))
    bounds = Bounds(folder)

    def load(name: str, most: int) -> tuple[str, bytes]:
        bounds.check_file(caption := folder / name)
        with caption.open("rb") as file:
            return file.name, file.read(min(most, os.fstat(file.fileno()).st_size))

    for name in media:
        bounds.check_file(file := folder / name)
        with skipping(on_damage):
            if flaws and name not in listed and not captions.of(name):
                raise DamagedRecordError(f"{file} may have lost its caption: {flaws[0]}")
            yield _pair(MediaFile(file), listed.get(name) or captions.read(name, load))


@lru_cache(maxsize=1)
def _captions_in(metadata: tuple[tuple[Path, int, int], ...]) -> tuple[dict[str, Caption], list[DamagedRecordError]]:
    """Given with each file's change time and size. A folder's files may come one by one, and each asks."""
    captions, flaws = {}, list[DamagedRecordError]()
    for _, line in (each for file, _, _ in metadata for each in read_listing(file, flaws.append)):
        named, *text = line.parts
        assert isinstance(named, Named)
        captions[named.path] = Caption("".join(map(str, text)), line.speaker)
    return captions, flaws[:1]


def _list_folder(path: Path) -> tuple[Path, list[str], CaptionFiles, list[Path]]:
    """The folder, the names of the media that `path` stands for, their captions, and the folder's metadata.jsonl."""
    folder = path if path.is_dir() else path.parent
    if path.is_file():
        # Without listing the folder, which may hold a million others.
        media = [path.name]
        beside = [stem + ending for stem in (path.stem, path.name) for ending in (".txt", ".TXT", ".json", ".JSON")]
        names = [name for name in (*beside, METADATA) if os.path.isfile(folder / name)]  # noqa: PTH113 (never raises)
    else:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if not entry.name.startswith(".") and not entry.is_dir())
        media = [name for name in (names if folder is path else fnmatch.filter(names, path.name)) if modality_of(name)]
    return folder, media, CaptionFiles(names), [folder / name for name in names if name.lower() == METADATA]
