"""Boxes of named tensors in the format of `torch.distributed.checkpoint`. What one layout wrote, any other reads."""

import io
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.sharding import Box

METADATA = ".metadata"


def local_plan(boxes: Sequence[Box]) -> SavePlan:
    """What one rank will write."""
    return SavePlan([_write_item(box) for box in boxes])


def global_metadata(plans: list[SavePlan]) -> Metadata:
    """Which boxes make up each tensor, from all ranks' plans. Together they hold each element once."""
    _, metadata = create_default_global_save_plan(plans)
    for name, stored in metadata.state_dict_metadata.items():
        assert isinstance(stored, TensorStorageMetadata)
        assert sum(chunk.sizes.numel() for chunk in stored.chunks) == stored.size.numel(), f"{name} is not covered"
    return metadata


def write_boxes(folder: Path, rank: int, plan: SavePlan, boxes: Sequence[Box]) -> list[WriteResult]:
    """Write one rank's file, and say where each box lies in it."""
    writer = _writer(folder, rank, use_collectives=False)
    return writer.write_data(writer.prepare_local_plan(plan), _Saving(boxes)).wait()


def write_metadata(folder: Path, metadata: Metadata, results: list[list[WriteResult]]) -> None:
    _writer(folder, 0, use_collectives=True).finish(metadata, results)


def read_boxes(folder: Path, boxes: Sequence[Box]) -> None:
    """Fill `boxes` in place, holding one stored box at a time. It takes no collective."""
    try:
        metadata, targets = read_metadata(folder), _by_index(boxes)
        for index, items in _plan_reads(folder, metadata, boxes).items():
            stored = _read_stored(folder, metadata.storage_data[index])
            for item in items:
                target = targets[item.dest_index].detach()[_region(item.dest_offsets, item.lengths)]
                target.copy_(stored[_region(item.storage_offsets, item.lengths)])
    except (OSError, EOFError, RuntimeError, LookupError, ValueError, pickle.UnpicklingError, BadZipFile) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"the checkpoint {folder} cannot be read ({reason}). Move it away to go on from the one before it."
        ) from error


def _plan_reads(folder: Path, metadata: Metadata, boxes: Sequence[Box]) -> dict[MetadataIndex, list[ReadItem]]:
    """For each stored box, the parts of it that `boxes` need."""
    by_name, reads = defaultdict(list), defaultdict(list)
    for box in boxes:
        by_name[box.name].append(box)
    for name, parts in by_name.items():
        stored, items = metadata.state_dict_metadata.get(name), []
        if isinstance(stored, TensorStorageMetadata) and stored.size == parts[0].shape:
            items = create_read_items_for_chunk_list(name, stored, [_chunk(box) for box in parts])
        if sum(item.lengths.numel() for item in items) != sum(box.values.numel() for box in parts):
            raise UserError(f"the checkpoint {folder} has no whole tensor {name} of shape {list(parts[0].shape)}.")
        for item in items:
            reads[item.storage_index].append(item)
    return reads


def _read_stored(folder: Path, place: Any) -> Tensor:
    """A stored box is a zip archive, whose checksums PyTorch writes but never verifies."""
    with (folder / Path(place.relative_path).name).open("rb") as file:
        file.seek(place.offset)
        content = io.BytesIO(file.read(place.length))
    if ZipFile(content).testzip():
        raise BadZipFile(f"a checksum fails in {place.relative_path}")
    content.seek(0)
    return torch.load(content, map_location="cpu", weights_only=True)


def _region(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def read_metadata(folder: Path) -> Metadata:
    with (folder / METADATA).open("rb") as file:
        return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """The metadata is a pickle, which could otherwise run any code."""

    ALLOWED = frozenset(
        {
            *(
                ("torch.distributed.checkpoint.metadata", name)
                for name in (
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
            ("torch", "float32"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"its metadata refers to {module}.{name}")
        return super().find_class(module, name)


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """Nothing: by default it would record the folder's path as a pickled object."""


class _Saving(DefaultSavePlanner):
    def __init__(self, boxes: Sequence[Box]) -> None:
        super().__init__()
        self.values = _by_index(boxes)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.values[index]


def _writer(folder: Path, rank: int, use_collectives: bool) -> _Writer:
    # Without copying ahead, the writer stays off the GPU: the boxes are already on the host.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(rank == 0, rank=rank, use_collectives=use_collectives)
    return writer


def _by_index(boxes: Sequence[Box]) -> dict[MetadataIndex, Tensor]:
    return {MetadataIndex(box.name, box.offsets): box.values for box in boxes}


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), box.values.shape)


def _write_item(box: Box) -> WriteItem:
    data = TensorWriteData(_chunk(box), TensorProperties(box.values.dtype), torch.Size(box.shape))
    return WriteItem(MetadataIndex(box.name, box.offsets), WriteItemType.SHARD, tensor_data=data)


def copy_to_host(boxes: Sequence[Box]) -> list[Box]:
    return [replace(box, values=box.values.to("cpu", copy=True)) for box in boxes]
