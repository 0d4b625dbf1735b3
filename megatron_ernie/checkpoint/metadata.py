"""The file with which `torch.distributed.checkpoint` opens our checkpoints. It is a pickle, and we never read it.

It stands apart because only saving should pay for that slow import.
"""

import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from megatron_ernie.checkpoint.boxes import TensorIndex, file_name

METADATA = ".metadata"


def write_metadata(folder: Path, index: TensorIndex) -> None:
    metadata = dcp.Metadata({}, storage_data={}, version=CURRENT_DCP_VERSION)
    for name, entry in index.items():
        chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in entry["boxes"]]
        about = dcp.TensorProperties(torch.float32), torch.Size(entry["shape"]), chunks
        metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(*about)
        for box, chunk in zip(entry["boxes"], chunks, strict=True):
            place = _StorageInfo(file_name(box.rank), box.start, box.length)
            metadata.storage_data[dcp.MetadataIndex(name, chunk.offsets)] = place
    (folder / METADATA).write_bytes(pickle.dumps(metadata))
