"""A checkpoint's fp32 tensors, stored as boxes. What one layout wrote, any other reads.

The files are those of `torch.distributed.checkpoint`: each rank's boxes, one `torch.save` archive after another, and a
pickled `.metadata`. We read neither kind of pickle. Our own index says where each box's values lie, and holds its
checksum, so a rank verifies just what it reads, as it reads it.
"""

import io
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME
from megatron_ernie.checkpoint.overlap import plan_copies
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync
from megatron_ernie.formats import checksum
from megatron_ernie.parallel.sharding import Box, Index

INDEX = "tensors.json"

TensorIndex = dict[str, dict[str, Any]]
"""Each tensor's "shape" and "boxes"."""


class StoredBox(NamedTuple):
    rank: int
    start: int
    length: int
    """Of its archive, in the rank's file."""
    values_at: int
    """In the archive."""
    checksum: str
    offsets: Index
    sizes: Index


class Written(NamedTuple):
    name: str
    shape: Index
    box: StoredBox


def file_name(rank: int) -> str:
    return f"__{rank:d}_0.distcp"


def write_boxes(folder: Path, rank: int, boxes: Sequence[Box]) -> list[Written]:
    """Write one rank's file. Each box is on the host, in memory of its own."""
    written, archive = [], io.BytesIO()
    with (folder / file_name(rank)).open("wb") as file:
        for box in boxes:
            archive.seek(0)
            torch.save(box.values, archive)
            length = archive.truncate()
            archive.seek(0)
            values_at = torch._C.PyTorchFileReader(archive).get_record_offset("data/0")  # type: ignore[attr-defined]
            with archive.getbuffer() as content:
                place = rank, file.tell(), length, values_at, checksum(content)
                file.write(content)
            written.append(Written(box.name, box.shape, StoredBox(*place, box.offsets, tuple(box.values.shape))))
    sync(folder / file_name(rank))
    return written


def write_index(folder: Path, written: Iterable[Written]) -> TensorIndex:
    """From what all ranks wrote. Together they hold each element once."""
    index: TensorIndex = {}
    for name, shape, box in written:
        index.setdefault(name, {"shape": shape, "boxes": []})["boxes"].append(box)
    for name, entry in index.items():
        assert sum(math.prod(box.sizes) for box in entry["boxes"]) == math.prod(entry["shape"]), f"{name} has gaps"
    (folder / INDEX).write_text(json.dumps(index, separators=(",", ":")))
    return index


class StoredTensors:
    """Those of the checkpoint in `folder`. It holds one stored box at a time, and takes no collective."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def index(self) -> TensorIndex:
        return json.loads(CHECKPOINT.read(self.folder / FILE_NAME).read_bytes(INDEX))

    @cached_property
    def file_sizes(self) -> dict[str, int]:
        ends: dict[int, int] = {}
        for rank, start, length, *_ in (box for entry in self.index.values() for box in entry["boxes"]):
            ends[rank] = max(start + length, ends.get(rank, 0))
        return {file_name(rank): ends[rank] for rank in sorted(ends)}

    def read(self, boxes: Sequence[Box]) -> None:
        """Fill `boxes` in place."""
        for box in boxes:
            if self.index.get(box.name, {}).get("shape") != list(box.shape):
                raise UserError(f"the checkpoint {self.folder} has no tensor {box.name} of shape {list(box.shape)}.")
        plan = plan_copies(boxes, self._boxes_of)
        for stored, values in self._load(plan):
            for target, source in plan[stored]:
                target.copy_(values[source])

    def verify(self, files: Collection[str]) -> None:
        """Read all boxes in these of the ranks' files."""
        for _ in self._load(box for name in self.index for box in self._boxes_of(name) if file_name(box.rank) in files):
            pass

    def _boxes_of(self, name: str) -> list[StoredBox]:
        return [StoredBox._make([*place, tuple(at), tuple(sizes)]) for *place, at, sizes in self.index[name]["boxes"]]

    def _load(self, boxes: Iterable[StoredBox]) -> Iterator[tuple[StoredBox, Tensor]]:
        """In the order of the files. The values last until the next are read."""
        ordered = sorted(boxes)
        buffer = np.empty(max((box.length for box in ordered), default=0), np.uint8)
        for rank, in_file in groupby(ordered, lambda box: box.rank):
            path = self.folder / file_name(rank)
            with CHECKPOINT.reading(path), path.open("rb") as file:
                CHECKPOINT.check_size(path, os.fstat(file.fileno()).st_size, self.file_sizes[path.name])
                for box in in_file:
                    file.seek(box.start)
                    archive = buffer[: file.readinto(buffer[: box.length].data)]
                    if checksum(archive.data) != box.checksum:
                        raise CHECKPOINT.damaged(path, "fails its checksum")
                    values = archive[box.values_at :][: 4 * math.prod(box.sizes)]
                    yield box, torch.from_numpy(values).view(torch.float32).view(box.sizes)
