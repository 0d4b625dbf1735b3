"""Sorting more pairs of numbers than memory holds, and reading a range of them back."""

import os
import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

ROWS_IN_MEMORY = 2**18
ROW_BYTES = 16
_FAN_IN = 64

Blocks = Iterable[np.ndarray]
"""Rows of two numbers, as uint64 [rows, 2], a few at a time."""


def sort_rows(blocks: Blocks, scratch: Path) -> Iterator[np.ndarray]:
    """The rows in order of their first number. Those with the same one stay in the order in which they came."""
    # A file without a name goes with its process, however that ends.
    with tempfile.TemporaryFile(dir=scratch) as file:
        runs = [_append(file, [_sorted(run)]) for run in _gather(blocks)]
        while len(runs) > _FAN_IN:
            runs = [_append(file, _merge(file, runs[at : at + _FAN_IN])) for at in range(0, len(runs), _FAN_IN)]
        yield from _merge(file, runs)


def read_rows(file: BinaryIO, rows: range, block: int | None = None) -> Iterator[np.ndarray]:
    block = block or ROWS_IN_MEMORY
    for start in rows[::block]:
        file.seek(start * ROW_BYTES)
        yield np.frombuffer(file.read(min(block, rows.stop - start) * ROW_BYTES), "<u8").reshape(-1, 2)


def read_between(path: Path, low: int, high: int) -> Iterator[np.ndarray]:
    """The rows of a sorted file whose first number is in [low, high)."""
    with path.open("rb") as file:
        numbers = range(path.stat().st_size // ROW_BYTES)

        def first_number(row: int) -> int:
            return int.from_bytes(os.pread(file.fileno(), 8, row * ROW_BYTES), "little")

        yield from read_rows(file, range(*(bisect_left(numbers, edge, key=first_number) for edge in (low, high))))


def write_rows(file: BinaryIO, blocks: Blocks) -> None:
    for block in blocks:
        file.seek(0, os.SEEK_END)
        file.write(block.astype("<u8", copy=False).tobytes())


def _gather(blocks: Blocks) -> Iterator[np.ndarray]:
    run, filled = np.empty((ROWS_IN_MEMORY, 2), np.uint64), 0
    for block in blocks:
        while len(block):
            taken, block = block[: len(run) - filled], block[len(run) - filled :]
            run[filled : filled + len(taken)] = taken
            filled = (filled + len(taken)) % len(run)
            if not filled:
                yield run
    yield run[:filled]


def _sorted(rows: np.ndarray) -> np.ndarray:
    return rows.take(rows[:, 0].argsort(kind="stable"), axis=0)


def _append(file: BinaryIO, blocks: Blocks) -> range:
    start = file.seek(0, os.SEEK_END)
    write_rows(file, blocks)
    return range(start // ROW_BYTES, file.seek(0, os.SEEK_END) // ROW_BYTES)


def _merge(file: BinaryIO, runs: list[range]) -> Iterator[np.ndarray]:
    readers = [read_rows(file, run, max(1, ROWS_IN_MEMORY // len(runs))) for run in runs if run]
    heads = {reader: next(reader) for reader in readers}
    while heads:
        # No unread row comes before the end of the block that ends lowest. On a tie, earlier runs go first.
        bound, lowest = min((head[-1, 0], place) for place, head in enumerate(heads.values()))
        ready = []
        for place, (reader, head) in enumerate(list(heads.items())):
            count = head[:, 0].searchsorted(bound, "right" if place <= lowest else "left")
            ready.append(head[:count])
            if (rest := head[count:] if count < len(head) else next(reader, None)) is None:
                del heads[reader]
            else:
                heads[reader] = rest
        yield _sorted(np.concatenate(ready))
