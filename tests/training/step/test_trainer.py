from dataclasses import replace

import pytest
import torch

from megatron_ernie.parallel.world import World
from tests.support.parity import results, with_routing
from tests.support.training import make_trainer, random_batch, relative_error, tiny_config, train_briefly


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_accumulation_changes_nothing(micro_batch):
    """The micro-batches have different numbers of targets, and one has none."""
    whole = tiny_config(train={"micro_batch": 6})
    batches = [random_batch(whole, step) for step in range(3)]
    expected = results([train_briefly(World(), whole, batches)])
    actual = results([train_briefly(World(), tiny_config(train={"micro_batch": micro_batch}), batches)])
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-5


def test_a_step_without_targets_is_finite():
    config = tiny_config()
    batch = random_batch(config, 0)
    metrics = make_trainer(config).step(replace(batch, weights=batch.weights * 0), 1)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def test_master_weights_keep_updates_that_bf16_would_lose():
    config = tiny_config(train={"precision": "bf16"}, optimizer={"lr": 1e-6, "weight_decay": 0})
    trainer = make_trainer(config)
    (piece,) = (piece for piece in trainer.optimizer.pieces if piece.name == "layers.1.attention.query")
    before = piece.fields["master"].clone()
    trainer.step(random_batch(config, 0), 1)
    assert (piece.fields["master"] - before).abs().median() == pytest.approx(1e-6, rel=0.02)
    assert torch.equal(piece.weight.flatten(), piece.fields["master"].bfloat16())


def test_fp8_weights_follow_the_updates():
    config = tiny_config(train={"precision": "fp8"}, optimizer={"lr": 0.05})
    trainer, batch = make_trainer(config), random_batch(config, 0)
    trainer.step(batch, 1)
    after_step = trainer.evaluate([batch])
    trainer.publish()
    assert trainer.evaluate([batch]) == after_step
    assert after_step != make_trainer(config).evaluate([batch])


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("bf16", 0.05), ("fp8", 0.15)])
@pytest.mark.parametrize("where", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_through_the_triton_kernels_matches_the_cpu_kernels(request, where, precision, bound):
    config = tiny_config(
        model={"layers": 2, "heads": 2, "kv_heads": 1, "experts": 4},
        train={"precision": precision, "steps": 1, "global_batch": 2, "micro_batch": 2},
    )
    batches = [random_batch(config, 0)]
    native = train_briefly(World(), config, batches)
    if where == "interpreter":
        request.getfixturevalue("interpreter")
    device = "cpu" if where == "interpreter" else "cuda"
    actual = results([train_briefly(World(), config, with_routing(batches, native.routing), device)])
    errors = {name: relative_error(actual[name], value) for name, value in results([native]).items()}
    assert 0 < max(errors.values()) < bound, errors
