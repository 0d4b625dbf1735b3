"""Tokenized documents on disk.

A shard is a flat file of token ids and a table of int64 pairs, one for each document: the position at which it starts
among the shard's positions, and the index of its first token. A last row holds the total. A document of n tokens takes
n + 1 positions, since its end is a target too.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ernie.data.arrays import Array, Folder, append

_ROW = np.dtype(("<i8", 2))


class Shard(NamedTuple):
    tokens: Array
    table: Array
    positions: int

    @classmethod
    def open(cls, folder: Folder, name: str, dtype: str, positions: int) -> "Shard":
        """From what `ShardWriter.finish` returned."""
        return cls(folder.array(f"{name}.tokens", dtype), folder.array(f"{name}.table", _ROW), positions)

    @property
    def documents(self) -> int:
        return len(self.table) - 1

    def between(self, low: int, high: int) -> np.ndarray:
        """The rows of the documents that have positions in [low, high), and one more."""
        offsets = self.table.unchecked()[:, 0]
        return self.table[max(offsets.searchsorted(low, "right") - 1, 0) : offsets.searchsorted(high, "left") + 1]

    def extents(self) -> np.ndarray:
        """[documents, 2]: each one's first token, and its number of tokens."""
        offsets, starts = self.table[:].T
        return np.stack([starts[:-1], np.diff(offsets) - 1], axis=1)

    def ids(self, chosen: np.ndarray | slice = slice(None)) -> Iterator[np.ndarray]:
        """Of each chosen document."""
        return (self.tokens[start : start + length] for start, length in self.extents()[chosen].tolist())


def token_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<i4"


class ShardWriter:
    """Writes the shard `name` in `folder`, a few documents at a time."""

    def __init__(self, folder: Path, name: str, dtype: str) -> None:
        self.name, self.dtype, self.positions = name, dtype, 0
        self._tokens, self._table, self._written = folder / f"{name}.tokens", folder / f"{name}.table", 0

    def add_tokens(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Adds documents of `lengths`, whose ids lie end to end in `ids`."""
        self.add_rows(self._written + lengths.cumsum() - lengths, lengths)
        append(self._tokens, ids.astype(self.dtype))
        self._written += len(ids)

    def add_rows(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Adds documents whose ids are already in a file."""
        sizes = lengths + 1
        append(self._table, np.stack([self.positions + sizes.cumsum() - sizes, starts], axis=1, dtype="<i8"))
        self.positions += int(sizes.sum())

    def finish(self) -> tuple[str, str, int]:
        append(self._table, np.array([self.positions, 0], "<i8"))
        return self.name, self.dtype, self.positions
