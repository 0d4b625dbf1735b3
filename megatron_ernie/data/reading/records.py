"""Records of media and text, from tar shards, folders, a metadata.jsonl, or JSON lines of documents or chats."""

import fnmatch
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron_ernie.data.reading.captions import Caption, CaptionFiles
from megatron_ernie.data.reading.chats import read_chats
from megatron_ernie.data.reading.formats import METADATA, Format, format_of, reading
from megatron_ernie.data.reading.listings import Named, locator, read_interleaved, read_metadata
from megatron_ernie.data.reading.tar import read_tar
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import MediaFile, modality_of
from megatron_ernie.tokenizers.chat import Turn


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


_Draft = Callable[[], Record]
"""Makes one record, so that a flaw in it need not end the reading of the others."""


def read_records(path: Path, complain: Callable[[UserError], None] | None = None) -> Iterator[Record]:
    """The records of what `find_files` returned in one of RECORD_FORMATS. No media file is opened.

    A record with a bad caption or a missing file is an error, or is left out and told to `complain` if that is given.
    """
    readers = {Format.TAR: _tar, Format.METADATA: _metadata, Format.INTERLEAVED: _interleaved, Format.MEDIA: _folder}
    readers[Format.JSON_LINES] = _chats
    format, empty = format_of(path), True
    if format not in readers:
        raise ValueError(f"{path} is not in a format of records.")
    with reading(path):
        for draft in readers[format](path):
            empty = False
            try:
                record = draft()
            except UserError as error:
                if complain is None:
                    raise
                complain(error)
            else:
                yield record
    if empty:
        raise UserError(f"{path} is empty: it holds no image, video or sound in a known format. Fill it or remove it.")


def files_behind(path: Path) -> Iterator[Path]:
    """Every file that the records of `path` come from. While none of them changes, the records do not."""
    format = format_of(path)
    with reading(path):
        if format is Format.MEDIA:
            folder, media, captions, metadata = _list_folder(path)
            yield from (folder / name for file in media for name in (file, *captions.of(file).values()))
            yield from metadata
            return
    yield path
    if format is not Format.TAR:
        yield from (part.path for record in read_records(path) for part in record.parts if isinstance(part, MediaFile))


def _pair(file: MediaFile, caption: Caption, where: str | None = None) -> Record:
    return Record((file, caption.text) if caption.text else (file,), True, caption.speaker, where or str(file))


def _tar(path: Path) -> Iterator[_Draft]:
    def record(file: MediaFile, read_caption: Callable[[], Caption]) -> Record:
        return _pair(file, read_caption())

    return (partial(record, *member) for member in read_tar(path))


def _metadata(path: Path) -> Iterator[_Draft]:
    locate = locator(path)

    def record(where: str, named: Named, caption: Caption) -> Record:
        return _pair(locate(named, where), caption, where)

    return (partial(record, *line) for line in read_metadata(path))


def _interleaved(path: Path) -> Iterator[_Draft]:
    locate = locator(path)

    def record(where: str, parts: list[str | Named], speaker: str | None) -> Record:
        located = tuple(part if isinstance(part, str) else locate(part, where) for part in parts)
        return Record(located, False, speaker, where)

    return (partial(record, *line) for line in read_interleaved(path))


def _chats(path: Path) -> Iterator[_Draft]:
    locate = locator(path)

    def record(where: str, turns: list[Turn]) -> Record:
        parts = tuple(part if isinstance(part, str) else locate(part, where) for turn in turns for part in turn.parts)
        return Record(parts, False, None, where, tuple((turn.role, len(turn.parts)) for turn in turns))

    return (partial(record, *line) for line in read_chats(path))


def _folder(path: Path) -> Iterator[_Draft]:
    folder, media, captions, metadata = _list_folder(path)
    listed = {named.path: caption for file in metadata for _, named, caption in read_metadata(file)}

    def load(name: str, most: int) -> tuple[str, bytes]:
        with reading(folder / name), (folder / name).open("rb") as file:
            return file.name, file.read(min(most, os.fstat(file.fileno()).st_size))

    def record(name: str) -> Record:
        return _pair(MediaFile(folder / name), listed.get(name) or captions.read(name, load))

    return (partial(record, name) for name in media)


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
