"""Reads documents from JSON lines, plain text and Parquet, a few at a time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_ernie.data.formats import LONGEST_LINE, Format, format_of, open_text, reading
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
        texts = _parquet(path, text_key)
    else:
        texts = _json_lines(path, text_key)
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


def _json_lines(path: Path, text_key: str) -> Iterator[str]:
    for where, record in read_records(path, [text_key]):
        if text_key not in record:
            raise UserError(f"{where} has no key {text_key!r}. {_NAME_THE_KEY} {list(record)[:20]}.")
        yield string_in(record, text_key, where)


def read_records(path: Path, keys: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object in a file of JSON lines, after its place for messages. Their example of a line has `keys`."""
    remedy = f"Each line must be one object, such as {json.dumps(dict.fromkeys(keys, '...'), ensure_ascii=False)}."
    with reading(path), open_text(path) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                check_decoded(line, path, number)
                # Files joined with `cat` keep their byte-order marks.
                if record := line.lstrip("\ufeff").strip():
                    where = f"{path}, line {number}"
                    yield where, _parse(record, where, remedy, whole=len(line) < LONGEST_LINE)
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


def _parquet(path: Path, text_key: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once, and that may be the whole file.
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            columns = file.schema_arrow.names
            if text_key not in columns:
                raise UserError(f"{path} has no column {text_key!r}. {_NAME_THE_KEY} {columns[:20]}.")
            batches = file.iter_batches(batch_size=256, columns=[text_key], use_threads=False)
            for row, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), 1):
                if not isinstance(text, str):
                    value = "null" if text is None else repr(text)[:40]
                    raise UserError(
                        f"{path}, row {row}: {text_key!r} is {value}, not a string. Mend or remove the row."
                    )
                yield text
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Copy it again, or correct its name.") from error


def check_decoded(text: str, path: Path | str, first_line: int) -> None:
    if flaw := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, flaw.start())
        raise UserError(
            f'{path}, line {line} is not UTF-8 text. If the file is in UTF-16 (Notepad\'s "Unicode"), GBK or another '
            "encoding, save it as UTF-8. If it is compressed or binary, correct its name."
        )
