"""The FP8 casts, bit for bit against PyTorch's own."""

import pytest
import torch

from ernie_kernels import QuantizedExperts, dequantize_rows, quantize_experts, quantize_rows
from ernie_kernels.moe.reference import round_to_fp8
from tests.kernels.devices import many_compilations
from tests.support.ops import assert_identical, strided

pytestmark = pytest.mark.usefixtures("nan_memory")
FP8 = torch.float8_e4m3fn


def spread_out(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * (3 * torch.randn(shape, generator=generator)).clamp(max=9).exp()


def check_every_code_and_tie(device):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128).view(FP8)
    decoded = dequantize_rows(codes.to(device), torch.ones(2, 1, device=device), torch.float32)
    torch.testing.assert_close(decoded.cpu(), codes.float(), rtol=0, atol=0, equal_nan=True)

    numbers = codes.float()[0, :127]
    ties = torch.cat([(numbers[1:] + numbers[:-1]) / 2, numbers[-1:]])
    rows = torch.stack([numbers, ties, ties.nextafter(numbers[:1]), ties.nextafter(numbers[-1:])])
    rows = torch.cat([rows, -rows])
    values, scales = quantize_rows(rows.to(device))
    assert (scales == 1).all()
    assert_identical(values.cpu().view(torch.uint8), rows.to(FP8).view(torch.uint8))


def test_every_code_and_tie_is_cast_as_pytorch_does(device):
    check_every_code_and_tie(device)


def test_every_cpu_build_casts_as_pytorch_does(cpu_build):
    check_every_code_and_tie("cpu")


@many_compilations
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(37, 300), (2, 3, 128), (4, 5), (0, 64)], ids=str)
def test_rows_come_back_as_the_reference_rounds_them(device, shape, dtype):
    x = spread_out(*shape).to(dtype)
    values, scales = quantize_rows(strided(x.to(device)))
    assert (values.dtype, scales.shape) == (FP8, (*shape[:-1], -(-shape[-1] // 128)))
    for target in (torch.float32, torch.bfloat16):
        assert_identical(dequantize_rows(values, strided(scales), target).cpu().float(), round_to_fp8(x.float()))


def test_a_scale_is_the_least_power_of_two_that_fits(device):
    largest = torch.tensor([448, 448.0001, -224, 1, 0, 1e-44, 2.0**120], device=device)
    values, scales = quantize_rows(largest[:, None])
    assert scales.flatten().tolist() == [1, 2, 0.5, 2**-8, 2**-100, 2**-100, 2**112]
    assert values.float().flatten().tolist() == [448, 224, -448, 256, 0, 0, 256]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(device, bad):
    x = torch.ones(2, 256, device=device)
    x[0, 130] = bad
    result = dequantize_rows(*quantize_rows(x), torch.float32)
    assert result[0, 128:].isnan().all() and (result[0, :128] == 1).all() and (result[1] == 1).all()


def test_weights_are_cast_in_squares_that_keep_gate_and_up_apart(device):
    gate_up, down = spread_out(2, 2 * 130, 140), spread_out(2, 140, 130)
    cast = QuantizedExperts(*(tensor.cpu() for tensor in quantize_experts(gate_up.to(device), down.to(device))))

    def dequantize(values, scales):
        spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
        return values.view(FP8).float() * spread[..., : values.shape[-2], : values.shape[-1]]

    halves = (tensor.unflatten(1, (2, -1)) for tensor in (cast.gate_up, cast.gate_up_scales))
    assert_identical(dequantize(*halves), round_to_fp8(gate_up.unflatten(1, (2, -1)), (128, 128)))
    assert_identical(dequantize(cast.down, cast.down_scales), round_to_fp8(down, (128, 128)))
    assert_identical(cast.gate_up_transposed, cast.gate_up.mT)
    assert_identical(cast.down_transposed, cast.down.mT)
