import importlib.util

import pytest
import torch

from benchmarks.layouts import start_deepspeed
from benchmarks.ranks import run_ranks
from megatron_ernie.parallel.world import World
from tests.support.training import VOCABULARY, assemble, make_trainer, random_batch, share_of, snapshot, tiny_config

LARGER = {"hidden": 128, "expert_width": 64}


def optimizer_bytes(world, config):
    buckets = make_trainer(config, world).optimizer.buckets
    return sum(
        tensor.untyped_storage().nbytes()
        for bucket in buckets
        for name, tensor in bucket.fields.items()
        if name != "grad"
    )


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_optimizer_memory_falls_with_the_ranks(ranks):
    config = tiny_config(model=LARGER, train={"precision": "bf16"})
    ideal = 12 * config.model.parameters(VOCABULARY) / ranks
    assert all(ideal <= held < 1.02 * ideal for held in run_ranks(ranks, optimizer_bytes, config))


def order_of_events(world, config):
    trainer, events = make_trainer(config, world), []
    for unit, buckets in trainer.optimizer.units.items():
        reduce = buckets[0].reduce
        buckets[0].reduce = lambda unit=unit, reduce=reduce: (events.append(f"reduce {unit}"), reduce())[1]
    for name, layer in trainer.model.layers.items():
        layer.register_full_backward_pre_hook(lambda *_, name=name: events.append(f"backward layers.{name}"))
    trainer.step(share_of(random_batch(config, 0), trainer.mesh), 1)
    return events


def test_a_layer_is_reduced_during_the_last_backward_pass_of_the_layers_below():
    first, second = run_ranks(2, order_of_events, tiny_config(train={"global_batch": 4}))
    layers = [f"layers.{layer}" for layer in (3, 2, 1, 0)]
    last_pass = [f"{event} {layer}" for layer in layers for event in ("backward", "reduce")]
    assert first == second
    assert first[:12] == [f"backward {layer}" for layer in layers] + last_pass


def gradients_of(rank, step, weights):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return {name: torch.randn(weight.shape, generator=generator) * 0.01 for name, weight in weights.items()}


def our_updates(world, config):
    """Each rank's gradients are a share of the mean, as DeepSpeed averages where we sum."""
    trainer = make_trainer(config, world)
    weights = dict(trainer.model.named_parameters())
    for step in range(1, 6):
        for name, grad in gradients_of(world.rank, step, weights).items():
            weights[name].grad.copy_(grad / world.size)
        trainer.update(step, 1e-2, trainer.optimizer.finish_reducing(), torch.zeros(()))
    return snapshot(trainer.optimizer.boxes("master"))


def deepspeed_updates(world, start):
    weights = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    groups = [
        {
            "params": [weight for weight in weights.values() if (weight.dim() > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    model, optimizer = torch.nn.ParameterList(weights.values()), torch.optim.AdamW(groups, 1e-2, (0.9, 0.95))
    engine = start_deepspeed(world, model, optimizer, zero_optimization={"stage": 1})
    for step in range(1, 6):
        grads = gradients_of(world.rank, step, weights)
        engine.backward(sum((weights[name] * grad).sum() for name, grad in grads.items()))
        engine.step()
    return {name: weight.detach().clone() for name, weight in weights.items()}


def test_updates_match_deepspeeds_zero_1():
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    config = tiny_config()
    start = {name: weight.detach().clone() for name, weight in make_trainer(config, World()).model.named_parameters()}
    ours = assemble(box for boxes in run_ranks(3, our_updates, config) for box in boxes)
    theirs = run_ranks(3, deepspeed_updates, start)[0]
    assert all((ours[name] - start[name]).abs().max() > 1e-3 for name in start)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
