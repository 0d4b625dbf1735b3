"""The index of a checkpoint of a trillion parameters on 768 ranks, from each rank's real boxes with no data."""

import pickle
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import Options, Result
from megatron_ernie.checkpoint.boxes import INDEX, StoredBox, StoredTensors, Written, write_index
from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME
from megatron_ernie.checkpoint.metadata import write_metadata
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer

RANKS, VOCABULARY = 768, 131_072
CONFIG = Config.model_validate(
    {
        "run": {"dir": "unused"},
        "data": {"train": "unused"},
        "train": {"steps": 1},
        "model": {
            "layers": 72, "hidden": 7168, "heads": 64, "kv_heads": 8, "head_dim": 128, "experts": 384,
            "experts_per_token": 8, "expert_width": 2048, "shared_experts": 1, "dense_layers": 1, "mtp_depth": 1,
        },
        "parallel": {"tp": 4, "pp": 12, "vp": 3, "cp": 2, "ep": 64, "ranks_per_node": 8},
    }
)  # fmt: skip


def run(options: Options) -> Iterator[Result]:
    messages = [pickle.dumps(_written(rank)) for rank in range(RANKS)]
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.perf_counter()
        written = [box for message in messages for box in pickle.loads(message)]
        write_metadata(folder, write_index(folder, written))
        CHECKPOINT.write(folder / FILE_NAME, {}, covers=folder.iterdir())
        seconds, began = {"writing the index": time.perf_counter() - began}, time.perf_counter()
        files = StoredTensors(folder).file_sizes
        seconds["reading the index"] = time.perf_counter() - began
        size = f"{(folder / INDEX).stat().st_size / 2**20:.1f} MiB, {len(written):,} boxes in {len(files)} files"
    case = f"{CONFIG.model.parameters(VOCABULARY) / 1e12:.2f}T parameters on TP4 x PP12 x CP2 x DP8, EP64"
    yield Result(case, seconds, notes={"writing the index": size})


def _written(rank: int) -> list[Written]:
    mesh = Mesh(CONFIG.parallel, World(rank, RANKS), torch.device("meta"), CONFIG.model.kv_heads)
    place = rank, 2**32, 2**30, 704, "0" * 16
    return [
        Written(box.name, box.shape, StoredBox(*place, box.offsets, tuple(box.values.shape)))
        for box in Trainer(CONFIG, VOCABULARY, mesh, "bf16").state(with_copies=False)
    ]
