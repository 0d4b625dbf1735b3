import pytest
import torch

from tests.support.compiler import CAPABILITIES, compile_launches
from tests.support.ops import assert_identical


def multiply(left, right, precision="ieee"):
    from triton.tools.tensor_descriptor import TensorDescriptor

    from tests.support import probes

    size, depth = left.shape
    out = torch.empty(size, size)
    probes.product[(1,)](TensorDescriptor.from_tensor(left, [size, 32]), right, out, depth, size, precision)
    return out


def copy(x, dtype, *counts):
    from tests.support import probes

    out = torch.empty_like(x, dtype=dtype)
    for count in counts:
        probes.copy[(1,)](x, out, count, len(x))
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_interpreter_rounds_to_nearest(interpreter, dtype):
    x = torch.randn(4096) * torch.logspace(-4, 1, 4096)
    assert_identical(copy(x, dtype, 4096).float(), x.to(dtype).float())


def test_interpreter_saturates_fp8(interpreter):
    assert copy(torch.tensor([1e4, -500.0]), torch.float8_e4m3fn, 2).float().tolist() == [448, -448]


def test_interpreter_computes_in_bf16(interpreter):
    from tests.support import probes

    x, y, out = torch.randn(3, 256).bfloat16()
    probes.multiply_add[(1,)](x, y, out, 256)
    assert_identical(out, x * y + 1.5)


def test_interpreter_poisons_masked_loads(interpreter):
    assert copy(torch.ones(4), torch.float32, 3).isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_interpreter_multiplies_through_descriptors(interpreter, dtype):
    left, right = torch.randn(2, 64, 80).to(dtype)
    torch.testing.assert_close(multiply(left, right), left.float() @ right.float().T, rtol=1e-5, atol=1e-4)


def test_interpreter_shows_the_error_of_tf32(interpreter):
    left, right = torch.randn(2, 64, 80)
    assert 1e-3 < (multiply(left, right, "tf32") - left @ right.T).abs().max() < 0.1


def test_fresh_memory_is_nan(nan_memory):
    assert torch.empty(100).isnan().all()


@pytest.mark.compiles
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_launches_compile_for_the_card_named(capability):
    (kernel,) = compile_launches(multiply, capability, *torch.empty(2, 64, 96, dtype=torch.bfloat16))
    assert kernel.name == "product" and f"sm_{capability}" in kernel.sass
    assert kernel.uses_tensor_cores and kernel.shared > 0 and kernel.spills == 0
    assert ("UTMALDG" in kernel.sass) == (capability == 90)


@pytest.mark.compiles
def test_each_specialisation_is_counted_once():
    kernels = compile_launches(copy, 90, torch.empty(64), torch.float16, 3, 5, 16, 32, 1)
    assert len(kernels) == 3
    assert not any(kernel.uses_tensor_cores for kernel in kernels)
