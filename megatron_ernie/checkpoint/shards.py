"""Safetensors files with their index, as Hugging Face lays them out, read and written one tensor at a time.

We put each tensor's checksum into its file's header. Other readers ignore it, and other writers drop it.
"""

import functools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json, write_json
from megatron_ernie.formats import Format, checksum
from megatron_ernie.parallel.sharding import Index

MODEL = Format("model", version=1, remedy="Copy, fetch, export or import it again.")
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 4 << 30
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_CHECKSUM = "xxh3:"
_LARGEST_HEADER = 100_000_000
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams")


class Entry(NamedTuple):
    shape: Index
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shards:
    """The tensors in a folder. Opening it reads only the headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self._files: dict[str, Path] = {}
        self._metadata: dict[str, str] = {}
        # The default backend maps a whole file as private memory, which fails if it is larger than the machine's.
        self._open = functools.lru_cache(4)(functools.partial(safe_open, framework="pt", backend="pread"))
        for file in _shard_files(folder):
            with _reading(file):
                self._metadata |= self._open(file).metadata() or {}
                for name in self._open(file).offset_keys():
                    self._add(name, self._open(file).get_slice(name), file)

    def read(self, name: str) -> Tensor:
        file = self._files[name]
        with _reading(file):
            tensor = self._open(file).get_tensor(name)
        if (expected := self._metadata.get(_CHECKSUM + name)) and checksum(_bytes_of(tensor)) != expected:
            raise MODEL.damaged(file, f"fails its checksum in the tensor {name}")
        return tensor

    def _add(self, name: str, header: Any, file: Path) -> None:
        if name in self.entries:
            raise UserError(f"the tensor {name} is in both {self._files[name]} and {file}. Fetch the model again.")
        if header.get_dtype() not in _DTYPES:
            raise UserError(
                f"the tensor {name} in {file} is {header.get_dtype()}, not one of {', '.join(_DTYPES)}. "
                "Use the model's unquantized release."
            )
        self.entries[name], self._files[name] = Entry(tuple(header.get_shape()), _DTYPES[header.get_dtype()]), file


def shard_names(index: Path) -> list[str]:
    """The files that an index lists, all of which lie beside it."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{index} has no weight_map. Fetch the model again.")
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise UserError(f"{index} lists {name!r}. A shard must be a .safetensors file in the index's own folder.")
    return sorted(set(files.values()))


def _shard_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if (folder / INDEX).is_file():
        return [folder / name for name in shard_names(folder / INDEX)]
    pickled = min((file.name for file in folder.iterdir() if file.suffix in _PICKLES), default="pytorch_model.bin")
    raise UserError(
        f"{folder} holds neither {SINGLE} nor {INDEX}. Pickled weights such as {pickled} are never loaded, "
        "because they can run code. Use a release in safetensors."
    )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        with MODEL.reading(file):
            yield
    except SafetensorError as error:
        raise MODEL.damaged(file, f"cannot be read ({error})") from error


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def header_checksum(file: Path) -> str:
    """It stands for the whole file, since the header holds those of the tensors."""
    with MODEL.reading(file), file.open("rb") as opened:
        length = opened.read(8)
        return checksum(length, opened.read(min(int.from_bytes(length, "little"), _LARGEST_HEADER)))


def write_shards(folder: Path, entries: Mapping[str, Entry], tensors: Iterator[Tensor]) -> None:
    """Write the `tensors` that `entries` describe, in that order, each as it comes.

    safetensors' own writer needs a whole shard in memory. Put wider dtypes first, so that every tensor is aligned.
    """
    shards = _fill_shards(entries)
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        files = [SINGLE]
    else:
        where = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        total = sum(entry.bytes for entry in entries.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": where})
    for file, shard in zip(files, shards, strict=True):
        with (folder / file).open("wb") as out:
            checksums = dict.fromkeys(shard, checksum())
            out.seek(len(_header(shard, checksums)))
            for name in shard:
                content = _bytes_of(next(tensors))
                checksums[name] = checksum(content)
                out.write(content)
            out.seek(0)
            out.write(_header(shard, checksums))


def _fill_shards(entries: Mapping[str, Entry]) -> list[dict[str, Entry]]:
    shards: list[dict[str, Entry]] = []
    room = 0
    for name, entry in entries.items():
        if entry.bytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = entry
        room -= entry.bytes
    return shards


def _header(entries: Mapping[str, Entry], checksums: Mapping[str, str]) -> bytes:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | {_CHECKSUM + key: checksums[key] for key in entries}}
    start = 0
    for name, entry in entries.items():
        header[name] = {"dtype": codes[entry.dtype], "shape": entry.shape, "data_offsets": [start, start + entry.bytes]}
        start += entry.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
