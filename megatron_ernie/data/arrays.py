"""Arrays that stay on the disk, and are checked as they are read.

A folder of arrays has the file `checksums`, with one uint64 for each `BLOCK` bytes of its other files, in the order of
their names. A block is checked when it is first read, so that opening terabytes reads none of them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_intdigest

from megatron_ernie.data.reading.files import map_file
from megatron_ernie.errors import UserError

CHECKSUMS = "checksums"
BLOCK = 4096
"""A page, so that checking fetches no more from the disk than reading does."""
MOST_MAPS = 64
"""Each holds a file open, and a Mac allows a process only 256."""


class _Map(NamedTuple):
    content: memoryview
    values: np.ndarray
    is_checked: bytearray
    """For each block."""


@dataclass(frozen=True, eq=False)
class Array:
    """A file of values, which is mapped only while it is among the latest to be read.

    What it gives are views, and a view that is kept keeps the file open.
    """

    path: Path
    dtype: np.dtype
    size: int
    """In bytes."""
    flaw: Callable[[Path], UserError]
    """Makes the error for a file that is not what was written."""
    checksums: "Array | None" = None
    first_block: int = 0
    """Its place in `checksums`. A file that is not ours, such as Megatron's, has none."""

    def __len__(self) -> int:
        return self.size // self.dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        mapped, width = _map(self), self.dtype.itemsize
        start, stop, _ = rows.indices(len(mapped.values))
        first, last = start * width // BLOCK, -(-stop * width // BLOCK)
        if mapped.is_checked.find(False, first, last) >= 0:
            self._check(mapped, range(first, last))
        return mapped.values[rows]

    def take(self, rows: np.ndarray) -> np.ndarray:
        mapped, width = _map(self), self.dtype.itemsize
        blocks = np.append(rows * width, (rows + 1) * width - 1) // BLOCK
        self._check(mapped, set(blocks[~np.frombuffer(mapped.is_checked, bool)[blocks]].tolist()))
        return mapped.values[rows]

    def unchecked(self) -> np.ndarray:
        """For a binary search. A flaw that misleads one lies next to where it ends, so read those rows afterwards."""
        return _map(self).values

    def _check(self, mapped: _Map, blocks: Iterable[int]) -> None:
        if self.checksums is not None:
            expected = self.checksums.unchecked().item
            for block in blocks:
                found = xxh3_64_intdigest(mapped.content[block * BLOCK : (block + 1) * BLOCK])
                if found != expected(self.first_block + block):
                    raise self.flaw(self.path)
                mapped.is_checked[block] = True


@dataclass(frozen=True, eq=False)
class Folder:
    """A folder of arrays. Only the files that `sizes` names are ever opened, and any other name gives no values."""

    path: Path
    sizes: Mapping[str, int]
    flaw: Callable[[Path], UserError]
    manifest: Mapping[str, Any] = field(default_factory=dict)
    """What its writer said of it."""
    _arrays: dict[tuple[str, DTypeLike], Array] = field(default_factory=dict)

    def array(self, name: str, dtype: DTypeLike) -> Array:
        if (name, dtype) not in self._arrays:
            checks = () if name == CHECKSUMS else (self.array(CHECKSUMS, "<u8"), self._first_blocks.get(name, 0))
            array = Array(self.path / name, np.dtype(dtype), self.sizes.get(name, 0), self.flaw, *checks)
            self._arrays[name, dtype] = array
        return self._arrays[name, dtype]

    def verify(self) -> None:
        """Reads and checks all of it."""
        for name in self._first_blocks:
            self.array(name, "u1")[:]

    @cached_property
    def _first_blocks(self) -> dict[str, int]:
        names = sorted(self.sizes.keys() - {CHECKSUMS})
        return dict(zip(names, accumulate((-(-self.sizes[name] // BLOCK) for name in names), initial=0), strict=False))


def append(path: Path, values: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(values.tobytes())


def write_checksums(folder: Path) -> None:
    """Once its arrays are complete."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        with path.open("rb", buffering=2**20) as file:
            blocks = iter(partial(file.read, BLOCK), b"")
            append(folder / CHECKSUMS, np.fromiter(map(xxh3_64_intdigest, blocks), "<u8"))


@lru_cache(maxsize=MOST_MAPS)
def _map(array: Array) -> _Map:
    content = map_file(array.path, "u1") if array.size else np.empty(0, "u1")
    if len(content) != array.size:
        raise array.flaw(array.path)
    return _Map(content.data, np.frombuffer(content, array.dtype), bytearray(-(-array.size // BLOCK)))
