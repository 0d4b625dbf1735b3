"""Tokenized documents on disk.

A shard is a flat file of token ids and a table of int64 pairs, one for each document: the position at which it starts
among the shard's positions, and the index of its first token. A last row holds the total. A document of n tokens takes
n + 1 positions, since its end is a target too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ernie.data.reading.files import map_file


@dataclass(frozen=True, eq=False)
class Shard:
    tokens: Path
    dtype: str
    table: Path
    positions: int
    documents: int


# Each map holds a file open, and a Mac allows a process only 256.
@lru_cache(maxsize=32)
def open_shard(shard: Shard) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Maps the token ids, and the table's two columns."""
    table = map_file(shard.table, "<i8").reshape(-1, 2)
    return map_file(shard.tokens, shard.dtype), table[:, 0], table[:, 1]


@lru_cache(maxsize=64)
def mapped(owner: Any, name: str, dtype: Any) -> np.ndarray:
    """The file `name` in the `folder` of `owner`."""
    return map_file(owner.folder / name, dtype)


def documents_of(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Each document's first token, and its number of tokens."""
    _, offsets, starts = open_shard(shard)
    return starts[:-1], np.diff(offsets) - 1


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
        """Returns what `load_shards` needs to know of it."""
        append(self._table, np.array([self.positions, 0], "<i8"))
        return self.name, self.dtype, self.positions


def load_shards(folder: Path, shards: Iterable[tuple[str, str, int]], sizes: Mapping[str, int]) -> list[Shard]:
    """The finished shards of a folder whose files have those `sizes`."""
    return [
        Shard(folder / f"{name}.tokens", dtype, folder / f"{name}.table", positions, sizes[f"{name}.table"] // 16 - 1)
        for name, dtype, positions in shards
    ]


def append(path: Path, values: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(values.tobytes())
