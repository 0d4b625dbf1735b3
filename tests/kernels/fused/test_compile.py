import pytest
import torch

from tests.kernels.fused.cases import CASES, loss_inputs
from tests.support.compiler import CAPABILITIES, compile_launches
from tests.support.ops import outputs_and_gradients

pytestmark = pytest.mark.compiles

# A typical width for each op, and its number of kernels, forward and backward.
TYPICAL = {
    "rms_norm": (1024, 2),
    "add_rms_norm": (7168, 2),
    "uni_rope": (64, 1),
    "swiglu": (768, 2),
    "linear_cross_entropy": (16, 2),
}


def launch(name, width, dtype, *lengths):
    for length in lengths:
        outputs_and_gradients(CASES[name].op, *CASES[name].inputs(length, width, dtype=dtype))


def launch_loss(vocabulary):
    outputs_and_gradients(CASES["linear_cross_entropy"].op, *loss_inputs(3, 8, vocabulary, dtype=torch.bfloat16))


def assert_lean(kernels):
    for kernel in kernels:
        assert kernel.spills == 0, kernel
        assert kernel.widest("LDG") >= 8, f"{kernel} loads single elements"


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("name", TYPICAL)
def test_one_lean_kernel_serves_every_length(name, capability):
    width, count = TYPICAL[name]
    kernels = compile_launches(launch, capability, name, width, torch.bfloat16, 1, 5, 16)
    assert len(kernels) == count
    assert_lean(kernels)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_odd_vocabulary_keeps_wide_loads(capability):
    kernels = compile_launches(launch_loss, capability, 3 * 8192 + 4099)
    assert len(kernels) == 4
    assert_lean(kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", TYPICAL)
def test_tiny_widths_compile(name, dtype):
    assert len(compile_launches(launch, 89, name, 1, dtype, 3)) == TYPICAL[name][1]


def test_the_norms_backward_loads_ahead_and_runs_in_one_wave():
    _, backward = compile_launches(launch, 90, "add_rms_norm", 4096, torch.bfloat16, 1)
    assert "LDGSTS" in backward.sass and backward.programs_per_core(90) >= 2


def test_norm_wider_than_a_tile_stays_lean():
    assert_lean(compile_launches(launch, 90, "add_rms_norm", 20_480, torch.float32, 1))
