"""Recomputation and sub-batching change the memory of a step, and nothing else."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.model.subnet import WHOLE
from megatron_ernie.sequence.shapes import AudioShape
from megatron_ernie.training.step.elastic import draw_subnet
from tests.support.documents import media_batch, media_config
from tests.support.memory import assert_same_step, full_batch, take_step, with_memory
from tests.support.training import CPU, make_trainer, tiny_config

ALWAYS = {"enabled": True, "depth_chance": 1, "width_chance": 1, "sparsity_chance": 1}
ALL_FIVE = {"tp": 2, "pp": 2, "vp": 2, "cp": 2, "ep": 4, "ranks_per_node": 2}
CASES = {
    "media": {},
    "fp8": {"train": {"precision": "fp8"}},
    "elastic": {"elastic": ALWAYS},
    "frozen input": {"train": {"freeze": ["embedding", "inputs", "layers.0"]}},
    "replayed": {},
}


@pytest.mark.parametrize("case", CASES)
def test_recomputation_changes_no_bit(case):
    """The metrics hold the audio heads' losses and the experts' loads, and the biases follow the routers' counts."""
    config = media_config(**CASES[case])
    batch = media_batch(config, 0)
    if case == "replayed":
        batch = replace(batch, experts=torch.rand(*batch.tokens.shape, 3, 8).argsort(-1)[..., :3].int())
    if case == "elastic":
        assert draw_subnet(config.elastic, config.model, config.run.seed, 1, CPU).layers
    expected = take_step(None, config, batch)
    assert expected.metrics["loss/audio"] > 0
    for mode in ("selective", "full"):
        assert_same_step(take_step(None, with_memory(config, recompute=mode), batch), expected)


def favour_the_first_experts(nudge, router, *_):
    router.bias[:3] += nudge


def test_recomputation_keeps_the_first_choice_of_experts_and_counts_it_once():
    config = with_memory(tiny_config(train={"global_batch": 1}), recompute="full")
    batch, grads = full_batch(config), []
    for nudge in (0, 1):
        trainer = make_trainer(config)
        router = trainer.model.layers["1"].mlp.router
        # After the forward pass, as a near-tie that falls the other way would.
        router.register_forward_hook(partial(favour_the_first_experts, nudge))
        trainer.accumulate([batch], WHOLE, {"text": 1.0}, torch.ones(len(trainer.terms) + 2))
        assert router.counts.sum() == batch.tokens.numel() * config.model.experts_per_token
        grads.append(trainer.model.layers["1"].mlp.experts.down.grad)
    assert torch.equal(*grads)


def test_each_kind_of_recomputation_holds_less_than_the_one_before():
    config = tiny_config(model={"layers": 6}, train={"seq_len": 512, "global_batch": 1})
    batch = full_batch(config)
    none, selective, full = (
        take_step(None, with_memory(config, recompute=mode), batch, measure=True).peak
        for mode in ("none", "selective", "full")
    )
    assert full < 0.8 * selective < 0.8 * 0.9 * none


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"expert_rows": 100}, {"expert_width": 256, "experts": 4, "dense_width": 8}),
        ({"loss_rows": 50}, {"hidden": 256}),
    ],
)
def test_sub_batches_give_the_same_gradients(settings, model):
    config = tiny_config(model=model | {"layers": 2}, train={"seq_len": 333, "global_batch": 1})
    batch = full_batch(config)
    whole, parts = (take_step(None, each, batch) for each in (config, with_memory(config, **settings)))
    assert_same_step(parts, whole, bound=1e-5)
    assert any(not torch.equal(grad, whole.grads[key]) for key, grad in parts.grads.items()), "nothing was split"


def steps_with_everything(world, config, batch):
    """Every third rank has a budget below its peak, so it has to recover while its peers do not."""
    tight = world.rank % 3 == 0
    in_parts = {"expert_rows": 64, "loss_rows": 48}
    selective = with_memory(config, recompute="selective", **in_parts)
    roomy = take_step(world, selective, batch, measure=tight)
    budget = int(0.9 * roomy.peak) if tight else None
    offloaded = take_step(world, with_memory(config, budget, recompute="selective", **in_parts), batch)
    full = take_step(world, with_memory(config, recompute="full", **in_parts), batch)
    return take_step(world, config, batch), roomy, offloaded, full


def test_all_measures_together_leave_the_gradients_unchanged_under_all_five_axes():
    model = {"audio": AudioShape(levels=3, codebook_size=7)}
    config = media_config(model, {"seq_len": 320}, parallel=ALL_FIVE)
    results = run_ranks(16, steps_with_everything, config, media_batch(config, 0), timeout=300)
    for rank, (plain, roomy, offloaded, full) in enumerate(results):
        assert_same_step(roomy, plain, bound=1e-5)
        assert_same_step(full, plain, bound=1e-5)
        assert_same_step(offloaded, roomy)
        assert offloaded.sent == roomy.sent
        assert (offloaded.moved > 0) == (rank % 3 == 0)
