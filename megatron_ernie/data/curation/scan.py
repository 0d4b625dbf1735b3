"""The first pass over the input: a note on each document, and the sorted keys of those that pass."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from megatron_ernie.data.cache import seal
from megatron_ernie.data.curation.judge import Judge
from megatron_ernie.data.curation.notes import OFFSET_BITS, Scanned, Work
from megatron_ernie.data.curation.sorting import sort_rows, write_rows
from megatron_ernie.data.curation.spans import Document, Span, read_span
from megatron_ernie.data.draws import text_draw
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing


def scan_chunk(work: Work, chunk: int) -> None:
    """Writes `notes`, `draws` and `keys`. The ids there count spans from the chunk's first, so other input may move."""
    judge = Judge(work.config.prepare, work.folder / "benchmarks")
    spans: list[Scanned] = []
    seen: dict[str, str] = {}  # A place for each step that removed a document, and each modality that passed.

    def rows(notes: BinaryIO, draws: BinaryIO) -> Iterator[np.ndarray]:
        count = 0
        for place, span in enumerate(work.plan.spans[number] for number in work.plan.chunks[chunk]):
            offset, first = notes.tell(), count
            for document in read_documents_of(span, work.config.data.text_key):
                note, keys = judge(document)
                block = np.empty((len(keys), 2), np.uint64)
                block[:, 0], block[:, 1] = keys, place << OFFSET_BITS | notes.tell()
                yield block
                notes.write(note.line())
                draws.write(text_draw(document.text).to_bytes(8))
                count += 1
                for name in [note.removal.step] if note.removal else note.modalities:
                    seen.setdefault(name, str(note.place))
            spans.append(Scanned(offset, first, count - first, span.count_lines()))

    with publishing(work.scan(chunk)) as draft:
        with ExitStack() as files:
            notes, draws, keys = (files.enter_context((draft / name).open("wb")) for name in ("notes", "draws", "keys"))
            write_rows(keys, sort_rows(rows(notes, draws), work.folder))
        seal(draft, {"spans": spans, "seen": seen})


def read_documents_of(span: Span, text_key: str) -> Iterator[Document]:
    try:
        yield from read_span(span, text_key)
    except UserError:
        # Only a message needs the span's place in the file, so only now are the lines before it counted.
        if span.within and (before := span._replace(within=range(span.within.start)).count_lines()):
            for _ in read_span(span, text_key, 1 + before):
                pass
        raise
