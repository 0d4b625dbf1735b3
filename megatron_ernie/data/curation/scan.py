"""The first pass over the input: a note on each document, and the sorted keys of those that pass."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megatron_ernie.data.curation.judge import DAMAGED, Judge
from megatron_ernie.data.curation.pieces import Content
from megatron_ernie.data.curation.sorting import sort_rows, write_rows
from megatron_ernie.data.curation.spans import read_span
from megatron_ernie.data.curation.work import OFFSET_BITS, Scanned, Work
from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import text_draw
from megatron_ernie.errors import DamagedRecordError, refuse


def scan_chunk(work: Work, chunk: int, draft: Path) -> Content:
    """Writes `notes`, `draws` and `keys`. The ids there count spans from the chunk's first, so other input may move."""
    scan = _Scan(work)
    with ExitStack() as files:
        notes, draws, keys = (files.enter_context((draft / name).open("wb")) for name in ("notes", "draws", "keys"))
        rows = (block for number in work.plan.chunks[chunk] for block in scan.rows(number, notes, draws))
        write_rows(keys, sort_rows(rows, work.folder))
    return {"spans": scan.spans, "modalities": scan.modalities}


def check_damage(work: Work) -> None:
    """Stop if too many records are damaged. The second pass names them all, in `removed.jsonl`."""
    flawed = [number for number, each in enumerate(work.scanned) if each.damaged or each.unreadable]
    if flawed:
        sound = sum(each.documents - each.damaged for each in work.scanned)
        damaged = sum(each.damaged + each.unreadable for each in work.scanned)
        Damage(sound, damaged, [_first_damage(work, flawed[0])]).check("data.train", work.config.data.max_damaged)


def _first_damage(work: Work, span: int) -> str:
    """A scan cannot word it, since it does not know the numbers of its lines."""
    try:
        for _ in read_span(work.plan.spans[span], work.config.data.text_key, refuse, work.first_lines[span]):
            pass
    except DamagedRecordError as error:
        return str(error)
    return next(note.removal.detail for _, note in work.notes(span) if note.removal and note.removal.step == DAMAGED)


class _Scan:
    def __init__(self, work: Work) -> None:
        self.work, self.judge = work, Judge(work.config.prepare, work.benchmarks)
        self.spans: list[Scanned] = []
        self.modalities: dict[str, str] = {}
        """The place of a document that passed, for each."""

    def rows(self, number: int, notes: BinaryIO, draws: BinaryIO) -> Iterator[np.ndarray]:
        """The (key, id) of each document of a span."""
        span, offset, first = self.work.plan.spans[number], notes.tell(), draws.tell() // 8
        damaged = unreadable = 0

        def count(_: DamagedRecordError) -> None:
            nonlocal unreadable
            unreadable += 1

        for document in read_span(span, self.work.config.data.text_key, count):
            note, keys = self.judge(document)
            block = np.empty((len(keys), 2), np.uint64)
            block[:, 0], block[:, 1] = keys, len(self.spans) << OFFSET_BITS | notes.tell()
            yield block
            notes.write(note.line())
            draws.write(text_draw(document.text).to_bytes(8))
            damaged += bool(note.removal and note.removal.step == DAMAGED)
            for modality in note.modalities:
                self.modalities.setdefault(modality, str(note.place))
        self.spans.append(Scanned(offset, first, draws.tell() // 8 - first, damaged, unreadable, span.count_lines()))
