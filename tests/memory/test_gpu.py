"""Real allocation failures. Each test has processes of its own, as the allocator's settings last for a process."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.config import read_config
from megatron_ernie.memory.allocator import VARIABLES
from megatron_ernie.memory.room import Shortage
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.training.footprint.parts import Setup
from megatron_ernie.training.footprint.state import Weights
from megatron_ernie.training.footprint.step import Step
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer
from tests.support.memory import WHOLE_BATCHES, assert_same_step, full_batch, take_step, with_memory
from tests.support.training import tiny_config

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
MODEL = {
    "layers": 8, "hidden": 512, "head_dim": 128, "experts": 8, "experts_per_token": 2, "expert_width": 2048,
    "shared_experts": 0, "dense_layers": 0, "mtp_depth": 0, "init_std": 0.02,
}  # fmt: skip
EVEN, ALL_TO_RANK_0 = [[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 1]]
FRAGMENTING = """
import sys
from megatron_ernie.memory.allocator import use_expandable_segments
if sys.argv[1] == "ours":
    use_expandable_segments()
import torch
def allocate(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
allocate(960)  # The pieces are cut from this one segment.
pieces = [allocate(40) for _ in range(24)]
del pieces[::2]
try:
    allocate(400)
except torch.OutOfMemoryError:
    print("failed")
else:
    print("succeeded")
"""


@pytest.fixture
def expandable(monkeypatch):
    """For the ranks, which start CUDA after they have taken over this environment."""
    monkeypatch.setenv(VARIABLES[0], "expandable_segments:True")


def capped(world, config, share, settings):
    """All tokens go to two experts, under a cap of `share` of the peak with even routing."""
    device, batch = choose_device("cuda"), full_batch(config, ALL_TO_RANK_0)
    take_step(world, config, full_batch(config, EVEN), device=device)
    budget = int(share * torch.cuda.max_memory_allocated())
    gc.collect()
    free = take_step(world, config, batch, device=device)
    gc.collect()
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    taken = take_step(world, with_memory(config, budget, **settings), batch, device=device)
    return taken, free, torch.cuda.memory_stats()["num_ooms"] - failures


@pytest.mark.parametrize(("ranks", "share"), [(1, 0.8), (2, 1.1)], ids=["a small card", "a spike"])
def test_a_step_that_fails_without_the_measures_completes_with_them(ranks, share, expandable):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    train = {"seq_len": 8192, "global_batch": 4 * ranks, "micro_batch": 4, "precision": "bf16"}
    config = tiny_config(model=MODEL, train=train, parallel={"ep": ranks})
    with pytest.raises(RuntimeError, match=Shortage.__name__):
        run_ranks(ranks, capped, config, share, {"offload": False, "expert_rows": WHOLE_BATCHES}, timeout=300)
    for rank, (taken, free, failures) in enumerate(run_ranks(ranks, capped, config, share, {}, timeout=300)):
        assert_same_step(taken, free, bound=1e-5)
        assert (free.moved, taken.sent) == (0, free.sent)
        assert (taken.moved > 0) == (failures > 0) == (rank == 0)


def test_a_large_allocation_succeeds_in_fragmented_memory():
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}

    def outcome(allocator):
        command = [sys.executable, "-c", FRAGMENTING, allocator]
        return subprocess.run(command, env=environment, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    assert (outcome("default").strip(), outcome("ours").strip()) == ("failed", "succeeded")


def measured_and_planned(world, config, vocab_size):
    """The weights stay zero, which changes no size on one rank."""
    device = choose_device("cuda")
    trainer = Trainer(config, vocab_size, Mesh(config.parallel, world, device, config.model.kv_heads), "bf16")
    trainer.step(full_batch(config).to(device), 1)
    setup = Setup(config.model, vocab_size, "bf16", config.parallel, config.memory, 1, on_gpu=True)
    step = Step(setup, trainer.recipe.stages[0], 1, Weights(setup, ()).states(config.parallel, 1))
    return torch.cuda.max_memory_allocated(), sum(step.held(0))


def test_the_planned_peak_of_ablation_3b_is_within_a_tenth(expandable):
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs an 80 GB card")
    config = read_config(Config, ROOT / "examples" / "ablation-3b.yaml", ["train.global_batch=2"])
    ((measured, planned),) = run_ranks(1, measured_and_planned, config, 32_768, timeout=300)
    assert planned == pytest.approx(measured, rel=0.1)
