"""The arithmetic of memory and traffic, against real ranks."""

from itertools import combinations

import pytest

from benchmarks.ranks import run_ranks
from megatron_ernie.training.footprint.parts import Setup
from megatron_ernie.training.footprint.state import Weights
from megatron_ernie.training.footprint.step import Step
from megatron_ernie.training.recipe import Recipe
from tests.support.documents import SHAPES
from tests.support.memory import full_batch, take_step
from tests.support.training import VOCABULARY, tiny_config

RANKS = 4
MODEL = {"hidden": 64, "experts": 4, "experts_per_token": 3, "expert_width": 32, "dense_width": 96}
SPARSE = {"experts": 8, "experts_per_token": 2, "mtp_depth": 0, "shared_experts": 0, "tie_embeddings": False}
CASES = {
    "dp4": {"train": {"global_batch": 4}},
    "tp4": {"parallel": {"tp": 4}, "train": {"global_batch": 2, "micro_batch": 2, "precision": "bf16"}},
    "pp4": {"parallel": {"pp": 4}, "train": {"global_batch": 5}, "model": SHAPES},
    "cp4": {"parallel": {"cp": 4}, "train": {"global_batch": 3, "micro_batch": 2}},
    "ep4 on two nodes, fp8": {
        "parallel": {"ep": 4, "ranks_per_node": 2},
        "train": {"global_batch": 4, "seq_len": 448, "precision": "fp8"},
        "model": SPARSE,
    },
    "pp2-vp2-ep2, fp8 storage": {
        "parallel": {"pp": 2, "vp": 2, "ep": 2},
        "train": {"global_batch": 8, "precision": "bf16"},
        "memory": {"fp8_activations": True},
    },
    "tp2-cp2-ep4, full recomputation": {
        "parallel": {"tp": 2, "cp": 2, "ep": 4},
        "train": {"global_batch": 2, "micro_batch": 2},
        "memory": {"recompute": "full"},
    },
    "tp2-pp2-ep2, selective, in parts": {
        "parallel": {"tp": 2, "pp": 2, "ep": 2, "stage_layers": [3, 1]},
        "train": {"global_batch": 2},
        "memory": {"recompute": "selective", "expert_rows": 256, "loss_rows": 256},
    },
}


def config_of(case):
    sections = CASES[case]
    model, train = MODEL | sections.get("model", {}), {"seq_len": 512} | sections["train"]
    return tiny_config(**sections | {"model": model, "train": train})


def measure(world):
    """Each set of experts is chosen equally often, which is what random routing does on average."""
    results = {}
    for case in CASES:
        config = config_of(case)
        choices = list(combinations(range(config.model.experts), config.model.experts_per_token))
        taken = take_step(world, config, full_batch(config, choices), measure=True)
        results[case] = taken.peak, taken.sent
    return results


@pytest.fixture(scope="module")
def measured():
    return run_ranks(RANKS, measure)


@pytest.mark.parametrize("case", CASES)
def test_peaks_are_within_a_tenth_and_bytes_are_equal_on_every_rank(case, measured):
    config, errors = config_of(case), []
    layout = config.parallel
    setup = Setup(config.model, VOCABULARY, config.train.precision, layout, config.memory, RANKS, on_gpu=False)
    for rank, (peak, sent) in enumerate(each[case] for each in measured):
        states = Weights(setup, (), rank).states(layout, RANKS)
        step = Step(setup, Recipe(config).stages[0], RANKS, states, cp_index=rank // layout.tp % layout.cp)
        index = rank * layout.pp // RANKS
        assert {name: round(size) for name, size in step.sent(index).items()} == sent
        errors.append(sum(step.held(index)) / peak - 1)
        print(f"{case}: rank {rank} {peak / 2**20:.2f} MiB, state {states[index].held / peak:.0%}, {errors[-1]:+.1%}")
    assert max(map(abs, errors)) < 0.1
