"""Cuts input files into spans that can be read on their own, and reads them."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.reading.decoding import can_be_cut, reading
from megatron_ernie.data.reading.formats import RECORD_FORMATS, Format
from megatron_ernie.data.reading.lines import LONGEST_LINE, read_lines
from megatron_ernie.data.reading.readers import open_parquet, read_column, read_documents, read_text_lines
from megatron_ernie.data.reading.records import Record, read_records
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, ignore
from megatron_ernie.files import draft_of
from megatron_ernie.media.file import MediaFile

_TAR_BLOCK = 512


class Span(NamedTuple):
    path: Path
    format: Format
    size: int
    """About the sum of its documents' sizes."""
    within: range | None = None
    """Bytes of JSON lines, row groups of Parquet, or bytes of `listing`. None is the whole file."""
    listing: Path | None = None
    """The records of a large tar or folder, written out once, since listing them takes a pass over all."""

    @property
    def has_media(self) -> bool:
        return self.format in RECORD_FORMATS

    def count_lines(self) -> int:
        """The lines by which it shifts the numbers in the file's later spans."""
        if self.format is not Format.JSON_LINES or not self.within:
            return 0
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.within.start)
            return sum(file.read(min(2**20, self.within.stop - at)).count(b"\n") for at in self.within[:: 2**20])


class Document(NamedTuple):
    content: str | Record
    place: int | str
    """The number of its line, counted from the span's first, or else its place in full."""
    size: int
    """About the bytes that it takes in the input, uncompressed."""

    @property
    def text(self) -> str:
        parts = [self.content] if isinstance(self.content, str) else self.content.parts
        return "\n".join(part for part in parts if isinstance(part, str))


def cut_text(path: Path, format: Format, text_key: str, most: int) -> list[Span]:
    """Spans of about `most` bytes. Compressed JSON lines and plain text can only be read from their beginning."""
    with reading(path):
        if format is Format.PARQUET:
            return list(_cut_parquet(path, text_key, most))
        if path.suffix.lower() == ".gz":
            return [Span(path, format, _unpacked_size(path))]
        if format is Format.TEXT or (size := path.stat().st_size) <= most or not can_be_cut(path):
            return [Span(path, format, path.stat().st_size)]
        edges = [0]
        with path.open("rb") as file:
            while edges[-1] < size:
                file.seek(edges[-1] + most - 1)
                # A line that does not end within the limit is refused when it is read.
                edges.append(min(size, file.tell()) if file.readline(4 * LONGEST_LINE).endswith(b"\n") else size)
        return [Span(path, format, end - begin, range(begin, end)) for begin, end in pairwise(edges)]


def cut_records(path: Path, format: Format, most: int, listing: Path) -> Iterator[Span]:
    begin = size = 0
    with draft_of(listing).open("wb") as file:

        def write(fields: dict[str, object]) -> None:
            file.write(json.dumps(fields).encode() + b"\n")

        for record in read_records(path, lambda error: write({"damage": str(error)})):
            if size >= most:
                yield Span(path, format, size, range(begin, file.tell()), listing)
                begin, size = file.tell(), 0
            parts = [
                part if isinstance(part, str) else (str(part.path), part.offset, part.size, part.member)
                for part in record.parts
            ]
            write({"parts": parts} | {key: getattr(record, key) for key in ("paired", "speaker", "where", "turns")})
            size += _size_of(record, format)
        yield Span(path, format, size, range(begin, file.tell()), listing)
    draft_of(listing).replace(listing)


def read_span(span: Span, text_key: str, on_damage: OnDamage, first_line: int | None = None) -> Iterator[Document]:
    """The documents that training reads there. Without `first_line`, `on_damage` hears lines counted from the span."""
    if span.has_media:
        records = _listed(span.listing, span.within, on_damage) if span.listing else read_records(span.path, on_damage)
        yield from (Document(record, record.where, _size_of(record, span.format)) for record in records)
        return
    try:
        yield from (each for each in _texts(span, text_key, on_damage, first_line or 1) if each.content)
    except UserError:
        # Only its message needs the span's place in the file, so only now are the lines before it counted.
        if not first_line and span.within and (before := span._replace(within=range(span.within.start)).count_lines()):
            for _ in _texts(span, text_key, ignore, 1 + before):
                pass
        raise


def _texts(span: Span, text_key: str, on_damage: OnDamage, first_line: int) -> Iterator[Document]:
    path = span.path
    if span.format is Format.JSON_LINES:
        lines = read_text_lines(path, text_key, span.within, first_line, on_damage)
        return (Document(text, number - first_line, size) for number, size, text in lines)
    if span.format is Format.PARQUET:
        rows = read_column(path, text_key, span.within, on_damage)
        return (Document(text, f"{path}, row {row}", len(text.encode())) for row, text in rows)
    return (Document(text, str(path), len(text.encode())) for text in read_documents(path, text_key, on_damage))


def _listed(listing: Path, within: range | None, on_damage: OnDamage) -> Iterator[Record]:
    for _, _, fields in read_lines(listing, [], within):
        if "damage" in fields:
            on_damage(DamagedRecordError(fields["damage"]))
            continue
        parts = (part if isinstance(part, str) else MediaFile(Path(part[0]), *part[1:]) for part in fields["parts"])
        yield Record(tuple(parts), fields["paired"], fields["speaker"], fields["where"], tuple(fields["turns"]))


def _size_of(record: Record, format: Format) -> int:
    sizes = [len(part.encode()) if isinstance(part, str) else part.size or _file_size(part) for part in record.parts]
    return sum(sizes) + (format is Format.TAR) * sum(_TAR_BLOCK + -size % _TAR_BLOCK for size in sizes)


def _file_size(file: MediaFile) -> int:
    with reading(file.path):
        return 0 if file.member else file.path.stat().st_size


def _cut_parquet(path: Path, text_key: str, most: int) -> Iterator[Span]:
    with open_parquet(path) as file:
        metadata = file.metadata
    begin = size = 0
    for number in range(metadata.num_row_groups):
        columns = map(metadata.row_group(number).column, range(metadata.num_columns))
        size += sum(column.total_uncompressed_size for column in columns if column.path_in_schema == text_key)
        if size >= most or number + 1 == metadata.num_row_groups:
            yield Span(path, Format.PARQUET, size, range(begin, number + 1))
            begin, size = number + 1, 0


def _unpacked_size(path: Path) -> int:
    """From how well its beginning was compressed."""
    with path.open("rb") as raw, gzip.open(raw) as file:
        size = os.fstat(raw.fileno()).st_size
        with suppress(gzip.BadGzipFile, EOFError, zlib.error):  # Reading the documents names the flaw.
            return len(file.read(2**22)) * size // raw.tell()
    return size
