"""Reads documents from JSON lines, plain text and Parquet, a few at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ernie.data.reading.decoding import open_text, reading, to_utf8
from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.lines import LONGEST_LINE, first_objects, not_a_string, read_lines
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, refuse, skipping

LONGEST_TEXT_FILE = 2**22
"""In characters. A document is tokenized whole, so a longer file is divided."""

_NAME_THE_KEY = "Set data.text_key (--text-key in ernie eval) to one of"


def read_documents(path: Path, text_key: str, on_damage: OnDamage = refuse) -> Iterator[str]:
    """The texts in `path`. An empty string is no document. There is at least one, unless `on_damage` heard of some."""
    blank = True

    def note(error: DamagedRecordError) -> None:
        nonlocal blank
        blank = False
        on_damage(error)

    format = format_of(path)
    if format is Format.TEXT:
        texts = _plain_text(path, note)
    elif format is Format.PARQUET:
        texts = (text for _, text in read_column(path, text_key, on_damage=note))
    else:
        texts = (text for _, _, text in read_text_lines(path, text_key, on_damage=note))
    for text in filter(None, texts):
        blank = blank and text.isspace()
        yield text
    if blank:
        raise UserError(f"{path} is empty: it holds no text. Fill it or remove it.")


def read_text_lines(
    path: Path, text_key: str, span: range | None = None, first: int = 1, on_damage: OnDamage = refuse
) -> Iterator[tuple[int, int, str]]:
    """As `read_lines`, with each object's text. A key that none of the file's first objects has is no mere damage."""
    is_known = False
    for number, size, fields in read_lines(path, [text_key], span, first, on_damage):
        if isinstance(text := fields.get(text_key), str):
            yield number, size, text
        elif text_key in fields:
            on_damage(not_a_string(fields, text_key, f"{path}, line {number}"))
        else:
            message = f"{path}, line {number} has no key {text_key!r}. {_NAME_THE_KEY} {list(fields)[:20]}."
            if not (is_known := is_known or any(text_key in each for each in first_objects(path))):
                raise UserError(message)
            on_damage(DamagedRecordError(message))


def read_column(
    path: Path, text_key: str, groups: range | None = None, on_damage: OnDamage = refuse
) -> Iterator[tuple[int, str]]:
    """The number and text of each row of a Parquet file, or of some of its row `groups`."""
    with open_parquet(path) as file:
        columns = file.schema_arrow.names
        if text_key not in columns:
            raise UserError(f"{path} has no column {text_key!r}. {_NAME_THE_KEY} {columns[:20]}.")
        first = 1 + sum(file.metadata.row_group(group).num_rows for group in range(groups.start if groups else 0))
        batches = file.iter_batches(batch_size=256, row_groups=groups, columns=[text_key], use_threads=False)
        for row, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), first):
            if text is not None and not isinstance(text, str):
                raise UserError(f"{path}, row {row}: {text_key!r} is {text!r:.40}, not a string. Name another column.")
            if text is None or len(text) >= LONGEST_LINE:
                flaw = "null" if text is None else f"longer than {LONGEST_LINE:,} characters"
                on_damage(DamagedRecordError(f"{path}, row {row}: {text_key!r} is {flaw}. Mend or remove the row."))
            else:
                yield row, text


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with reading(path), path.open("rb") as raw:
        try:
            # Without a buffer size, a whole row group is read at once, and that may be the whole file.
            buffering = {"buffer_size": 2**20, "pre_buffer": False}
            with pyarrow.parquet.ParquetFile(raw, page_checksum_verification=True, **buffering) as file:
                yield file
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            cause = f"is not a whole Parquet file ({error})"
            raise UserError(f"{path} {cause}. Copy it again, or correct its name.") from error


def _plain_text(path: Path, on_damage: OnDamage) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while text := file.read(LONGEST_TEXT_FILE):
            text += file.readline(LONGEST_TEXT_FILE)
            with skipping(on_damage):
                to_utf8(text, path, line)
                yield text.removeprefix("\ufeff")
            line += text.count("\n")
