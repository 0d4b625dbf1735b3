from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ernie_kernels import linear_cross_entropy, logit_statistics, merge_statistics
from ernie_kernels.fused import recycling, reference
from tests.kernels.fused.cases import CASES, DTYPES, assert_near, check_against_reference, loss_inputs
from tests.support.ops import assert_identical, outputs_and_gradients

LOSS = CASES["linear_cross_entropy"]
BOTH_WAYS = pytest.mark.parametrize("keep", [False, True], ids=["computed again", "kept"])


def test_matches_pytorchs_cross_entropy(device):
    def plain(hidden, weight, targets):
        return -functional.cross_entropy((hidden @ weight.T).transpose(1, 2), targets, reduction="none")

    inputs = loss_inputs(9, 24, device=device)
    check_against_reference(lambda *args: linear_cross_entropy(*args).log_probs, plain, *inputs)


def test_entropy_alone_is_differentiable(device):
    inputs = loss_inputs(9, 24, device=device)
    check_against_reference(lambda *args: LOSS.op(*args).entropy, lambda *args: LOSS.reference(*args).entropy, *inputs)


def test_large_odd_vocabulary(device):
    hidden, weight, targets = loss_inputs(2, 8, 260_003, device=device)
    targets[0, 0] = 260_002
    # The error of a sum grows with its terms: on these, the reference run in fp32 is off by 9e-5.
    check_against_reference(LOSS.op, LOSS.reference, hidden, weight, targets, sum_error=2e-5)


def keeping(keep):
    return partial(linear_cross_entropy, temperature=0.7, keep_logits=keep)


@BOTH_WAYS
@pytest.mark.parametrize(("length", "vocabulary"), [(300, 1100), (550, 600)])
def test_cpu_tiles_cover_all_tokens_and_words(cpu_build, length, vocabulary, keep):
    check_against_reference(keeping(keep), LOSS.reference, *loss_inputs(length, 40, vocabulary))


@BOTH_WAYS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_tiles_cover_all_tokens_and_words(interpreter, monkeypatch, dtype, keep):
    monkeypatch.setattr("ernie_kernels.fused.gpu.loss.TILE_TOKENS", 4)
    monkeypatch.setattr("ernie_kernels.fused.gpu.loss.TILE_WORDS", 128)
    check_against_reference(keeping(keep), LOSS.reference, *loss_inputs(5, 24, 301, dtype=dtype))


def test_kept_logits_are_recycled_only_once_backward_is_done_with_them(monkeypatch):
    monkeypatch.setattr(recycling, "LEAST_FLOATS", 1)
    cases = [loss_inputs(length, 16) for length in (5, 70, 5, 9)]
    for pair in (cases[:2], cases[2:]):
        losses = [linear_cross_entropy(*inputs, keep_logits=True).log_probs.sum() for inputs in pair]
        for loss, inputs in zip(losses, pair, strict=True):
            expected = torch.autograd.grad(linear_cross_entropy(*inputs).log_probs.sum(), inputs[:2])
            assert_identical(torch.autograd.grad(loss, inputs[:2]), expected)
    address = recycling.recycled_floats(losses[0], [64]).data_ptr()
    first, second = (recycling.recycled_floats(losses[0], [64]) for _ in range(2))
    assert first.data_ptr() == address != second.data_ptr()


@pytest.mark.gpu
def test_gpu_holds_a_fraction_of_the_logits():
    inputs = loss_inputs(4500, 64, 100_001, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = outputs_and_gradients(LOSS.op, *inputs)
    assert torch.cuda.max_memory_allocated() - before < 9000 * 100_001 * 4 / 8
    hidden, weight, targets = inputs
    assert_near(actual[0][:, -100:], LOSS.reference(hidden[:, -100:], weight, targets[:, -100:]).log_probs)


def test_huge_logits_stay_finite(device):
    hidden, weight, targets = loss_inputs(5, 16, device=device)
    log_probs, *others = outputs_and_gradients(linear_cross_entropy, hidden * 1000, weight, targets)
    assert_near(log_probs, reference.linear_cross_entropy(hidden * 1000, weight, targets).log_probs)
    assert all(other.isfinite().all() for other in others)


def test_nan_in_one_word_reaches_every_token(device):
    hidden, weight, targets = loss_inputs(3, 16, device=device)
    weight.detach()[100, 3] = torch.nan
    assert linear_cross_entropy(hidden, weight, targets.abs() % 7).log_probs.isnan().all()


def test_ignored_tokens_score_zero_and_give_no_gradient(device):
    hidden, weight, targets = loss_inputs(5, 16, device=device)
    for result in outputs_and_gradients(linear_cross_entropy, hidden, weight, -1 - targets.abs()):
        assert not result.any()


def test_a_tokens_score_does_not_depend_on_its_batch(cpu_build):
    hidden, weight, targets = loss_inputs(70, 40, dtype=torch.bfloat16)
    batched = linear_cross_entropy(hidden, weight, targets)
    assert_identical(tuple(linear_cross_entropy(hidden[1, 7], weight, targets[1, 7])), tuple(x[1, 7] for x in batched))


def test_statistics_are_as_defined(device):
    def plain(hidden, weight, targets):
        logits = hidden @ weight.T / 2
        chosen = targets[..., None] == torch.arange(40, 90, device=device)
        return torch.stack([logits.logsumexp(-1), (logits * chosen).sum(-1), (logits.softmax(-1) * logits).sum(-1)], -1)

    hidden, weight, _ = loss_inputs(3, 16, 50, device=device)
    targets = torch.tensor([[0, 39, 40], [89, 90, 2**32 + 45]], device=device)
    check_against_reference(
        lambda *args: logit_statistics(*args, vocab_start=40, temperature=2.0), plain, hidden, weight, targets
    )


def test_merged_shards_equal_the_whole_vocabulary(device):
    def sharded(hidden, weight, targets):
        shards = [
            logit_statistics(hidden, weight[start:end], targets, vocab_start=start, temperature=0.7)
            for start, end in [(0, 1), (1, 70), (70, 131)]
        ]
        return merge_statistics(torch.stack(shards))

    check_against_reference(sharded, LOSS.reference, *loss_inputs(9, 24, device=device))


def test_frozen_weight_still_gives_the_hidden_gradient(device):
    hidden, weight, targets = loss_inputs(5, 16, device=device)
    check_against_reference(LOSS.op, LOSS.reference, hidden, weight.detach(), targets.int())


def test_weight_gradient_is_summed_in_fp32():
    # Every term is the same, so a sum in bf16 would stall at 256 of them.
    hidden, weight = torch.ones(200_000, 2).bfloat16(), torch.zeros(2, 2).bfloat16().requires_grad_()
    linear_cross_entropy(hidden, weight, torch.zeros(200_000, dtype=torch.int64)).log_probs.sum().backward()
    assert_identical(weight.grad, torch.tensor([[1e5, 1e5], [-1e5, -1e5]]).bfloat16())


WRAPPERS = {
    "eager": lambda function: function,
    "checkpointed": lambda function: lambda *args: checkpoint(function, *args, use_reentrant=False),
    "aot_eager": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
}


@BOTH_WAYS
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_micro_batches_add_into_a_bucket_that_changes_meanwhile(device, wrapper, keep):
    torch.compiler.reset()
    hidden, weight, targets = loss_inputs(5, 16, device=device)
    bucket = torch.zeros(weight.numel() + 6, device=device)
    view = bucket[3:-3].view(weight.shape)

    @WRAPPERS[wrapper]
    def loss(hidden, weight, targets):
        return linear_cross_entropy(hidden, weight, targets, accumulate_into=view, keep_logits=keep).log_probs.sum()

    losses = [loss(hidden[index], weight, targets[index]) for index in range(2)]
    bucket += 1
    for value in losses:
        value.backward()
    plain = reference.linear_cross_entropy(hidden, weight, targets).log_probs.sum()
    grad_hidden, grad_weight = torch.autograd.grad(plain, [hidden, weight])
    assert weight.grad is None
    assert_near(hidden.grad, grad_hidden)
    assert_near(bucket, 1 + functional.pad(grad_weight.flatten(), (3, 3)))


def test_bad_input_is_refused():
    hidden, weight, targets = loss_inputs(3, 8)
    for arguments, options, message in [
        ((hidden, weight, targets.abs() + 131), {}, "not below the vocabulary's size, 131"),
        ((hidden, weight.T, targets), {}, r"not \[2, 3, 8\], \[8, 131\] and \[2, 3\]"),
        ((hidden, weight, targets[0]), {}, "targets"),
        ((hidden, weight[:0], targets), {}, "vocabulary"),
        ((hidden, weight, targets.float()), {}, "must be ids"),
        ((hidden.bfloat16(), weight, targets), {}, "or use autocast"),
        ((hidden, weight, targets), {"temperature": 0}, "temperature is 0"),
        ((hidden, weight, targets), {"accumulate_into": torch.zeros(8, 131).T}, "accumulate_into must be"),
        ((hidden, weight, targets), {"accumulate_into": torch.zeros(131, 8).bfloat16()}, "accumulate_into must be"),
        ((hidden, weight, targets), {"accumulate_into": torch.zeros(130, 8)}, "accumulate_into must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_cross_entropy(*arguments, **options)
    with pytest.raises(ValueError, match="vocab_start is -1"):
        logit_statistics(hidden, weight, targets, vocab_start=-1)
    with pytest.raises(ValueError, match="stack the shards"):
        merge_statistics(torch.zeros(2, 5))
