"""FP8 storage of what the blocks save."""

import statistics
from operator import call

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.memory.compress import Compressor
from megatron_ernie.memory.meter import Meter
from megatron_ernie.model.rows import Rows
from tests.support.documents import media_batch, media_config
from tests.support.memory import full_batch, take_step, with_memory
from tests.support.training import make_trainer, read_metrics, relative_error, tiny_config

WIDE = {"layers": 2, "hidden": 256, "head_dim": 64, "expert_width": 128, "dense_width": 512, "mtp_depth": 0}
ROWS = 128


def saved_bytes(config, layer):
    """What stays allocated after a block's forward pass, its input among it and its output not."""
    trainer = make_trainer(config)
    rows = Rows(full_batch(config), config.model, trainer.mesh, keeper=trainer.keeper)
    _ = rows.mask, rows.rotary
    with Meter() as meter:
        x = torch.randn(ROWS, config.model.hidden, dtype=torch.bfloat16)
        x = trainer.model.layers[layer](x + torch.zeros((), requires_grad=True), rows)
        return meter.used - x.nbytes


@pytest.mark.parametrize(("layer", "has_router"), [("0", False), ("1", True)], ids=["dense", "experts"])
def test_saved_bytes_are_at_most_055_of_those_in_bf16(layer, has_router):
    config = tiny_config(model=WIDE, train={"seq_len": ROWS, "global_batch": 1, "precision": "bf16"})
    plain, stored = (saved_bytes(with_memory(config, fp8_activations=fp8), layer) for fp8 in (False, True))
    model = config.model
    exempt = 2 * ROWS * (model.head_dim * (model.heads + model.kv_heads) + model.hidden * has_router)
    # Without FP8 storage these are held too. They are not bf16 activations, and would flatter the ratio.
    extra = ROWS * (4 * model.hidden * has_router + 2 * model.head_dim * model.kv_heads)
    ratio = (stored - exempt) / (plain - extra - exempt)
    print(f"{plain / ROWS:.0f} and {stored / ROWS:.0f} bytes a row, ratio {ratio:.3f}")
    assert ratio <= 0.55
    # By hand, without the few bytes of routing: the norms' inputs and the up projections, and then what stays in bf16.
    in_fp8 = 2 * model.hidden + (4 * 2 * model.expert_width if has_router else model.hidden + 2 * model.dense_width)
    in_bf16 = 2 * model.head_dim * (model.heads + model.kv_heads) + model.hidden * has_router
    assert stored / ROWS == pytest.approx(in_fp8 * (1 + 4 / 128) + 2 * in_bf16, rel=0.03)


def test_a_tensor_that_is_saved_twice_is_stored_once_and_a_spared_one_is_exact():
    kept = []
    compressor = Compressor(lambda tensor: kept.append(tensor) or (lambda: tensor))
    x, y = (torch.randn(1, 8, 2, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    compressor.spare(y)
    with saved_tensors_hooks(compressor.pack, call):
        (x.sin().sum() + x.view(8, 128).sin().sum() + y.sin().sum()).backward()
    assert [tensor.dtype for tensor in kept] == [torch.bfloat16, torch.float8_e4m3fn, torch.float32]
    assert torch.equal(y.grad, y.cos())
    assert 0 < relative_error(x.grad, 2 * x.cos()) < 0.06


@pytest.mark.parametrize(("precision", "recompute"), [("bf16", "none"), ("fp8", "selective")])
def test_the_loss_is_the_same_and_the_gradients_are_near(precision, recompute, nan_memory):
    """The batch has padding, for which the experts leave rows unwritten."""
    config = media_config(train={"precision": precision})
    batch = media_batch(config, 0)
    plain = take_step(None, config, batch)
    stored = take_step(None, with_memory(config, fp8_activations=True, recompute=recompute), batch)
    assert stored.metrics["loss"] == plain.metrics["loss"]
    errors = {key[0]: relative_error(grad, plain.grads[key]) for key, grad in stored.grads.items()}
    # Rounding to E4M3 is off by 2.7% in the mean square, and a gradient passes several rounded tensors.
    assert 0 < statistics.median(errors.values()) < 0.05
    assert max(errors.values()) < 0.1


def test_the_queries_gradients_stay_near_in_deep_layers():
    """There the rows are much alike, so any rounding of attention's values or output would be magnified."""
    config = tiny_config(model={"layers": 12}, train={"seq_len": 256, "global_batch": 1, "precision": "bf16"})
    plain, stored = with_and_without(None, config, full_batch(config))
    errors = [relative_error(grad, plain.grads[key]) for key, grad in stored.grads.items() if key[0].endswith("query")]
    assert 0 < max(errors) < 0.1


def with_and_without(world, config, batch):
    return [take_step(world, with_memory(config, fp8_activations=fp8), batch) for fp8 in (False, True)]


def test_gathered_and_dispatched_rows_are_stored_as_well_as_own_ones():
    config = media_config(train={"precision": "bf16"}, parallel={"tp": 2, "cp": 2, "ep": 4})
    results = run_ranks(4, with_and_without, config, media_batch(config, 0))
    for plain, stored in results:
        assert (stored.metrics["loss"], stored.sent) == (plain.metrics["loss"], plain.sent)
        whole = (torch.cat([grad.flatten() for grad in each.grads.values()]) for each in (stored, plain))
        assert 0 < relative_error(*whole) < 0.05


def test_fp32_is_refused(job):
    with pytest.raises(UserError, match=r"Set train\.precision=bf16"):
        job.train("memory.fp8_activations=true")


@pytest.mark.large
def test_validation_loss_stays_within_one_percent(job, sample_data):
    data = (
        f"data.train={sample_data}/train/en.jsonl",
        f"data.valid={sample_data}/valid/en.jsonl",
        "data.valid_fraction=0",
    )
    model = "model={layers: 4, hidden: 128, heads: 4, experts: 8, expert_width: 128, shared_experts: 1}"
    train = "train={steps: 400, seq_len: 256, global_batch: 8, micro_batch: 8, precision: bf16, valid_sequences: 512}"
    others = "tokenizers.text={vocab_size: 1024, sample_characters: 2e6}", "optimizer={lr: 3e-3}", "schedule={}"
    runs = (
        job.train(*data, model, train, *others, f"run.dir=fp8-{fp8}", f"memory.fp8_activations={fp8}")
        for fp8 in (False, True)
    )
    plain, stored = (read_metrics(folder) for folder in runs)
    print(
        f"from {plain[0]['loss']:.4f} to {plain[-1]['valid/loss']:.4f} in bf16, {stored[-1]['valid/loss']:.4f} in FP8"
    )
    assert plain[-1]["valid/loss"] < 0.75 * plain[0]["loss"]
    assert stored[-1]["valid/loss"] == pytest.approx(plain[-1]["valid/loss"], rel=0.01)
