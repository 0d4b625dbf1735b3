"""JSON lines, and the fields of their objects."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from megatron_ernie.data.reading.decoding import open_text, to_utf8
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, refuse

LONGEST_LINE = 2**26
"""In characters. A document is tokenized whole, so this bounds the memory that indexing takes."""

_FIRST_OBJECTS = 100
_LONGEST_SKIP = 4
"""A line of this many times the limit is not followed to its end, which a small gzip file can put terabytes away."""
_ARRAY = re.compile(r"\ufeff?\s*\[\s*(\{|$)")
_CAUSES = {"recursion limit": "it is nested over 200 deep", "hex escape": "a \\u escape is half of a character"}

Fields = dict[str, Any]


def read_objects(path: Path, keys: Sequence[str], on_damage: OnDamage = refuse) -> Iterator[tuple[str, Fields]]:
    """Each object in a file of JSON lines, after its place for messages. Their example of a line has `keys`."""
    name = str(path)
    return ((f"{name}, line {number}", fields) for number, _, fields in read_lines(path, keys, on_damage=on_damage))


def first_objects(path: Path) -> Iterator[Fields]:
    """Enough of them to tell what the file holds, even if some are damaged."""
    flaws: list[DamagedRecordError] = []

    def note(error: DamagedRecordError) -> None:
        flaws.append(error)
        if len(flaws) > _FIRST_OBJECTS:
            raise UserError(str(flaws[0]))

    return (fields for _, fields in islice(read_objects(path, ["text"], note), _FIRST_OBJECTS))


def read_lines(
    path: Path, keys: Sequence[str], span: range | None = None, first: int = 1, on_damage: OnDamage = refuse
) -> Iterator[tuple[int, int, Fields]]:
    """Each object's line number, bytes and content, in the file or in a `span` of bytes that begins at line `first`.

    Only a file that `can_be_cut` has spans.
    """
    left, name = len(span) if span else math.inf, str(path)
    with open_text(path, newline="") as file:
        if span:
            file.buffer.seek(span.start)
        for number in count(first):
            if left <= 0 or not (line := file.readline(LONGEST_LINE)):
                return
            if number == 1 and not (span and span.start) and _ARRAY.match(line):
                raise UserError(f"{path}, line 1 is not a JSON object, but an array of them. Convert it: jq -c '.[]'")
            try:
                if len(line) == LONGEST_LINE:
                    raise DamagedRecordError(
                        f"{path}, line {number} is longer than {LONGEST_LINE:,} characters. Split it into several."
                    )
                size = len(content := to_utf8(line, name, number))
                # Files joined with `cat` keep their byte-order marks.
                if not line.isspace() and (content := content.removeprefix(BOM_UTF8).rstrip()):
                    yield number, size, parse_object(content, f"{name}, line {number}", keys)
            except DamagedRecordError as error:
                on_damage(error)
                size = _pass_over(line, file, error)
            left -= size


def parse_object(text: str | bytes, where: str, keys: Sequence[str]) -> Fields:
    """The message's example of an object has `keys`."""
    try:
        # The standard library's limit on nesting depends on the caller's stack, so ranks could disagree about it.
        if isinstance(fields := from_json(text, cache_strings="keys"), dict):
            return fields
        flaw = "is not a JSON object"
    except ValueError as error:
        cause = next((ours for theirs, ours in _CAUSES.items() if theirs in str(error)), str(error))
        flaw = f"is not valid JSON ({cause.replace(' line 1 ', ' ')})"
    example = json.dumps(dict.fromkeys(keys, "..."), ensure_ascii=False)
    raise DamagedRecordError(f"{where} {flaw}. It must be one object, such as {example}.")


def string_in(fields: Fields, key: str, where: str) -> str:
    if not isinstance(text := fields[key], str):
        raise not_a_string(fields, key, where)
    return text


def not_a_string(fields: Fields, key: str, where: str) -> DamagedRecordError:
    return DamagedRecordError(f"{where}: {key!r} is {json.dumps(fields[key]):.40}, not a string. Mend or remove it.")


def _pass_over(piece: str, file: TextIO, damage: DamagedRecordError) -> int:
    """Reads to the end of the damaged line that begins with `piece`, and returns all its bytes."""
    size = 0
    for _ in range(_LONGEST_SKIP):
        size += len(piece.encode(errors="surrogateescape"))
        if len(piece) < LONGEST_LINE or piece.endswith("\n"):
            return size
        piece = file.readline(LONGEST_LINE)
    raise UserError(str(damage))
