from collections import Counter

import pytest
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.subnet import Subnet
from megatron_ernie.training.settings import ElasticSettings
from megatron_ernie.training.step import trainer as trainer_module
from megatron_ernie.training.step.elastic import check_elastic, draw_subnet
from tests.support.compiler import compile_launches
from tests.support.documents import media_batch, media_config
from tests.support.training import CPU, make_trainer, random_batch, record_routing, tiny_config

ON = ElasticSettings(enabled=True)


def test_the_draws_have_the_papers_chances_and_ranges():
    model = tiny_config(model={"layers": 8, "experts_per_token": 4}).model
    draws = [draw_subnet(ON, model, 1, step, CPU) for step in range(4000)]
    depths, top_ks = Counter(each.layers for each in draws), Counter(each.experts_per_token for each in draws)
    masks = torch.stack([each.experts for each in draws if each.experts is not None])
    assert (set(depths), set(top_ks)) == ({None, 4, 5, 6, 7}, {None, 1, 2, 3})
    assert [4000 - depths[None], len(masks), 4000 - top_ks[None]] == pytest.approx([1000, 800, 800], rel=0.1)
    assert (masks.sum(2) == 4).all()
    assert (masks.float().mean(0) - 0.5).abs().max() < 0.08
    assert sum(each.layers is not None and each.experts is not None for each in draws) == pytest.approx(200, rel=0.2)


def test_what_a_step_leaves_out_does_no_work_and_its_bias_stays(monkeypatch):
    config = media_config({"layers": 5}, {"micro_batch": 6})
    allowed = (torch.arange(8) % 2 == 0).repeat(4, 1)
    monkeypatch.setattr(trainer_module, "draw_subnet", lambda *_: Subnet(4, allowed, 2))
    trainer, batch, ran = make_trainer(config), media_batch(config, 0), []
    chosen = record_routing(trainer)
    for name, layer in trainer.model.layers.items():
        layer.register_forward_hook(lambda *_, name=name: ran.append(name))
    metrics = trainer.step(batch, 1)

    assert ran == ["0", "1", "3", "4"]
    assert not any(weight.grad.any() for weight in trainer.model.layers["2"].parameters())
    assert not trainer.model.layers["2"].mlp.router.bias.any()
    assert metrics["experts/unused"] == 0
    for name in ran[1:]:
        mlp, (ids,) = trainer.model.layers[name].mlp, chosen[f"layers.{name}.mlp.router"]
        counts = ids[batch.real.flatten()].flatten().bincount(minlength=8)
        assert (counts.sum(), counts[1::2].sum()) == (2 * batch.real.sum(), 0)
        assert torch.equal(mlp.router.bias[::2], 0.01 * (counts[::2].double().mean() - counts[::2]).sign().float())
        assert not any(each[1::2].any() for each in (mlp.router.bias, mlp.router.weight.grad, mlp.experts.down.grad))


def train_experts(steps, enabled):
    """With 8 experts, every other layer's mask begins at an address that 16 does not divide."""
    config = tiny_config(train={"precision": "bf16"})
    trainer, batch = make_trainer(config), random_batch(config, 0)
    elastic = ElasticSettings(enabled=enabled, width_chance=0.5, sparsity_chance=0.5)
    for step in range(steps):
        rows = Rows(batch, config.model, trainer.mesh, draw_subnet(elastic, config.model, 0, step, CPU))
        for layer in "123":
            x = torch.zeros(rows.count, config.model.hidden, dtype=torch.bfloat16, requires_grad=True)
            trainer.model.layers[layer].mlp(x, rows).sum().backward()


@pytest.mark.compiles
def test_no_draw_needs_a_kernel_that_the_whole_model_does_not():
    assert compile_launches(train_experts, 90, 12, True) == compile_launches(train_experts, 90, 1, False)


def test_audio_heads_may_take_half_of_the_layers_at_most():
    check_elastic(ON, layers=8, audio_levels=4)
    with pytest.raises(UserError, match=r"model\.layers to 8 or more"):
        check_elastic(ON, layers=7, audio_levels=4)
