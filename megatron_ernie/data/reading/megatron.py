"""Reads Megatron's pairs of files: token ids in a .bin, and where each sequence and document starts in an .idx."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron_ernie.data.reading.decoding import reading
from megatron_ernie.data.reading.files import map_file, with_ending
from megatron_ernie.errors import UserError

# Magic, version, the code of the ids' type, the number of sequences, and the number of documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 2**20


class MegatronPair:
    """A pair whose header and sizes agree. It keeps no file open."""

    def __init__(self, idx: Path) -> None:
        tokens = with_ending(idx.with_suffix(""), ".bin")
        if tokens is None:
            raise UserError(f"{idx} has no .bin file beside it. Megatron data needs both files of the pair.")
        self.idx, self.bin = idx, tokens
        with reading(idx), idx.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, code, self._sequences, self._boundaries = _HEADER.unpack(header)
        self._require(magic == _MAGIC and version == 1, "it does not begin as a Megatron index of version 1 does")
        self._require(code in _TYPES, "its token ids are not integers")
        size = _HEADER.size + 12 * self._sequences + 8 * self._boundaries
        self._require(idx.stat().st_size == size, f"a text index with its header would be {size:,} bytes long")
        self._require(self._sequences > 0 and self._boundaries > 1, "it lists no document")
        self.dtype = np.dtype(_TYPES[code])

        lengths, pointers, boundaries = self._tables()
        self._require(boundaries[0] == 0 and boundaries[-1] == self._sequences, "some sequences are in no document")
        size = int(pointers[-1]) + int(lengths[-1]) * self.dtype.itemsize
        self._require(tokens.stat().st_size == size, f"it needs {tokens.name} to be {size:,} bytes long")
        self._require(size % self.dtype.itemsize == 0, "its last sequence does not start at a token")
        self._require(size > 0, "its documents are all empty")

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In chunks: the first token and the length, both int64, of each document that is not empty."""
        lengths, pointers, boundaries = self._tables()
        self._require(pointers[0] == 0, "its first sequence does not start the .bin file")
        for first in range(0, self._sequences, _CHUNK):
            sizes = lengths[first : first + _CHUNK].astype(np.int64) * self.dtype.itemsize
            steps = np.diff(pointers[first : first + _CHUNK + 1])
            adjacent = (sizes >= 0).all() and (steps == sizes[: len(steps)]).all()
            self._require(adjacent, "its sequences do not follow one another")
        end = self.bin.stat().st_size
        for first in range(0, self._boundaries - 1, _CHUNK):
            sequence = np.array(boundaries[first : first + _CHUNK + 1])
            ordered = (sequence[1:] >= sequence[:-1]).all() and sequence[-1] <= self._sequences
            self._require(ordered, "its documents are out of order")
            edges = np.where(sequence < self._sequences, pointers[np.minimum(sequence, self._sequences - 1)], end)
            edges //= self.dtype.itemsize
            sizes = np.diff(edges)
            yield edges[:-1][sizes > 0], sizes[sizes > 0]

    def tokens(self) -> Iterator[np.ndarray]:
        """Every token id, in chunks."""
        with reading(self.bin), self.bin.open("rb") as file:
            while chunk := file.read(_CHUNK * self.dtype.itemsize):
                yield np.frombuffer(chunk, self.dtype)

    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sequence's length in tokens and offset in bytes, and each document's first sequence."""
        body = map_file(self.idx, "u1")[_HEADER.size :]
        lengths, pointers, boundaries = np.split(body, [4 * self._sequences, 12 * self._sequences])
        return lengths.view("<i4"), pointers.view("<i8"), boundaries.view("<i8")

    def _require(self, condition: bool | np.bool_, flaw: str) -> None:
        if not condition:
            raise UserError(f"{self.idx} is not a usable Megatron index: {flaw}. Copy or build the pair again.")
