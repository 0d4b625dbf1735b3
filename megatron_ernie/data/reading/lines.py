"""JSON lines, and the fields of their objects."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

from megatron_ernie.data.reading.decoding import check_decoded, open_text
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, ignore, refuse

LONGEST_LINE = 2**26
"""In characters. A document is tokenized whole, so this bounds the memory that indexing takes."""

_FIRST_OBJECTS = 100
_LONGEST_SKIP = 4
"""A line of this many times the limit is not followed to its end, which a small gzip file can put terabytes away."""

Fields = dict[str, Any]


def read_objects(path: Path, keys: Sequence[str], on_damage: OnDamage = refuse) -> Iterator[tuple[str, Fields]]:
    """Each object in a file of JSON lines, after its place for messages. Their example of a line has `keys`."""
    return ((f"{path}, line {number}", fields) for number, _, fields in read_lines(path, keys, on_damage=on_damage))


def first_objects(path: Path) -> Iterator[Fields]:
    """Enough of them to tell what the file holds, even if some are damaged."""
    return (fields for _, fields in islice(read_objects(path, (), ignore), _FIRST_OBJECTS))


def read_lines(
    path: Path, keys: Sequence[str], span: range | None = None, first: int = 1, on_damage: OnDamage = refuse
) -> Iterator[tuple[int, int, Fields]]:
    """Each object's line number, bytes and content, in the file or in a `span` of bytes that begins at line `first`.

    Only a file that `can_be_cut` has spans.
    """
    left = len(span) if span else math.inf
    with open_text(path, newline="") as file:
        if span:
            file.buffer.seek(span.start)
        for number in count(first):
            if left <= 0 or not (line := file.readline(LONGEST_LINE)):
                return
            try:
                if len(line) == LONGEST_LINE:
                    raise DamagedRecordError(
                        f"{path}, line {number} is longer than {LONGEST_LINE:,} characters. Split it into several."
                    )
                size = check_decoded(line, path, number)
                # Files joined with `cat` keep their byte-order marks.
                if record := line.lstrip("\ufeff").strip():
                    yield number, size, parse_object(record, f"{path}, line {number}", keys)
            except DamagedRecordError as error:
                on_damage(error)
                size = _pass_over(line, file, error)
            left -= size


def parse_object(text: str, where: str, keys: Sequence[str]) -> Fields:
    """The message's example of an object has `keys`."""
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
        flaw = "is not a JSON object"
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        flaw = f"is not valid JSON ({cause})"
    example = json.dumps(dict.fromkeys(keys, "..."), ensure_ascii=False)
    raise DamagedRecordError(f"{where} {flaw}. It must be one object, such as {example}.")


def string_in(fields: Fields, key: str, where: str) -> str:
    """`fields[key]`, which must be a string of whole characters."""
    text = fields[key]
    if not isinstance(text, str):
        raise DamagedRecordError(f"{where}: {key!r} is {json.dumps(text)[:40]}, not a string. Mend or remove it.")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(text[error.start])
        raise DamagedRecordError(f"{where} holds {half}, which is half of a character. Mend or remove it.") from error
    return text


def _pass_over(piece: str, file: TextIO, damage: DamagedRecordError) -> int:
    """Reads to the end of the damaged line that begins with `piece`, and returns all its bytes."""
    size = 0
    for _ in range(_LONGEST_SKIP):
        size += len(piece.encode(errors="surrogateescape"))
        if len(piece) < LONGEST_LINE or piece.endswith("\n"):
            return size
        piece = file.readline(LONGEST_LINE)
    raise UserError(str(damage))
