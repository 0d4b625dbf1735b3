import pytest
import torch

from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.schedule import rate_factor
from megatron_ernie.training.settings import ScheduleSettings
from tests.support.training import tiny_config


def test_warmup_stable_decay():
    schedule = ScheduleSettings(warmup_steps=4, decay_fraction=0.3, final_lr_fraction=0.1)
    factors = [rate_factor(schedule, step, 10) for step in range(1, 11)]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.7, 0.4, 0.1])


def test_cosine_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    peer = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=17, eta_min=0.1)
    for step in range(3, 21):
        assert rate_factor(ScheduleSettings(kind="cosine", warmup_steps=3), step, 20) == pytest.approx(
            peer.get_last_lr()[0]
        )
        optimizer.step()
        peer.step()


def test_tokens_round_up_to_whole_steps():
    train = {"steps": None, "tokens": 1001, "seq_len": 10, "global_batch": 10}
    assert Recipe(tiny_config(train=train)).total_steps == 11
