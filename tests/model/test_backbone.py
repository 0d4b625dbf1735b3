from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.model.moe import rebalance
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.layout import batch_from_tokens
from tests.support.documents import SHAPES
from tests.support.training import VOCABULARY, make_trainer, random_batch, record_routing, tiny_config

TOKENS = torch.randint(VOCABULARY, (1, 21), generator=torch.Generator().manual_seed(0))


def losses(trainer, batch):
    rows = Rows(batch, trainer.config.model, trainer.mesh)
    return trainer.model.losses(trainer.model(rows), rows)


def biases(trainer):
    return torch.stack([router.bias for router in trainer.model.routers().values()])


def test_each_mtp_depth_predicts_one_token_further_from_the_token_before_it():
    trainer = make_trainer(tiny_config(model={"mtp_depth": 2}))
    model, batch = trainer.model, batch_from_tokens(TOKENS, mtp_depth=2)
    actual, state = losses(trainer, batch), model(Rows(batch, model.settings, trainer.mesh))
    for depth, module in enumerate(model.mtp, 1):
        length = 20 - depth
        embedded = model.embedding[TOKENS[0, depth : depth + length]]
        joined = torch.cat([F.rms_norm(part, [32], eps=1e-5) for part in (embedded, state[:length])], dim=1)
        shorter = Rows(batch_from_tokens(TOKENS[:, : length + 1]), model.settings, trainer.mesh)
        state = module.block(joined @ module.projection.T, shorter)
        logits = F.rms_norm(state, [32], eps=1e-5) @ model.embedding.T
        expected = F.cross_entropy(logits, TOKENS[0, depth + 1 :], reduction="none")
        torch.testing.assert_close(actual[:length, depth], expected)


def test_the_bias_moves_against_the_counts_of_real_tokens():
    config = tiny_config()
    trainer, batch = make_trainer(config), random_batch(config, 0)
    chosen = record_routing(trainer)
    metrics = trainer.step(batch, 1)
    counts = torch.stack(
        [torch.cat(ids)[batch.real.flatten()].flatten().bincount(minlength=8) for ids in chosen.values()]
    )
    assert torch.equal(biases(trainer), 0.01 * (counts.double().mean(1, keepdim=True) - counts).sign().float())
    assert metrics["experts/max_load"] == pytest.approx((counts.amax(1) / counts.float().mean(1)).mean().item())


def test_padding_and_evaluation_leave_the_bias_alone():
    config = tiny_config(train={"micro_batch": 6})
    plain, disturbed, batch = make_trainer(config), make_trainer(config), random_batch(config, 0)
    plain.step(batch, 1)
    disturbed.evaluate([random_batch(config, seed) for seed in range(1, 5)])
    disturbed.step(batch.join(multiple=1000), 1)
    assert torch.equal(biases(disturbed), biases(plain))


def test_one_token_among_many_moves_the_bias_in_bf16():
    trainer = make_trainer(tiny_config(train={"precision": "bf16"}))
    router = trainer.model.layers["1"].mlp.router
    router.bias.fill_(1)
    router.counts.copy_(40_000_000 + torch.tensor([1, -1, 0, 0, 0, 0, 0, 0]))
    rebalance([router], trainer.mesh.stage, 1e-4)
    assert router.bias.tolist() == pytest.approx([0.9999, 1.0001, 1, 1, 1, 1, 1, 1], abs=1e-7)


def test_replayed_experts_replace_the_routers_choice():
    trainer = make_trainer(tiny_config())
    chosen, replayed = record_routing(trainer), torch.rand(1, 20, 3, 8).topk(3).indices.int()
    losses(trainer, replace(batch_from_tokens(TOKENS, 1), experts=replayed))
    assert torch.equal(torch.stack([ids for (ids,) in chosen.values()], dim=1), replayed[0])


@pytest.mark.parametrize("shape", [{}, {"tie_embeddings": False, "mtp_depth": 2, "shared_experts": 0}, SHAPES])
def test_the_settings_count_the_parameters(shape):
    config = tiny_config(model=shape)
    assert config.model.parameters(VOCABULARY) == sum(each.numel() for each in make_trainer(config).model.parameters())


def test_initial_weights_follow_the_seed_and_the_name_alone():
    small = make_trainer(tiny_config()).model.state_dict()
    larger = make_trainer(tiny_config(model={"layers": 5, "experts": 12})).model.state_dict()
    reseeded = make_trainer(tiny_config(run={"seed": 2})).model.state_dict()
    name = "layers.2.mlp.experts.gate_up"
    assert torch.equal(small[name], larger[name][:8])
    assert small[name].std().item() == pytest.approx(0.1, rel=0.05)
    for other in (reseeded[name], small["layers.3.mlp.experts.gate_up"], small[name].roll(1, 0)):
        assert abs(torch.corrcoef(torch.stack([small[name].flatten(), other.flatten()]))[0, 1]) < 0.05
    assert torch.equal(small["norm.gain"], torch.ones(32))
