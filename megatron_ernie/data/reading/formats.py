"""The formats of data, and how one is told from another."""

import glob
from contextlib import suppress
from enum import Enum
from pathlib import Path

from megatron_ernie.data.reading.lines import first_objects
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import modality_of

METADATA = "metadata.jsonl"
MANIFEST, SOURCES, PREPARATION = "prepared.json", "prepared-sources.json", "preparation.json"
"""These mark a prepared folder, a folder of several, and any folder that `ernie data prepare` has begun."""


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


def _kind_of_lines(path: Path, text_key: str | None) -> Format:
    """The first line with a telling key decides. If the file cannot be read, the reader of text says why."""
    with suppress(UserError):
        for fields in first_objects(path):
            if isinstance(fields.get("content"), list) and "text" not in fields:
                return Format.INTERLEAVED
            if (text_key or "text") in fields:
                break
            if fields.keys() & {"messages", "prompt", "answer"}:
                return Format.JSON_LINES if not text_key else Format.CHATS if "messages" in fields else Format.TASKS
    return Format.JSON_LINES
