"""Cuts input files into spans that can be read on their own, and reads them."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from megatron_ernie.data.reading.decoding import can_be_cut, reading
from megatron_ernie.data.reading.formats import RECORD_FORMATS, Format
from megatron_ernie.data.reading.lines import LONGEST_LINE, read_lines
from megatron_ernie.data.reading.readers import open_parquet, read_column, read_documents, read_text_lines
from megatron_ernie.data.reading.records import Record, read_records
from megatron_ernie.errors import DamagedRecordError, OnDamage, UserError, ignore
from megatron_ernie.files import draft_of
from megatron_ernie.media.file import MediaFile

T = TypeVar("T")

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


def cut(file: Span, text_key: str, most: int, listing: Path) -> list[Span]:
    """Spans of about `most` bytes. Compressed JSON lines and plain text can only be read from their beginning."""
    if file.has_media:
        return [file] if file.size <= 2 * most else list(_cut_records(file, most, listing))
    with reading(file.path):
        if file.format is Format.PARQUET:
            return list(_cut_parquet(file, text_key, most))
        if file.path.suffix.lower() == ".gz":
            return [file._replace(size=_unpacked_size(file))]
        if file.format is Format.TEXT or file.size <= most or not can_be_cut(file.path):
            return [file]
        return list(_cut_lines(file, most))


def group_by_size(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Runs of the items that add up to `most` at most, or of one that is larger."""
    group, total = list[T](), 0
    for item in items:
        if (total := total + (size := size_of(item))) > most and group:
            yield group
            group, total = [], size
        group.append(item)
    if group:
        yield group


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


def _cut_lines(file: Span, most: int) -> Iterator[Span]:
    with file.path.open("rb") as lines:
        end = 0
        while (begin := end) < file.size:
            lines.seek(begin + most - 1)
            # A line that does not end within the limit is refused when it is read.
            end = lines.tell() if lines.readline(4 * LONGEST_LINE).endswith(b"\n") else file.size
            yield file._replace(size=end - begin, within=range(begin, end))


def _cut_parquet(file: Span, text_key: str, most: int) -> Iterator[Span]:
    with open_parquet(file.path) as table:
        groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
        columns = (map(group.column, range(group.num_columns)) for group in groups)
        sizes = [
            sum(each.total_uncompressed_size for each in own if each.path_in_schema == text_key) for own in columns
        ]
    for run in group_by_size(range(len(sizes)), sizes.__getitem__, most):
        yield file._replace(size=sum(sizes[number] for number in run), within=range(run[0], run[-1] + 1))


def _cut_records(file: Span, most: int, listing: Path) -> Iterator[Span]:
    begin = size = 0
    with draft_of(listing).open("wb") as lines:

        def write(fields: dict[str, object]) -> None:
            lines.write(json.dumps(fields).encode() + b"\n")

        for record in read_records(file.path, lambda error: write({"damage": str(error)})):
            if size >= most:
                yield file._replace(size=size, within=range(begin, lines.tell()), listing=listing)
                begin, size = lines.tell(), 0
            parts = [
                part if isinstance(part, str) else (str(part.path), part.offset, part.size, part.member)
                for part in record.parts
            ]
            write({"parts": parts} | {key: getattr(record, key) for key in ("paired", "speaker", "where", "turns")})
            size += _size_of(record, file.format)
        yield file._replace(size=size, within=range(begin, lines.tell()), listing=listing)
    draft_of(listing).replace(listing)


def _unpacked_size(file: Span) -> int:
    """From how well its beginning was compressed. Reading the documents names a flaw."""
    with file.path.open("rb") as raw, gzip.open(raw) as unpacked, suppress(gzip.BadGzipFile, EOFError, zlib.error):
        return len(unpacked.read(2**22)) * file.size // max(raw.tell(), 1)
    return file.size
