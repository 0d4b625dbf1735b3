"""Finds copies among all the scanned documents, on disk and in bounded memory.

Each partition of the keys pairs every document with the first that has the same key. Each chunk then confirms its
documents' pairs by their notes. Both depend on the order of the input alone.
"""

from base64 import b64decode
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from megatron_ernie.data.curation.minhash import text_similarity
from megatron_ernie.data.curation.pictures import look_alike
from megatron_ernie.data.curation.pieces import Content
from megatron_ernie.data.curation.sorting import ROW_BYTES, Blocks, read_between, sort_rows, write_rows
from megatron_ernie.data.curation.work import OFFSET_BITS, Note, Removal, Work
from megatron_ernie.data.draws import DRAWS

PARTITION_KEYS = 2**22
MOST_PARTITIONS = 256
"""Every partition reads from every chunk, so without a bound the reads would grow with the square of the corpus."""


def count_partitions(work: Work) -> int:
    size = sum((scan / "keys").stat().st_size for scan in work.scans)
    return min(-(-size // (ROW_BYTES * PARTITION_KEYS)), MOST_PARTITIONS)


def match_partition(work: Work, partitions: int, partition: int, draft: Path) -> Content:
    low, high = (DRAWS * edge // partitions for edge in (partition, partition + 1))
    keys = (
        block + np.array([0, spans.start << OFFSET_BITS], np.uint64)
        for chunk, spans in enumerate(work.plan.chunks)
        for block in read_between(work.scan(chunk) / "keys", low, high)
    )
    return _store(draft, sort_rows(_pairs(sort_rows(keys, work.folder)), work.folder))


def confirm_chunk(work: Work, partitions: int, chunk: int, draft: Path) -> Content:
    spans = work.plan.chunks[chunk]
    edges = spans.start << OFFSET_BITS, spans.stop << OFFSET_BITS
    blocks = (block for each in range(partitions) for block in read_between(work.piece("pairs", each) / "rows", *edges))
    pairs = (pair for block in sort_rows(blocks, work.folder) for pair in _one_by_one(block))

    def confirmed() -> Iterator[np.ndarray]:
        for document, group in groupby(pairs, itemgetter(0)):
            note, earlier = work.note(document), sorted({first for _, first in group})
            if (original := next((each for each in earlier if _is_copy(work, note, each)), None)) is not None:
                yield np.array([[document, original]], np.uint64)

    return _store(draft, confirmed())


def copies_in(work: Work, span: int) -> Iterator[tuple[int, int]]:
    """The ids of the span's copies, in order, each with its original's."""
    if work.config.prepare.duplicates.enabled:
        rows = work.piece("copies", work.plan.chunk_of(span)) / "rows"
        for block in read_between(rows, span << OFFSET_BITS, span + 1 << OFFSET_BITS):
            yield from _one_by_one(block)


def removal_of(work: Work, note: Note, original: int) -> Removal:
    first = work.note(original)
    what = note.modalities[0] if note.is_pair else "text"
    return Removal(
        f"{'exact' if first.digest == note.digest else 'near'} duplicates", what, work.where(original, first)
    )


def _pairs(keys: Blocks) -> Iterator[np.ndarray]:
    """From sorted (key, id), the rows (id, the first id with that key)."""
    leader = np.zeros((0, 2), np.uint64)
    for block in keys:
        rows = np.concatenate([leader, block])
        leads = np.append(True, rows[1:, 0] != rows[:-1, 0])
        firsts = rows[leads][leads.cumsum() - 1]
        yield np.stack([rows[:, 1], firsts[:, 1]], axis=1)[~leads]
        leader = firsts[-1:]


def _is_copy(work: Work, note: Note, original: int) -> bool:
    first = work.note(original)
    if note.digest == first.digest:
        return True
    if not note.signature or len(note.signature) != len(first.signature):
        return False
    signatures = b64decode(note.signature), b64decode(first.signature)
    if note.is_pair:
        return look_alike(*signatures)
    return text_similarity(*signatures) >= work.config.prepare.duplicates.similarity


def _one_by_one(rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """A whole block of Python numbers would take many times the block's memory."""
    for start in range(0, len(rows), 2**12):
        yield from rows[start : start + 2**12].tolist()


def _store(draft: Path, rows: Blocks) -> Content:
    with (draft / "rows").open("wb") as file:
        write_rows(file, rows)
    return {}
