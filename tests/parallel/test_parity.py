"""The layout changes the speed, never the result."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.model.layout import layout_problem
from megatron_ernie.model.rows import Rows
from megatron_ernie.parallel.world import World
from tests.support.parity import assert_matches_one_rank, on_one_rank
from tests.support.training import make_trainer, random_batch, record_routing, share_of, tiny_config, train_briefly

EACH_AXIS = {
    "dp4": (4, {}),
    "tp2": (2, {"tp": 2}),
    "tp4-over-2-kv-heads": (4, {"tp": 4}),
    "pp4": (4, {"pp": 4}),
    "pp2-vp2": (2, {"pp": 2, "vp": 2}),
    "pp3-uneven": (3, {"pp": 3, "stage_layers": [0, 4, 0]}),
    "cp3": (3, {"cp": 3}),
    "ep2": (2, {"ep": 2}),
    "ep8-on-4-nodes": (8, {"ep": 8, "ranks_per_node": 2}),
    "ep4-one-a-node": (4, {"ep": 4, "ranks_per_node": 1}),
}
ALL_FIVE = (16, {"tp": 2, "pp": 2, "vp": 2, "cp": 2, "ep": 4, "ranks_per_node": 2})
LAYOUTS = EACH_AXIS | {"tp2-pp2-vp2-cp2-ep4-dp2": ALL_FIVE}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_matches_one_rank(name):
    ranks, layout = LAYOUTS[name]
    assert_matches_one_rank(tiny_config(parallel=layout), ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tp2", "pp2-vp2", "ep2", "cp3", "dp4", "ep8-on-4-nodes"])
def test_layout_matches_one_rank_over_nccl(name):
    ranks, layout = LAYOUTS[name]
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    assert_matches_one_rank(tiny_config(parallel=layout), ranks, timeout=300, device="cuda")


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("name", ["dp4", "tp2", "pp2-vp2", "cp3", "ep8-on-4-nodes", "tp2-pp2-vp2-cp2-ep4-dp2"])
def test_low_precision_stays_within_twice_one_ranks_error(name, precision):
    ranks, layout = LAYOUTS[name]
    # With a tiny epsilon Adam follows a gradient's sign alone, and a small weight's distance would be decided by
    # whether rounding happened to flip one of them.
    train = {"precision": precision, "seq_len": 64, "steps": 4}
    config = tiny_config(parallel=layout, train=train, optimizer={"eps": 1e-2, "lr": 1e-2})
    assert_matches_one_rank(config, ranks)


def random_job(seed):
    """A model with odd sizes, and a layout of at most 12 ranks that accepts it."""
    draw = random.Random(seed)
    while True:
        heads, experts, layers = draw.choice([2, 3, 4, 6]), draw.choice([3, 4, 6, 12]), draw.randint(2, 7)
        model = {
            "layers": layers,
            "hidden": draw.choice([24, 33, 40]),
            "heads": heads,
            "kv_heads": draw.choice([count for count in range(1, heads + 1) if heads % count == 0]),
            "experts": experts,
            "experts_per_token": draw.randint(2, 3),
            "expert_width": draw.choice([7, 16]),
            "shared_experts": draw.randint(0, 2),
            "dense_layers": draw.randint(0, layers - 1),
            "dense_width": draw.choice([23, 48]),
            "mtp_depth": draw.randint(0, 2),
            "tie_embeddings": draw.random() < 0.5,
        }
        layout = {axis: draw.choice([1, 1, 2, 3]) for axis in ("tp", "pp", "vp", "cp")}
        layout |= {"ep": draw.choice([1, 2, 3, 4, 6]), "ranks_per_node": draw.choice([1, 2, 3, 8])}
        train = {"seq_len": draw.randint(9, 50), "global_batch": draw.randint(1, 9), "micro_batch": draw.randint(1, 3)}
        # Among so many models, some element's gradient cancels to 1e-9, and an epsilon of 1e-8 would make a step of
        # its rounding.
        config = tiny_config(model=model, parallel=layout, train=train, optimizer={"eps": 1e-5})
        ranks = layout["tp"] * layout["pp"] * layout["cp"] * draw.randint(1, 3)
        if 4 <= ranks <= 12 and layout_problem(config.parallel, config.model, ranks) is None:
            return config, ranks


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(8, 60))])
def test_random_layout_matches_one_rank(seed):
    assert_matches_one_rank(*random_job(seed))


def test_length_and_batch_size_may_change_between_steps():
    config = tiny_config(parallel={"pp": 2, "vp": 2, "tp": 2})
    sizes = [(24, 6), (37, 1), (9, 7)]
    batches = [
        random_batch(tiny_config(train={"seq_len": length, "global_batch": count}), 0) for length, count in sizes
    ]
    assert_matches_one_rank(
        config.model_copy(update={"train": config.train.model_copy(update={"global_batch": 7})}), 4, batches
    )


def test_context_parallelism_takes_any_column_mask():
    config = tiny_config(parallel={"cp": 4}, train={"seq_len": 600, "global_batch": 1, "steps": 2})
    batches, generator = [], torch.Generator().manual_seed(0)
    for step in range(2):
        ends = torch.randint(601, (1, 12, 6), generator=generator, dtype=torch.int32).sort().values
        ends[:, ::3] = 0  # Keys that nobody sees.
        batches.append(replace(random_batch(config, step), intervals=ends.repeat_interleave(50, 1).view(1, 600, 3, 2)))
    assert_matches_one_rank(config, 4, batches)


def test_ranks_whose_experts_get_no_token_keep_up():
    config = tiny_config(parallel={"ep": 4, "ranks_per_node": 2}, model={"experts_per_token": 2})
    batches = [random_batch(config, step) for step in range(2)]
    to_first_rank = torch.tensor([0, 1], dtype=torch.int32).expand(6, 24, 3, 2)
    assert_matches_one_rank(config, 4, [replace(batch, experts=to_first_rank) for batch in batches])


def free_routing(world, config, batch):
    """Each MoE layer's choices, with the numbers of the rows that they are for."""
    trainer = make_trainer(config, world)
    chosen = record_routing(trainer)
    trainer.step(share_of(batch, trainer.mesh), 1)
    numbered = replace(batch, tokens=torch.arange(batch.tokens.numel()).view_as(batch.tokens))
    rows = Rows(share_of(numbered, trainer.mesh), config.model, trainer.mesh).own
    return {name: (rows.tokens[rows.real], ids[rows.real[0]]) for name, (ids,) in chosen.items()}


def test_free_routing_agrees_with_one_rank():
    ranks, layout = ALL_FIVE
    config = tiny_config(parallel=layout, train={"seq_len": 512, "micro_batch": 6})
    batch = random_batch(config, 0)
    expected = train_briefly(World(), on_one_rank(config), [batch]).routing
    agreeing = [
        (ids[:, :, None] == expected[name][0][rows][:, None]).any(2).flatten()
        for layers in run_ranks(ranks, free_routing, config, batch)
        for name, (rows, ids) in layers.items()
    ]
    assert torch.cat(agreeing).numel() == batch.real.sum() * 3 * 3
    assert torch.cat(agreeing).float().mean() >= 0.999
