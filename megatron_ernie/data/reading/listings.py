"""Lines of JSON that name media files: those of a metadata.jsonl and of interleaved documents, and their paths."""

import errno
import json
import os
import stat
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ernie.data.reading.captions import caption_in, speaker_in
from megatron_ernie.data.reading.lines import Fields, string_in
from megatron_ernie.data.reading.links import Bounds
from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.file import MediaFile, modality_of

_MEDIA = ("image", "video", "audio")
_PARTS = 'A part is a string, {"type": "text", "text": "..."} or {"type": "image", "path": "..."}, or video or audio.'


class Named(NamedTuple):
    """A media file that a line names."""

    path: str
    """From the listing's folder, without `..`."""


class Listed(NamedTuple):
    """A line, as a `Record` whose files are yet to be found."""

    parts: tuple[str | Named, ...]
    paired: bool = False
    speaker: str | None = None
    turns: tuple[tuple[str, int], ...] = ()


def pair_in(fields: Fields, where: str) -> Listed:
    """From a line of a metadata.jsonl."""
    if "file_name" not in fields:
        raise DamagedRecordError(
            f"{where} has no key 'file_name', only {list(fields)[:20]}. A metadata.jsonl lists media files by "
            "that key. If this file is something else, rename it."
        )
    file, (text, speaker) = name_inside(string_in(fields, "file_name", where), where), caption_in(fields, where)
    return Listed((file, text) if text else (file,), True, speaker)


def interleaved_in(fields: Fields, where: str) -> Listed:
    if not isinstance(content := fields.get("content"), list | str):
        raise DamagedRecordError(f"{where} has no list under the key 'content', as other lines have. {_PARTS}")
    return Listed(tuple(parts_in(content, where, name_inside)), False, speaker_in(fields, where))


def parts_in(content: str | list[Any], where: str, name: Callable[[str, str], Any]) -> list[Any]:
    """Texts, of which neighbours are joined, and what `name` makes of each path of media and its place."""
    if isinstance(content, str):
        return [content] if content else []
    parts: list[Any] = []
    for number, item in enumerate(content, 1):
        part = _part(item, f"{where}, part {number}", name)
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += "\n" + part if part else ""
        elif part:
            parts.append(part)
    return parts


def locator(listing: Path) -> Callable[[Named, str], MediaFile]:
    """Finds a file that `listing` names somewhere. Where it is a link itself, they may lead to the same folder."""
    folder = listing.parent
    bounds = Bounds(folder, listing.resolve().parent)
    real_folder = lru_cache(maxsize=1024)(lambda inner: os.path.realpath(folder / inner))

    def locate(named: Named, where: str) -> MediaFile:
        inner, _, name = named.path.rpartition("/")
        real = f"{real_folder(inner)}/{name}"
        real = os.path.realpath(real) if os.path.islink(real) else real  # noqa: PTH114 (a Path is slow)
        bounds.check(real, f"{where}: a link leads {named.path} outside this file's folder")
        if not _is_file(real):
            raise DamagedRecordError(f"{where}: {folder / named.path} does not exist. Add it, or remove the line.")
        return MediaFile(folder / named.path)

    return locate


def _is_file(path: str) -> bool:
    """A disk that fails or refuses is an error, and never makes a file count as missing."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)  # noqa: PTH116 (a Path is slow)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        return False


def _part(item: Any, where: str, name: Callable[[str, str], Any]) -> Any:
    fields = {"text": item} if isinstance(item, str) else item if isinstance(item, dict) else {}
    # A table that was saved as JSON has every column in every part, and nulls in those that do not apply.
    given = [key for key in ("text", *_MEDIA, "path") if fields.get(key) is not None]
    kind = fields.get("type") or next(iter(given), None)
    if kind == "text" and given == ["text"]:
        return string_in(fields, "text", where)
    if kind in (*_MEDIA, "path") and given in ([kind], ["path"]):
        return name(string_in(fields, given[0], where), where)
    raise DamagedRecordError(f"{where} is {json.dumps(item, ensure_ascii=False)[:80]}. {_PARTS}")


def name_inside(name: str, where: str) -> Named:
    path = os.path.normpath(name.replace("\\", "/"))
    if path.startswith(("/", "../")) or path.partition("/")[0].endswith(":"):
        raise DamagedRecordError(
            f"{where}: {name[:200]} lies outside this file's folder. Put it there or below, and give its relative path."
        )
    if "\0" in path or not modality_of(path):
        raise DamagedRecordError(f"{where}: {name[:200]!r} does not end as an image, video or sound file does.")
    return Named(path)
