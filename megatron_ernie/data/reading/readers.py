"""Reads documents from JSON lines, plain text and Parquet, a few at a time."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ernie.data.reading.formats import LONGEST_LINE, Format, format_of, open_text, reading
from megatron_ernie.errors import UserError

# A document is tokenized whole, so this limit, in characters, bounds the memory that indexing takes.
LONGEST_TEXT_FILE = 2**22

# Bytes that are not UTF-8 are decoded to these surrogates, so that the message can name their line.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

_NAME_THE_KEY = "Set data.text_key (--text-key in ernie eval) to one of"


def read_documents(path: Path, text_key: str) -> Iterator[str]:
    """The texts in `path`, which has at least one. An empty string is no document; any other flaw is an error."""
    format = format_of(path)
    if format is Format.TEXT:
        texts = _plain_text(path)
    elif format is Format.PARQUET:
        texts = (text for _, text in read_column(path, text_key))
    else:
        texts = (text_in(record, text_key, where) for where, record in read_records(path, [text_key]))
    blank = True
    with reading(path):
        for text in filter(None, texts):
            blank = blank and text.isspace()
            yield text
    if blank:
        raise UserError(f"{path} is empty: it holds no text. Fill it or remove it.")


def _plain_text(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while text := file.read(LONGEST_TEXT_FILE):
            text += file.readline(LONGEST_TEXT_FILE)
            check_decoded(text, path, line)
            line += text.count("\n")
            yield text


def text_in(record: dict[str, Any], text_key: str, where: str) -> str:
    if text_key not in record:
        raise UserError(f"{where} has no key {text_key!r}. {_NAME_THE_KEY} {list(record)[:20]}.")
    return string_in(record, text_key, where)


def read_records(path: Path, keys: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object in a file of JSON lines, after its place for messages. Their example of a line has `keys`."""
    return ((f"{path}, line {number}", record) for number, _, record in read_lines(path, keys))


def read_lines(
    path: Path, keys: Sequence[str], span: range | None = None, first: int = 1
) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each object's line number, bytes and content, in the file or in a `span` of bytes that begins at line `first`."""
    remedy = f"Each line must be one object, such as {json.dumps(dict.fromkeys(keys, '...'), ensure_ascii=False)}."
    left = len(span) if span else math.inf
    with reading(path), open_text(path) as file:
        file.reconfigure(encoding="utf-8", errors=file.errors, newline="")  # So that a line keeps all its bytes.
        try:
            if span:
                file.buffer.seek(span.start)
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), first):
                if left <= 0:
                    return
                check_decoded(line, path, number)
                left -= (size := len(line.encode()))
                # Files joined with `cat` keep their byte-order marks.
                if record := line.lstrip("\ufeff").strip():
                    yield number, size, _parse(record, f"{path}, line {number}", remedy, len(line) < LONGEST_LINE)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(
                f"{path} is not a whole gzip file ({error}). Copy it again, or correct its name."
            ) from error


def _parse(line: str, where: str, remedy: str, whole: bool) -> dict[str, Any]:
    if not whole:
        raise UserError(f"{where} is longer than {LONGEST_LINE:,} characters. Split it into several documents.")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{where} is not valid JSON ({cause}). {remedy}") from error
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object. {remedy}")
    return record


def string_in(record: dict[str, Any], key: str, where: str) -> str:
    """`record[key]`, which must be a string of whole characters."""
    text = record[key]
    if not isinstance(text, str):
        raise UserError(f"{where}: {key!r} is {json.dumps(text)[:40]}, not a string. Mend or remove the line.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(text[error.start])
        raise UserError(f"{where} holds {half}, which is half of a character. Mend or remove it.") from error
    return text


def read_column(path: Path, text_key: str, groups: range | None = None) -> Iterator[tuple[int, str]]:
    """The number and text of each row of a Parquet file, or of some of its row `groups`."""
    with open_parquet(path) as file:
        columns = file.schema_arrow.names
        if text_key not in columns:
            raise UserError(f"{path} has no column {text_key!r}. {_NAME_THE_KEY} {columns[:20]}.")
        first = 1 + sum(file.metadata.row_group(group).num_rows for group in range(groups.start if groups else 0))
        batches = file.iter_batches(batch_size=256, row_groups=groups, columns=[text_key], use_threads=False)
        for row, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), first):
            if not isinstance(text, str):
                value = "null" if text is None else repr(text)[:40]
                raise UserError(f"{path}, row {row}: {text_key!r} is {value}, not a string. Mend or remove the row.")
            yield row, text


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once, and that may be the whole file.
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Copy it again, or correct its name.") from error


def check_decoded(text: str, path: Path | str, first_line: int) -> None:
    if flaw := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, flaw.start())
        raise UserError(
            f'{path}, line {line} is not UTF-8 text. If the file is in UTF-16 (Notepad\'s "Unicode"), GBK or another '
            "encoding, save it as UTF-8. If it is compressed or binary, correct its name."
        )
