"""A class is the records of one source that have one input and output modality, such as text>image.

For each turn the cache holds a table of its documents and their lengths. A table is sorted by the records' draws, so
its order is random and follows from their content alone: not from names, formats or the edges of shards.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.arrays import Array, Folder, append
from megatron_ernie.data.cache import Advance, Job, Manifest, provide
from megatron_ernie.data.draws import DRAWS, digest
from megatron_ernie.data.indexing.media import AUDIO, CHAT, INTERLEAVED, TEXT, MediaShard
from megatron_ernie.data.settings import Direction
from megatron_ernie.data.streaming.plan import Plan, Rules, length_of
from megatron_ernie.sequence.shapes import MODALITIES

BLOCKS = 2**16
"""A table is divided into at most this many runs of documents, whose lengths are all that an epoch keeps in memory."""

# Big-endian, so that sorting a table's rows as bytes, in place on the disk, sorts them by their fields.
_DOCUMENT = np.dtype([("draw", ">u8"), ("number", ">u4"), ("length", ">u4"), ("shard", ">u4"), ("row", ">u4")])
_VOICE = np.dtype([("speaker", ">u8"), ("item", ">u8"), ("shard", ">u4"), ("row", ">u4")])


class Selection(NamedTuple):
    """Which records a class has."""

    shards: tuple[MediaShard, ...]
    group: int
    direction: Direction
    draws: tuple[int, int] = (0, DRAWS)
    """The range of the draws by which records are held out."""

    @property
    def name(self) -> str:
        if self.group == CHAT:
            return "chat"
        if self.group == INTERLEAVED:
            return "interleaved" if self.direction == "both" else f"interleaved ({self.direction})"
        return f"{MODALITIES[self.group]}>text" if self.direction == "read" else f"text>{MODALITIES[self.group]}"

    def rows(self, parts: np.ndarray) -> np.ndarray:
        """Those of a shard's parts that it has."""
        low, high = self.draws
        chosen = (parts["group"].clip(max=CHAT) == self.group) & (parts["held"] >= low) & (parts["held"] < high)
        if self.group != INTERLEAVED and self.direction == "read":
            uncaptioned = (parts["kind"] == TEXT) & (parts["sizes"][:, 0] == 0)
            chosen &= ~(uncaptioned | np.roll(uncaptioned, -1))
        return np.flatnonzero(chosen)


class MediaClass:
    """Make it with `open_classes`."""

    def __init__(self, selection: Selection, rules: Rules, folder: Folder) -> None:
        self.selection, self.rules, self.folder, self.name = selection, rules, folder, selection.name
        manifest = folder.manifest
        self.counts: list[int] = manifest["counts"]
        """The documents of each turn."""
        self.totals: list[int] = manifest["totals"]
        """The positions of each turn."""
        self.longest: int = manifest["longest"]
        self.records: int = manifest["records"]
        self.left_out: int = manifest["left_out"]
        """The records that do not fit, in the worst turn."""
        self.needs: tuple[int, int] = manifest["needs"]
        """The sequence lengths that the shortest and the longest of those need."""

    @property
    def positions(self) -> int:
        """In an average epoch."""
        return -(-sum(self.totals) // len(self.totals))

    def documents(self, turn: int) -> Array:
        """Each one's `length`, the `shard` and `row` of its record, and its `number` among that record's."""
        return self.folder.array(f"documents{turn}", _DOCUMENT)

    def lengths(self, turn: int, rows: np.ndarray) -> np.ndarray:
        return self.documents(turn).take(rows)["length"].astype(np.int64)

    def blocks(self, turn: int) -> tuple[int, np.ndarray]:
        """The documents in a block, and each block's positions."""
        return _block_size(self.counts[turn]), self.folder.array(f"blocks{turn}", "<i8")[:]

    def other_clip(self, part: np.void, choice: int) -> tuple[MediaShard, int] | None:
        """The shard and row of another clip of the speaker of `part`, if there is one. Any integer is a `choice`."""
        voices = self.folder.array("voices", _VOICE)
        keys = voices.unchecked().view(f"S{_VOICE.itemsize}")
        speaker, own = (int(part[field]).to_bytes(8) for field in ("speaker", "item"))
        edges = speaker, speaker + own, speaker + own + b"\xff" * 8, speaker + b"\xff" * 16
        begin, own_begin, own_end, end = found = keys.searchsorted(np.array(edges, keys.dtype)).tolist()
        for row in found:
            voices[max(row - 1, 0) : row + 1]  # Checks what the search relied on.
        if not (others := end - begin - (own_end - own_begin)):
            return None
        place = begin + choice % others
        place += 0 if place < own_begin else own_end - own_begin
        voice = voices[place : place + 1][0]
        return self.selection.shards[voice["shard"]], int(voice["row"])


def open_classes(selections: Sequence[Selection], rules: Rules, cache: Path) -> list[MediaClass]:
    """Builds the tables that the cache lacks."""
    jobs = []
    for selection in selections:
        shards, *choice = selection
        # Sequence lengths in which all records fit share their tables.
        seq_len = min(rules.seq_len, max(shard.longest for shard in shards))
        key = digest([shard.key for shard in shards], choice, seq_len, *rules[1:])
        jobs.append(Job(cache / "classes" / key, 1, partial(_fill, selection, rules)))
    return [MediaClass(selection, rules, folder) for selection, folder in zip(selections, provide(jobs), strict=True)]


def _fill(selection: Selection, rules: Rules, draft: Path, _: Advance) -> Manifest:
    records, left_out, needs = 0, [0] * rules.turns, set()
    for number, shard in enumerate(selection.shards):
        table = shard.parts[:]
        rows = selection.rows(table)
        parts = table[rows]
        records += int((parts["place"] == 0).sum())
        for turn in range(rules.turns):
            (first, order, length), unfit = _documents(Plan(parts, selection.direction, turn, rules))
            table = _table(_DOCUMENT, parts["draw"][first], order, length, number, rows[first])
            append(draft / f"documents{turn}", table)
            left_out[turn] += len(unfit)
            needs.update(unfit)
            if turn == 0 and (selection.group, selection.direction) == (AUDIO, "generate"):
                clips = first[parts["speaker"][first] != 0]
                table = _table(_VOICE, parts["speaker"][clips], parts["item"][clips], number, rows[clips])
                append(draft / "voices", table)
    if (draft / "voices").exists():
        _sort(draft / "voices", _VOICE)
    counts, totals, longest = zip(*_finish_tables(draft, rules.turns), strict=True)
    return {
        "counts": counts,
        "totals": totals,
        "longest": max(longest),
        "records": records,
        "left_out": max(left_out),
        "needs": (min(needs, default=0), max(needs, default=0)),
    }


def _documents(plan: Plan) -> tuple[np.ndarray, list[int]]:
    """[3, documents]: first row, number in its record, length. Also what each record that is left out needs."""
    firsts, lengths, fits = plan.lengths()
    cut, unfit = [], []
    for first in firsts[~fits].tolist():
        documents = plan.documents(first)
        cut += [(first, number, length_of(document)) for number, document in enumerate(documents)]
        if not documents:
            unfit.append(plan.needs(first))
    whole = np.stack([firsts, np.zeros_like(firsts), lengths], axis=1)[fits]
    return np.concatenate([whole, np.array(cut, np.int64).reshape(-1, 3)]).T, unfit


def _finish_tables(draft: Path, turns: int) -> Iterator[tuple[int, int, int]]:
    """Sorts each and sums its blocks. Gives its documents, their positions and the longest."""
    for turn in range(turns):
        lengths = _sort(draft / f"documents{turn}", _DOCUMENT)["length"]
        size = _block_size(len(lengths))
        whole = len(lengths) // size * size
        blocks = lengths[:whole].reshape(-1, size).sum(axis=1, dtype=np.int64)
        if whole < len(lengths):
            blocks = np.append(blocks, lengths[whole:].sum(dtype=np.int64))
        append(draft / f"blocks{turn}", blocks.astype("<i8"))
        yield len(lengths), int(blocks.sum()), int(lengths.max(initial=0))


def _table(dtype: np.dtype, *columns: np.ndarray | int) -> np.ndarray:
    table = np.empty(np.shape(columns[0]), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        table[name] = column
    return table


def _sort(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.stat().st_size:
        return np.empty(0, dtype)
    rows = np.memmap(path, f"S{dtype.itemsize}", "r+")
    rows.sort()
    rows.flush()
    return rows.view(dtype)


def _block_size(documents: int) -> int:
    return max(1, -(-documents // BLOCKS))
