"""The save plan of a trillion-parameter model on 768 ranks, from each rank's real boxes with no data in them."""

import pickle
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from benchmarks.measure import Options, Result
from megatron_ernie.checkpoint.boxes import METADATA, global_metadata, local_plan, read_metadata, write_metadata
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.training.settings import Config
from megatron_ernie.training.trainer import Trainer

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
    seconds, messages = {"a rank's plan, once": 0.0}, []
    for rank in range(RANKS):
        mesh = Mesh(CONFIG.parallel, World(rank, RANKS), torch.device("meta"), CONFIG.model.kv_heads)
        trainer, began = Trainer(CONFIG, VOCABULARY, mesh, "bf16"), time.perf_counter()
        messages.append(pickle.dumps(local_plan(trainer.state(with_copies=False))))
        seconds["a rank's plan, once"] += (time.perf_counter() - began) / RANKS

    began = time.perf_counter()
    plans = [pickle.loads(message) for message in messages]
    metadata = global_metadata(plans)
    seconds["joining the plans, once"] = time.perf_counter() - began
    written = [
        [WriteResult(item.index, 2**30, _StorageInfo(name, 2**32, 2**30)) for item in plan.items]
        for name, plan in ((f"__{rank}_0.distcp", plan) for rank, plan in enumerate(plans))
    ]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        write_metadata(Path(folder), metadata, written)
        seconds["writing the metadata"], began = time.perf_counter() - began, time.perf_counter()
        read_metadata(Path(folder))
        seconds["reading the metadata"] = time.perf_counter() - began
        size = f"{(Path(folder) / METADATA).stat().st_size / 2**20:.1f} MiB, {sum(map(len, written)):,} boxes"
    case = f"{CONFIG.model.parameters(VOCABULARY) / 1e12:.2f}T parameters on TP4 x PP12 x CP2 x DP8, EP64"
    yield Result(case, seconds, notes={"writing the metadata": size})
