"""The paper's degrees: TP4, PP12 with virtual stages, EP64, CP and ZeRO-1."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.dispatch import cross_node_bytes
from benchmarks.ranks import run_ranks
from megatron_ernie.parallel.world import World
from tests.support.parity import assert_matches_one_rank
from tests.support.training import make_trainer, random_batch, share_of, tiny_config

MODEL = {"layers": 24, "experts": 64, "experts_per_token": 8, "init_std": 0.05}
FULL = {"tp": 4, "pp": 12, "vp": 2, "cp": 2, "ep": 64, "ranks_per_node": 8}


@pytest.mark.large
@pytest.mark.parametrize(
    ("ranks", "layout", "layers", "sequences"),
    [
        pytest.param(4, {"tp": 4}, 24, 6, id="tp4"),
        pytest.param(12, {"pp": 12, "vp": 2}, 24, 15, id="pp12-vp2"),
        pytest.param(64, {"ep": 64, "ranks_per_node": 8}, 3, 64, id="ep64"),
        pytest.param(192, FULL | {"ep": 8, "ranks_per_node": 4}, 24, 6, id="tp4-pp12-vp2-cp2-ep8-dp2"),
    ],
)
def test_the_papers_degrees_match_one_rank(ranks, layout, layers, sequences):
    config = tiny_config(model=MODEL | {"layers": layers}, parallel=layout, train={"global_batch": sequences})
    errors = assert_matches_one_rank(config, ranks, timeout=1200)
    print(f"largest relative error {max(errors.values()):.1e}")


@pytest.mark.large
def test_at_ep64_about_half_the_bytes_of_a_plain_all_to_all_cross_nodes():
    counted = cross_node_bytes()
    assert 0.45 < counted["ours, FP8"] / counted["plain"] <= 0.52


def step_among_mirrors(_, config, rank):
    """One real rank of 768. The fake group moves no data, so each peer is made to answer with what it was sent."""
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=768)
    torch.set_deterministic_debug_mode("warn")  # What a fake collective leaves unwritten is NaN, not chance.
    exchange = dist.all_to_all_single

    def mirror(received, sent, *args, **kwargs):
        work = exchange(received, sent, *args, **kwargs)
        received.copy_(sent) if received.shape == sent.shape else received.zero_()
        return work

    dist.all_to_all_single = mirror
    trainer = make_trainer(config, World(rank, 768))
    for group in trainer.mesh.groups:
        group.bytes_sent = 0
    metrics = trainer.step(share_of(random_batch(config, 0), trainer.mesh), 1)
    held = sum(math.prod(weight.shape) for weight in trainer.model.parameters())
    return list(trainer.model.layers), held, {group.name for group in trainer.mesh.groups if group.bytes_sent}, metrics


@pytest.mark.parametrize(("rank", "stage"), [(0, 0), (389, 6), (767, 11)], ids=["first", "middle", "last"])
def test_a_rank_of_the_full_layout_takes_a_step(rank, stage):
    config = tiny_config(model=MODEL, parallel=FULL, train={"global_batch": 96, "seq_len": 32})
    ((layers, held, talked, metrics),) = run_ranks(1, step_among_mirrors, config, rank)
    assert layers == [str(stage), str(stage + 12)]
    assert held < config.model.parameters(101) / 100
    assert talked >= {"tp", "pp", "cp", "dp", "stage", "kv copies", "ep across nodes", "ep within a node"}
    assert ("end copies" in talked) == (stage != 6)
    assert metrics["tokens"] > 0
