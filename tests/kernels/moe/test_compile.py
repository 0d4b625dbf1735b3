"""The Triton kernels compile for each card, and only once."""

import pytest
import torch

from ernie_kernels import count_experts, dequantize_rows, moe_experts, quantize_rows, route
from tests.support.compiler import CAPABILITIES, assert_hopper_loops, compile_launches

pytestmark = pytest.mark.compiles
PRODUCTS = {"_project_up", "_project", "_project_back", "_weight_gradient"}


def train_experts(dtype, fp8, size=4096, width=3072, batches=((64, 2),), accumulate=True):
    weights = [torch.empty(2, *shape, dtype=dtype, requires_grad=True) for shape in [(2 * width, size), (size, width)]]
    totals = tuple(torch.empty(weight.shape) for weight in weights) if accumulate else None
    for tokens, top_k in batches:
        x = torch.zeros(tokens, size, dtype=dtype, requires_grad=True)
        ids, routing = torch.zeros(tokens, top_k, dtype=torch.int32), torch.zeros(tokens, top_k)
        moe_experts(x, ids, routing, *weights, fp8, accumulate_into=totals).sum().backward()


def infer_experts(fp8):
    with torch.no_grad():
        weights = [torch.empty(2, *shape, dtype=torch.bfloat16) for shape in [(2 * 3072, 4096), (4096, 3072)]]
        moe_experts(torch.zeros(1, 4096).bfloat16(), torch.zeros(1, 2).int(), torch.zeros(1, 2), *weights, fp8)


def train_router(batches=((64, 2),)):
    for tokens, top_k in batches:
        logits, bias = torch.zeros(tokens, 64, requires_grad=True), torch.zeros(64)
        ids, weights = route(logits, bias, top_k)
        weights.sum().backward()
        route(logits, bias, top_k, expert_mask=bias == 0)
        route(logits, bias, top_k, forced_ids=ids)
        count_experts(ids, 64)


def cast_rows():
    dequantize_rows(*quantize_rows(torch.zeros(3, 256, dtype=torch.bfloat16)), torch.bfloat16)


def check_products(kernels, capability):
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    for kernel in kernels:
        assert kernel.spills <= (0 if capability == 90 else 32), kernel
        if kernel.name in PRODUCTS:
            assert kernel.loops and kernel.widest("STG") == 16, kernel
            assert not any(loop.blocking_loads for loop in kernel.loops), f"{kernel} does not load ahead"
            if capability == 90:
                assert_hopper_loops(kernel)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_bf16_products_fit_the_card_and_use_tensor_cores(capability):
    check_products(compile_launches(train_experts, capability, torch.bfloat16, False), capability)


@pytest.mark.parametrize(("capability", "instruction"), [(89, "QMMA"), (90, "QGMMA")])
def test_fp8_products_fit_the_card_and_use_fp8_tensor_cores(capability, instruction):
    kernels = compile_launches(train_experts, capability, torch.bfloat16, True)
    check_products(kernels, capability)
    assert all(instruction in kernel.sass for kernel in kernels if kernel.name in PRODUCTS)
    assert [kernel.spills for kernel in compile_launches(cast_rows, capability)] == [0, 0]


@pytest.mark.parametrize("fp8", [False, True])
def test_a_forward_pass_that_saves_nothing_fits_the_card(fp8):
    (kernel,) = [kernel for kernel in compile_launches(infer_experts, 90, fp8) if kernel.name == "_project_up"]
    assert kernel.spills == 0
    assert_hopper_loops(kernel)


def test_fp32_products_stay_off_tf32():
    kernels = compile_launches(train_experts, 80, torch.float32, False)
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    assert not any(kernel.uses_tensor_cores or kernel.spills for kernel in kernels)


def test_ragged_sizes_compile():
    kernels = compile_launches(train_experts, 90, torch.float16, False, 48, 16, [(64, 2)], False)
    assert {kernel.name for kernel in kernels if kernel.uses_tensor_cores} == PRODUCTS


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_router_fits_the_card(capability):
    kernels = compile_launches(train_router, capability)
    assert {kernel.name for kernel in kernels} == {"_route", "_route_backward", "_count_chunks"}
    assert not any(kernel.spills for kernel in kernels)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_new_length_or_top_k_compiles_nothing(fp8):
    batches = [(64, 2), (1, 1), (16, 16), (1001, 3), (0, 2)]
    first = compile_launches(train_experts, 90, torch.bfloat16, fp8)
    assert compile_launches(train_experts, 90, torch.bfloat16, fp8, 4096, 3072, batches) == first
    assert compile_launches(train_router, 90, batches) == compile_launches(train_router, 90)
