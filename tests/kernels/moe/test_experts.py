"""What the experts compute, through the C++ kernels, Triton's interpreter and a GPU."""

import pytest
import torch

from ernie_kernels import backend, count_experts, dequantize_rows, moe_experts, quantize_experts, quantize_rows, route
from ernie_kernels.moe import reference
from tests.kernels.devices import many_compilations
from tests.kernels.moe.cases import check_against_reference, layer, make_inputs, relative_error
from tests.support.ops import assert_identical, check_repeatable, check_strided, outputs_and_gradients

pytestmark = pytest.mark.usefixtures("nan_memory")
both_precisions = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
all_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@many_compilations
@both_precisions
@all_types
def test_output_and_gradients_match_the_reference(device, dtype, fp8):
    check_against_reference(make_inputs(device, tokens=90, dtype=dtype), fp8)


@many_compilations
@both_precisions
@pytest.mark.parametrize(("size", "width"), [(256, 256), (300, 131), (1, 1)])
def test_any_size_and_width_work(device, size, width, fp8):
    # A weight gradient of two or four numbers may cancel to where bf16 says nothing about it.
    dtype = torch.float32 if fp8 or size == 1 else torch.bfloat16
    check_against_reference(make_inputs(device, tokens=140, size=size, width=width, experts=2, dtype=dtype), fp8)


@both_precisions
@pytest.mark.parametrize("capability", [89, 90])
def test_tma_and_pointers_both_stop_at_every_edge(interpreter, monkeypatch, capability, fp8):
    """No size is a whole number of tiles, the middle expert is idle, and the rows past the last expert's hold NaN."""
    monkeypatch.setattr(backend, "capability", lambda device: capability)
    ids = torch.tensor([[0, 2], [0, -1], [0, 0]]).repeat(45, 1)
    check_against_reference(make_inputs("cpu", size=272, width=144, ids=ids, dtype=torch.bfloat16), fp8)


@pytest.mark.gpu
@both_precisions
def test_many_tiles_match_the_reference_on_a_gpu(fp8):
    inputs = make_inputs("cuda", tokens=700, size=1024, width=1024, experts=2, dtype=torch.bfloat16)
    check_against_reference(inputs, fp8)


@both_precisions
@all_types
def test_every_cpu_build_is_right(cpu_build, dtype, fp8):
    check_against_reference(make_inputs("cpu", tokens=300, size=277, width=139, experts=2, dtype=dtype), fp8)


ROUTINGS = {
    "empty experts": (3, torch.tensor([[1, 1]]).repeat(20, 1)),
    "one local expert": (1, torch.arange(60).view(30, 2) % 3 - 1),
    "all to one expert": (3, torch.full((135, 2), 2)),
    "whole tiles": (3, torch.tensor([0, 2]).repeat_interleave(128)[:, None]),
    "int32": (3, (torch.arange(60, dtype=torch.int32).view(20, 3) * 7) % 5 - 1),
    "past int32": (3, torch.tensor([[0, 2**32], [2**32 + 1, 1], [-(2**32), 0]]).repeat(10, 1)),
    "none in range": (3, torch.tensor([[-1, 3]]).repeat(5, 1)),
    "no tokens": (3, torch.zeros(0, 2, dtype=torch.int64)),
    "no choices": (3, torch.zeros(3, 0, dtype=torch.int64)),
}


@both_precisions
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing_writes_every_result(device, routing, fp8):
    experts, ids = ROUTINGS[routing]
    inputs = make_inputs(device, experts=experts, ids=ids, dtype=torch.bfloat16)
    *_, grad_routing, grad_gate_up, grad_down = (result.cpu() for result in check_against_reference(inputs, fp8))
    unused = ~torch.isin(torch.arange(experts), ids)
    assert not grad_gate_up[unused].any() and not grad_down[unused].any()
    assert not grad_routing[(ids < 0) | (ids >= experts)].any()


@both_precisions
def test_what_only_an_unused_slot_or_expert_holds_cannot_change_a_result(device, fp8):
    ids = torch.tensor([[0, -1], [-1, 3], [2, 0]])
    x, ids, routing, gate_up, down = make_inputs(device, ids=ids)
    expected = outputs_and_gradients(layer(fp8), x, ids, routing, gate_up, down)
    with torch.no_grad():
        x[1] = routing[0, 1] = routing[1] = gate_up[1] = down[1] = torch.nan
    assert_identical(outputs_and_gradients(layer(fp8), x, ids, routing, gate_up, down), expected)


@both_precisions
def test_a_token_does_not_depend_on_the_others(device, fp8):
    x, ids, routing, *weights = make_inputs(device, tokens=100, size=256, width=256, experts=2, dtype=torch.bfloat16)
    with torch.no_grad():
        x[:70] *= 1000
        x[0] = torch.nan
    among_others = moe_experts(x, ids, routing, *weights, fp8)
    with torch.no_grad():
        assert_identical(moe_experts(x[77:80], ids[77:80], routing[77:80], *weights, fp8), among_others[77:80])
    assert among_others[0].isnan().all()


@both_precisions
@all_types
def test_few_rows_on_a_cpu_give_the_bits_of_many(cpu_build, dtype, fp8):
    ids = torch.zeros(20, 1, dtype=torch.int64)
    x, ids, routing, *weights = make_inputs("cpu", size=77, width=35, experts=1, dtype=dtype, ids=ids)
    many = moe_experts(x, ids, routing, *weights, fp8)
    for rows in range(1, 18):
        assert_identical(moe_experts(x[:rows], ids[:rows], routing[:rows], *weights, fp8), many[:rows])


@both_precisions
def test_two_runs_and_strided_tensors_give_the_same_bits(device, fp8):
    inputs = make_inputs(device, dtype=torch.bfloat16)
    check_repeatable(layer(fp8), *inputs)
    check_strided(layer(fp8), *inputs)


@both_precisions
def test_the_number_of_threads_changes_no_bit(fp8):
    inputs = make_inputs("cpu", tokens=600, size=288, experts=12, dtype=torch.bfloat16)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(outputs_and_gradients(layer(fp8), *inputs))
    torch.set_num_threads(before)
    assert_identical(*results)


def test_fp8_is_near_fp32_but_not_equal():
    inputs = make_inputs("cpu", tokens=1000, size=256, width=128)
    exact = outputs_and_gradients(reference.moe_experts, *inputs)
    for ours, theirs in zip(outputs_and_gradients(layer(fp8=True), *inputs), exact, strict=True):
        assert 0.02 < relative_error(ours, theirs) < 0.1


def test_casting_ahead_changes_no_bit(device):
    x, ids, routing, *weights = make_inputs(device, dtype=torch.bfloat16)
    received = dequantize_rows(*quantize_rows(x), x.dtype).requires_grad_()
    actual = outputs_and_gradients(layer(True, quantized=quantize_experts(*weights)), received, ids, routing, *weights)
    assert_identical(actual, outputs_and_gradients(layer(True), x, ids, routing, *weights))


@both_precisions
def test_gradients_add_up_in_a_bucket_that_changes_between_forward_and_backward(device, fp8):
    ids = torch.tensor([[0, 2]]).repeat(10, 1)
    x, ids, routing, *weights = inputs = make_inputs(device, ids=ids)
    sizes = [1, *(weight.numel() for weight in weights), 1]
    bucket = torch.zeros(sum(sizes), device=device)
    views = tuple(part.view_as(weight) for part, weight in zip(bucket.split(sizes)[1:3], weights, strict=True))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        offloaded = moe_experts(*inputs, fp8, accumulate_into=views)
    plain = moe_experts(*inputs, fp8, accumulate_into=views)
    bucket += 1
    offloaded.sum().backward()
    plain.sum().backward()

    expected = torch.autograd.grad(moe_experts(*inputs, fp8).sum(), [x, routing, *weights])
    torch.testing.assert_close([x.grad, routing.grad], [2 * grad for grad in expected[:2]])
    torch.testing.assert_close(views, [1 + 2 * grad for grad in expected[2:]])
    assert all(weight.grad is None for weight in weights)
    assert bucket[0] == bucket[-1] == 1


def test_a_frozen_weight_gets_no_gradient(device):
    inputs = make_inputs(device)
    expected = outputs_and_gradients(moe_experts, *inputs)
    inputs[3].requires_grad_(False)
    assert_identical(outputs_and_gradients(moe_experts, *inputs), expected[:3] + expected[4:])


@pytest.mark.parametrize(("fp8", "bytes_per_value"), [(False, 2), (True, 1 + 4 / 128)])
def test_only_the_input_and_the_up_projection_are_saved(fp8, bytes_per_value):
    tokens, size, width, experts, top_k = 64, 256, 128, 3, 2
    inputs = make_inputs("cpu", tokens, size, width, experts, top_k, torch.bfloat16)
    quantized = quantize_experts(*inputs[3:]) if fp8 else None
    weights, saved = {tensor.data_ptr() for tensor in quantized or inputs[3:]}, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        moe_experts(*inputs, fp8, quantized=quantized)
    routing_bytes = 4 * (3 * tokens * top_k + experts + 1)
    expected = tokens * (size + top_k * 2 * width) * bytes_per_value + routing_bytes
    assert sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in weights) == expected


@pytest.mark.gpu
@both_precisions
def test_the_host_never_waits_for_the_gpu(fp8):
    x, _, logits, *weights = make_inputs("cuda", top_k=3, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ids, routing = route(logits, logits.new_zeros(3), 2)
        counts = count_experts(ids, 3)
        moe_experts(x, ids, routing, *weights, fp8).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert counts.sum() == ids.numel()


@pytest.mark.gpu
@both_precisions
def test_addresses_pass_two_to_the_31(fp8):
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free GPU memory")
    # Expert 1 has the last tokens alone, so its rows lie past 2^31 elements in every tensor of rows.
    tokens, tail = 2**21 + 200, 200
    few = make_inputs("cuda", size=1024, width=1024, experts=2, ids=torch.ones(tail, 1).long(), dtype=torch.bfloat16)
    many = [torch.nn.functional.pad(tensor.detach(), (0, 0, tokens - tail, 0)) for tensor in few[:3]]

    def last_results(x, ids, routing):
        output = moe_experts(x.requires_grad_(), ids, routing.requires_grad_(), *few[3:], fp8)
        grad_x, grad_routing, *grad_weights = torch.autograd.grad(output, [x, routing, *few[3:]], output.detach())
        return [rows[-tail:].clone() for rows in (output, grad_x, grad_routing)] + [grad[1] for grad in grad_weights]

    torch.testing.assert_close(last_results(*many), last_results(*few[:3]))


@both_precisions
def test_a_bound_on_the_choices_changes_no_bit_and_a_wrong_one_is_an_error(device, fp8):
    x, ids, *rest = make_inputs(device, tokens=90, dtype=torch.bfloat16)
    ids = torch.where(torch.arange(ids.numel(), device=device).view_as(ids) % 3 == 0, ids, -1)
    live = int(count_experts(ids, len(rest[-1])).sum())
    expected = outputs_and_gradients(layer(fp8), x, ids, *rest)
    assert_identical(outputs_and_gradients(layer(fp8, max_choices=live), x, ids, *rest), expected)
    if device.type == "cpu":
        with pytest.raises((ValueError, RuntimeError), match="than max_choices"):
            moe_experts(x, ids, *rest, fp8, max_choices=live - 1)
