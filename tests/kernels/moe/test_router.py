"""The router and the count of its choices."""

import functools

import pytest
import torch

from ernie_kernels import count_experts, route
from ernie_kernels.moe import reference
from tests.support.ops import assert_identical, check_repeatable, check_strided, outputs_and_gradients

pytestmark = pytest.mark.usefixtures("nan_memory")


def make_logits(device, tokens=37, experts=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits, bias = 2 * torch.randn(tokens, experts, generator=generator), torch.randn(experts, generator=generator)
    return logits.to(device).requires_grad_(), (bias / experts).to(device)


def check_against_reference(logits, bias, top_k, **options):
    actual = outputs_and_gradients(functools.partial(route, **options), logits, bias, top_k)
    expected = outputs_and_gradients(functools.partial(reference.route, **options), logits, bias, top_k)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    return actual


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(150, 64, 8), (37, 12, 12), (5, 1, 1), (9, 385, 3), (0, 8, 2)]
)
def test_choice_weights_and_gradient_match_the_reference(device, tokens, experts, top_k):
    check_against_reference(*make_logits(device, tokens, experts), top_k)


def test_every_cpu_build_is_right(cpu_build):
    check_against_reference(*make_logits("cpu", 200, 37), 5)


def test_it_is_the_router_of_transformers():
    ernie = pytest.importorskip("transformers.models.ernie4_5_moe.modeling_ernie4_5_moe")
    logits, bias = make_logits("cpu")
    peer = ernie.Ernie4_5_MoeTopKRouter(ernie.Ernie4_5_MoeConfig(hidden_size=12, moe_num_experts=12, moe_k=3))
    peer.weight.data = torch.eye(12)
    peer.moe_statics.e_score_correction_bias.data = bias[None]
    weights, ids, gradient = outputs_and_gradients(lambda hidden: peer(hidden)[1:], logits)
    torch.testing.assert_close(outputs_and_gradients(route, logits, bias, 3), [ids.int(), weights, gradient])


def test_ties_go_to_the_lower_id(device):
    logits = torch.zeros(1, 40, device=device)
    logits[0, [35, 19, 18]] = 1
    assert route(logits, torch.zeros(40, device=device), 5)[0].tolist() == [[18, 19, 35, 0, 1]]


def test_a_single_choice_has_weight_one_and_no_gradient(device):
    _, weights, gradient = outputs_and_gradients(route, *make_logits(device), 1)
    assert (weights == 1).all() and not gradient.any()


@pytest.mark.parametrize(("allowed", "missing"), [(range(0, 12, 2), 0), ([3, 7], 1), ([], 3)])
def test_masked_experts_are_never_chosen(device, allowed, missing):
    mask = torch.tensor([expert in allowed for expert in range(12)], device=device)
    ids, *_ = check_against_reference(*make_logits(device), 3, expert_mask=mask)
    assert set(ids[:, : 3 - missing].flatten().tolist()) <= set(allowed)
    assert (ids[:, 3 - missing :] == -1).all()


def test_forced_ids_replace_the_choice(device):
    forced = torch.tensor([[5, 0, 11], [2, 2, 7], [-1, 4, -9], [-1, -1, -1], [12, 2**32, 1]], device=device)
    ids, weights, _ = check_against_reference(*make_logits(device, tokens=5), 3, forced_ids=forced)
    assert ids.tolist() == [[5, 0, 11], [2, 2, 7], [-1, 4, -1], [-1, -1, -1], [-1, -1, 1]]
    assert not weights[ids < 0].any()


def test_the_floor_divides_when_the_bias_picks_improbable_experts(device):
    logits = torch.tensor([[0.0, -29, -30, -1], [0, -200, -200, 0]], device=device, requires_grad=True)
    _, weights, _ = check_against_reference(logits, torch.tensor([0.0, 3, 2, 0], device=device), 2)
    assert 0.1 < weights[0].sum() < 0.9


def test_nan_and_infinite_logits_give_distinct_ids_in_range(device):
    logits, bias = make_logits(device, tokens=5)
    with torch.no_grad():
        logits[0], logits[1, 3], logits[2, 5], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    ids, weights = route(logits, bias, 4)
    assert all(len(set(row) & set(range(12))) == 4 for row in ids.tolist())
    assert weights[:4].isnan().all() and weights[4].isfinite().all()


def test_two_runs_and_strided_tensors_give_the_same_bits(device):
    check_repeatable(route, *make_logits(device), 3)
    check_strided(route, *make_logits(device), 3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tokens", [0, 150])
def test_counts_leave_out_ids_out_of_range(device, dtype, tokens):
    ids = torch.randint(-3, 44, (3, tokens), generator=torch.Generator().manual_seed(0), dtype=dtype).T
    expected = torch.bincount(ids[(ids >= 0) & (ids < 40)], minlength=40)
    assert_identical(count_experts(ids.to(device), 40).cpu(), expected)


def test_large_counts_that_differ_by_one_stay_apart(device):
    assert count_experts(torch.arange(80_003, device=device) % 2, 2).tolist() == [40_002, 40_001]
