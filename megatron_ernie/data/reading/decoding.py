"""Opening files, and the one place where their bytes become text."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from megatron_ernie.errors import DamagedRecordError, UserError

_NOT_TEXT = (
    "is not UTF-8 text, nor UTF-16 with a byte-order mark. If the file is in GBK or another encoding, save it as "
    "UTF-8. If it is compressed or binary, correct its name."
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports the system's refusal to read `path` as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator["TextIOWrapper[Any]"]:
    """Bytes that are not UTF-8 become surrogates, so that `to_utf8` can name their line."""
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            yield _as_text(file, newline)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            cause = f"is not a whole gzip file ({error})"
            raise UserError(f"{path} {cause}. Copy it again, or correct its name.") from error
        except UnicodeDecodeError as error:
            raise UserError(f"{path} {_NOT_TEXT}") from error


def decode(content: bytes, where: str) -> str:
    """A small file that is one record."""
    try:
        text = _as_text(BufferedReader(BytesIO(content))).read()
    except UnicodeDecodeError as error:
        raise DamagedRecordError(f"{where} {_NOT_TEXT}") from error
    to_utf8(text, where, 1)
    return text.removeprefix("\ufeff")


def to_utf8(text: str, path: Path | str, first_line: int) -> bytes:
    """Refuses what `open_text` could not decode, and the zeros that a crash or a binary format leaves."""
    try:
        content, flaw = text.encode(), text.find("\0")
    except UnicodeEncodeError as error:
        content, flaw = b"", error.start
    if flaw >= 0:
        line = first_line + text.count("\n", 0, flaw)
        zero = "has a zero byte, so it " if text[flaw] == "\0" else ""
        raise DamagedRecordError(f"{path}, line {line} {zero}{_NOT_TEXT}")
    return content


def can_be_cut(path: Path) -> bool:
    """Whether its lines can be read in spans of bytes: it is neither compressed nor in UTF-16."""
    with open_text(path) as file:
        return file.encoding == "utf-8" and path.suffix.lower() != ".gz"


def _as_text(file: Any, newline: str | None = None) -> "TextIOWrapper[Any]":
    # Three bytes hold a byte-order mark, and are too few for any guess. That of UTF-8 stays, so that sizes add up.
    encoding = json.detect_encoding(file.peek(3)[:3]).removesuffix("-sig")
    return TextIOWrapper(file, encoding, "surrogateescape", newline)
