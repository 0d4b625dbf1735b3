import pytest
import torch

from ernie_kernels import add_rms_norm, rms_norm
from tests.kernels.fused.cases import CASES, assert_near, check_against_reference, randn
from tests.support.ops import assert_identical, outputs_and_gradients

NORM, ADD_NORM = CASES["rms_norm"], CASES["add_rms_norm"]


def test_matches_pytorch_without_eps(device):
    inputs = NORM.inputs(3, 40, device=device)
    actual = outputs_and_gradients(lambda x, weight: rms_norm(x, weight, 0.0), *inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(lambda x, w: torch.rms_norm(x, [40], w, 0.0), *inputs))


def test_rows_may_be_wider_than_a_tile(device):
    check_against_reference(ADD_NORM.op, ADD_NORM.reference, *ADD_NORM.inputs(1, 17_001, device=device))


def test_fp32_weight_keeps_an_fp32_gradient(device):
    x = randn(50, 72, device=device, dtype=torch.bfloat16)
    check_against_reference(NORM.op, NORM.reference, x, randn(72, device=device))


def test_weight_gradient_sums_all_of_a_programs_tiles(interpreter, monkeypatch):
    monkeypatch.setattr("ernie_kernels.fused.gpu.norm.BACKWARD_PROGRAMS", 2)
    check_against_reference(NORM.op, NORM.reference, *NORM.inputs(11, 1000))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str)
def test_residual_may_have_another_dtype(device, dtypes):
    x, residual = (randn(5, 72, device=device, dtype=dtype) for dtype in dtypes)
    check_against_reference(ADD_NORM.op, ADD_NORM.reference, x, residual, randn(72, device=device))


def test_fusing_the_sum_changes_no_output(device):
    x, residual, weight = ADD_NORM.inputs(5, 72, device=device, dtype=torch.bfloat16)
    assert_identical(add_rms_norm(x, residual, weight, 1e-5), (rms_norm(x + residual, weight, 1e-5), x + residual))


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_may_go_unused(device, used):
    x, residual, weight = ADD_NORM.inputs(3, 24, device=device)
    ours, plain = (torch.autograd.grad(f(x, residual, weight)[used].square().sum(), residual) for f in ADD_NORM[:2])
    assert_near(*ours, *plain)


def test_squares_do_not_overflow_fp16(device):
    x = randn(3, 64, device=device, dtype=torch.float16, scale=1000)
    check_against_reference(NORM.op, NORM.reference, x, randn(64, device=device))


def test_bad_input_is_refused():
    x, weight = NORM.inputs(2, 8)
    with pytest.raises(ValueError, match=r"weight \[width\], not \[2, 2, 8\] and \[4\]"):
        rms_norm(x, weight[:4], 1e-5)
    with pytest.raises(ValueError, match="eps is -1"):
        rms_norm(x, weight, -1)
    with pytest.raises(ValueError, match="residual has shape"):
        add_rms_norm(x, x[0], weight, 1e-5)
