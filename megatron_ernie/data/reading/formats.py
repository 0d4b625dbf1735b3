"""The formats of data, and how one is told from another."""

import glob
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from megatron_ernie.errors import UserError
from megatron_ernie.media.file import modality_of

METADATA = "metadata.jsonl"
MANIFEST, SOURCES, PREPARATION = "prepared.json", "prepared-sources.json", "preparation.json"
"""These mark a prepared folder, a folder of several, and any folder that `ernie data prepare` has begun."""
LONGEST_LINE = 2**26
"""In characters. A document is tokenized whole, so this bounds the memory that indexing takes."""


class Format(Enum):
    JSON_LINES = "JSON lines"
    TEXT = "text"
    PARQUET = "Parquet"
    MEGATRON = "Megatron"
    """A pair goes by the name of its .idx file."""
    TAR = "tar"
    INTERLEAVED = "interleaved"
    """JSON lines whose `content` is a list of texts and media."""
    CHATS = "chats"
    """JSON lines with `messages`."""
    TASKS = "tasks"
    """JSON lines with a `prompt` and an `answer`."""
    METADATA = "metadata"
    """A metadata.jsonl, which stands for the media that it lists."""
    MEDIA = "media"
    """Media with their captions: one file, all that lie directly in a folder, or those that `folder/glob` matches."""


RECORD_FORMATS = (Format.TAR, Format.INTERLEAVED, Format.CHATS, Format.TASKS, Format.METADATA, Format.MEDIA)
"""Those that `records.read_records` reads."""

_ENDINGS = {
    Format.JSON_LINES: (".jsonl", ".jsonl.gz", ".json.gz"),
    Format.TEXT: (".txt",),
    Format.PARQUET: (".parquet",),
    Format.MEGATRON: (".idx",),
    Format.TAR: (".tar",),
}


def format_of(path: Path, text_key: str | None = None) -> Format | None:
    """The format of what `find_files` returns. Chats and tasks are JSON lines, unless they lack a given `text_key`."""
    name = path.name.lower()
    if modality_of(name) or path.is_dir() or (glob.has_magic(name) and not path.exists()):
        return Format.MEDIA
    if name == METADATA:
        return Format.METADATA
    format = next((format for format, endings in _ENDINGS.items() if name.endswith(endings)), None)
    return _kind_of_lines(path, text_key) if format is Format.JSON_LINES else format


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports the system's refusal to read `path` as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def open_text(path: Path) -> "TextIOWrapper[Any]":
    """Bytes that are not UTF-8 become surrogates, for the reader to name their line."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _kind_of_lines(path: Path, text_key: str | None) -> Format:
    """The first line decides. If it cannot be read, the reader of text says why."""
    try:
        with open_text(path) as file:
            record = json.loads(next(filter(str.strip, iter(lambda: file.readline(LONGEST_LINE), "")), "0"))
    except (OSError, ValueError, EOFError, RecursionError, zlib.error):
        record = None
    fields = record if isinstance(record, dict) else {}
    if isinstance(fields.get("content"), list) and "text" not in fields:
        return Format.INTERLEAVED
    if text_key is None or text_key in fields or not fields.keys() & {"messages", "prompt", "answer"}:
        return Format.JSON_LINES
    return Format.CHATS if "messages" in fields else Format.TASKS
