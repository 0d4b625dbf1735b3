"""Byte-level BPE over UTF-16BE. Splitting, merging and dropout are in csrc/data/."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from megatron_ernie._native import BpeEncoder
from megatron_ernie.errors import UserError
from megatron_ernie.formats import Format

TEXT_TOKENIZER = Format(
    "text tokenizer", version=1, remedy="Restore it from a copy, such as the one in each of a run's checkpoints."
)
"""The version also stands for the rules that split text into pieces."""
FILE_NAME = "bpe.json"
BYTES = 256
FIRST_MERGE = BYTES + 2

Merge = tuple[int, int]
_Id = Annotated[int, Field(ge=0, lt=2**31)]


class _Stored(BaseModel):
    dropout: float = Field(ge=0, lt=1)
    merges: list[Annotated[tuple[_Id, _Id], BeforeValidator(lambda merge: str(merge).split())]]
    """Each as "left right", which takes one line."""


def utf16(text: str) -> bytes:
    """The bytes that are tokenized. A lone surrogate passes as it is, and decodes to U+FFFD."""
    return text.encode("utf-16-be", "surrogatepass")


def checked_ids(ids: Sequence[int] | np.ndarray, vocab_size: int) -> list[int]:
    """`ids` as a list, once all are known to be in the vocabulary."""
    listed = np.asarray(ids).tolist()
    for token in listed:
        if not 0 <= token < vocab_size:
            raise UserError(
                f"Token id {token} is not among this tokenizer's {vocab_size}. Use the one that made the ids."
            )
    return listed


class BpeTokenizer:
    """A `TextTokenizer` whose ids are the 256 bytes, start, end, and then one for each merge.

    A merge joins the two bytes of a code unit, or two earlier merges. So only a bare byte has an odd length.
    """

    start_id = BYTES
    end_id = BYTES + 1
    end_ids: tuple[int, ...] = (end_id,)

    def __init__(self, merges: Sequence[Merge], dropout: float = 0.0) -> None:
        self.merges = list(merges)
        self.dropout = float(dropout)
        self.vocab_size = FIRST_MERGE + len(merges)
        self.fingerprint = hashlib.sha256(json.dumps([self.dropout, self.merges]).encode()).hexdigest()
        self._encoder = BpeEncoder(self.merges)
        self.tokens = [bytes([byte]) for byte in range(BYTES)] + [b"", b""]
        for left, right in merges:
            self.tokens.append(self.tokens[left] + self.tokens[right])

    def __reduce__(self) -> tuple[type[Self], tuple[list[Merge], float]]:
        return type(self), (self.merges, self.dropout)

    @classmethod
    def load(cls, file: Path, dropout: float | None = None) -> Self:
        """Read what `save` wrote. A `dropout` replaces the stored one."""
        stored = TEXT_TOKENIZER.read(file).parse(_Stored)
        try:
            return cls(stored.merges, stored.dropout if dropout is None else dropout)
        except ValueError as error:
            raise TEXT_TOKENIZER.damaged(file, f"is wrong at merges ({error})") from error

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        merges = [f"{left} {right}" for left, right in self.merges]
        TEXT_TOKENIZER.write(Path(folder, FILE_NAME), {"dropout": self.dropout, "merges": merges})

    def encode(self, texts: Sequence[str], seeds: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        encoded = [utf16(text) for text in texts]
        if seeds is None:
            return self._encoder.encode(encoded, [0] * len(encoded), 0.0)
        return self._encoder.encode(encoded, seeds, self.dropout)

    def encode_prompt(self, text: str) -> list[int]:
        return [self.start_id, *self.encode([text])[0].tolist()]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        data = bytearray()
        for token in checked_ids(ids, self.vocab_size):
            # Only a bare byte can finish a code unit, so any other token brings the bytes back in step.
            if len(data) % 2 and token >= BYTES:
                data[-1:] = utf16("\N{REPLACEMENT CHARACTER}")
            data += self.tokens[token]
        return data.decode("utf-16-be", "replace")
