"""JSON lines that name media files: a metadata.jsonl, and interleaved documents."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ernie.data.reading.captions import Caption, caption_in, speaker_in
from megatron_ernie.data.reading.lines import read_objects, string_in
from megatron_ernie.errors import DamagedRecordError, OnDamage, skipping
from megatron_ernie.media.file import MediaFile, modality_of

_MEDIA = ("image", "video", "audio")
_PARTS = 'A part is a string, {"type": "text", "text": "..."} or {"type": "image", "path": "..."}, or video or audio.'


class Named(NamedTuple):
    """A media file that a line names."""

    path: str
    """From the listing's folder, without `..`."""


def read_metadata(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, Named, Caption]]:
    """Each line's place for messages, its file and its caption."""
    for where, fields in read_objects(path, ["file_name", "text"], on_damage):
        with skipping(on_damage):
            if "file_name" not in fields:
                raise DamagedRecordError(
                    f"{where} has no key 'file_name', only {list(fields)[:20]}. A metadata.jsonl lists media files by "
                    "that key. If this file is something else, rename it."
                )
            yield where, name_inside(string_in(fields, "file_name", where), where), caption_in(fields, where)


def read_interleaved(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, list[str | Named], str | None]]:
    """Each line's place for messages, its parts and its speaker."""
    for where, fields in read_objects(path, ["content"], on_damage):
        with skipping(on_damage):
            if not isinstance(content := fields.get("content"), list | str):
                raise DamagedRecordError(f"{where} has no list under the key 'content', as other lines have. {_PARTS}")
            if parts := parts_in(content, where, name_inside):
                yield where, parts, speaker_in(fields, where)


def parts_in(content: str | list[Any], where: str, name: Callable[[str, str], Any]) -> list[Any]:
    """Texts, of which neighbours are joined, and what `name` makes of each path of media and its place."""
    parts: list[Any] = []
    for number, item in enumerate([content] if isinstance(content, str) else content, 1):
        part = _part(item, f"{where}, part {number}", name)
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += "\n" + part if part else ""
        elif part:
            parts.append(part)
    return parts


def locator(listing: Path) -> Callable[[Named, str], MediaFile]:
    """Finds a file that `listing` names somewhere. In Hugging Face's cache, both are links into one other folder."""
    homes = tuple(f"{folder}/".replace("//", "/") for folder in (listing.parent.resolve(), listing.resolve().parent))

    def locate(named: Named, where: str) -> MediaFile:
        path = listing.parent / named.path
        if not (real := os.path.realpath(path)).startswith(homes):
            raise DamagedRecordError(
                f"{where}: a link leads {named.path} outside this file's folder, to {real}. Move it inside."
            )
        if not path.is_file():
            raise DamagedRecordError(f"{where}: {path} does not exist. Add the file, or mend or remove the line.")
        return MediaFile(path)

    return locate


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
