"""Captions, from the .txt or .json file that shares a media file's name or from a line of a metadata.jsonl."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from megatron_ernie.data.reading.decoding import decode
from megatron_ernie.data.reading.lines import parse_object, string_in
from megatron_ernie.errors import DamagedRecordError

LARGEST_CAPTION_FILE = 2**24
_KEYS = ("text", "caption")


class Caption(NamedTuple):
    text: str = ""
    """Empty for a file that has none."""
    speaker: str | None = None


class CaptionFiles:
    """The .txt and .json files among `names`, of one folder or one tar."""

    def __init__(self, names: Iterable[str], shard: bool = False) -> None:
        self._shard = shard
        self._names: dict[str, dict[str, str]] = {}
        for name in names:
            stem, _, suffix = name.rpartition(".")
            if suffix.lower() in ("txt", "json"):
                self._names.setdefault(stem, {})[suffix.lower()] = name

    def of(self, media: str) -> dict[str, str]:
        """The names of those that belong to a media file, by suffix: a.txt or a.jpg.txt for a.jpg."""
        folder, slash, name = media.rpartition("/")
        # In a WebDataset shard, the key ends at the first dot: 7.txt also goes with 7.left.jpg.
        key = self._names.get(folder + slash + name.partition(".")[0], {}) if self._shard else {}
        return key | self._names.get(media.rpartition(".")[0], {}) | self._names.get(media, {})

    def read(self, media: str, load: Callable[[str, int], tuple[str, bytes]]) -> Caption:
        """`load` gives a name's place for messages, and at most so many of its bytes. A .txt outranks a .json."""
        loaded = {suffix: load(name, LARGEST_CAPTION_FILE + 1) for suffix, name in self.of(media).items()}
        text = _decode(*loaded["txt"]).strip() if "txt" in loaded else None
        if "json" not in loaded:
            return Caption(text or "")
        where, content = loaded["json"]
        fields = parse_object(_decode(where, content), where, ["text"])
        return caption_in(fields if text is None else fields | {"text": text}, where)


def caption_in(fields: dict[str, Any], where: str) -> Caption:
    """From a JSON object. A null or empty text is no caption, but a missing one is more likely under another key."""
    if not any(key in fields for key in _KEYS):
        raise DamagedRecordError(
            f"{where} has no key 'text' or 'caption', only {list(fields)[:20]}. "
            'Rename the one that holds the caption, or add "text": null if there is none.'
        )
    texts = (string_in(fields, key, where) for key in _KEYS if _is_given(fields.get(key)))
    return Caption(next(texts, "").replace("\r\n", "\n").strip(), speaker_in(fields, where))


def speaker_in(fields: dict[str, Any], where: str) -> str | None:
    speaker = fields.get("speaker")
    if not _is_given(speaker):
        return None
    if isinstance(speaker, int | float):
        return str(speaker).removesuffix(".0")
    return string_in(fields, "speaker", where).strip() or None


def _is_given(value: Any) -> bool:
    """pandas has NaN for an empty cell, and then makes floats of the column's numbers."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _decode(where: str, content: bytes) -> str:
    if len(content) > LARGEST_CAPTION_FILE:
        raise DamagedRecordError(f"{where} is over the limit of {LARGEST_CAPTION_FILE >> 20} MiB. Shorten it.")
    return decode(content, where)
