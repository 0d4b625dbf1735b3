import math

import pytest

from megatron_ernie.training.recipe import Recipe
from tests.support.training import tiny_config


def recipe(*stages, **train):
    schedule = {"warmup_steps": 2, "decay_fraction": 0}
    return Recipe(tiny_config(stages=stages, train={"steps": None} | train, schedule=schedule, optimizer={"lr": 1e-4}))


def test_the_papers_recipe_warms_up_holds_and_then_follows_one_cosine_over_two_stages():
    cosine = {"kind": "cosine", "warmup_steps": 0}
    staged = recipe({"steps": 4}, {"steps": 3, "seq_len": 96, "schedule": cosine, "mtp_weight": 0.1}, {"steps": 2})
    falling = [1e-5 + 9e-5 * (1 + math.cos(math.pi * n / 5)) / 2 for n in range(1, 6)]
    assert [staged.lr(step) for step in range(1, 10)] == pytest.approx([5e-5, 1e-4, 1e-4, 1e-4, *falling])
    assert [(staged.stage_at(n).seq_len, staged.stage_at(n).mtp_weight) for n in (4, 5, 9)] == [
        (24, 0.3),
        (96, 0.1),
        (96, 0.1),
    ]


@pytest.mark.parametrize(("sequences", "sizes"), [(5, [2, 4]), (12, [2, 4, 6]), (29, [2, 4, 6, 8, 8, 8])])
def test_a_stage_counted_in_tokens_counts_its_ramp(sequences, sizes):
    first, second = recipe({"tokens": 24 * sequences, "global_batch": 8, "ramp": [2, 3]}, {"steps": 1}).stages
    assert [first.batch_size(step) for step in first.steps] == sizes
    assert (first.positions, second.batch_size(second.steps[0])) == (24 * sum(sizes), 8)


def test_a_launch_ends_before_another_layout():
    staged = recipe({"steps": 2}, {"steps": 2}, {"steps": 2, "parallel": {"cp": 2}}, {"steps": 2})
    assert [staged.last_step(first) for first in (1, 4, 5, 9)] == [4, 4, 8, 8]


def test_the_vision_tokenizers_take_over_gradually():
    named = recipe(steps=10, vision_switches=[[1, 5], [6, 6]])
    assert [named.vision_level(step, 3) for step in range(1, 9)] == [0, 0.25, 0.5, 0.75, 1, 1, 2, 2]
    assert [recipe(steps=80).vision_level(step, 3) for step in (10, 15, 20, 30, 35, 40)] == [0, 0.5, 1, 1, 1.5, 2]
    assert recipe(steps=80).vision_level(80, 1) == 0
