"""The promises that all families of ops share."""

import subprocess
import sys

import pytest
import torch

from ernie_kernels import ColumnMask, Packing, decode_attention, flashmask_attention, moe_experts, rms_norm
from tests.kernels.attention.cases import make_paged, make_qkv
from tests.kernels.fused.cases import CASES
from tests.kernels.moe.cases import make_inputs
from tests.support.ops import assert_identical


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda *qkv: flashmask_attention(*qkv, ColumnMask.causal(4)), lambda: make_qkv(4, 4)),
        (moe_experts, lambda: make_inputs("cpu")),
        (CASES["rms_norm"].op, lambda: CASES["rms_norm"].inputs(2, 4)),
    ],
    ids=["attention", "moe", "fused"],
)
def test_a_second_derivative_is_refused_and_not_taken_as_zero(function, inputs):
    x, *others = inputs()
    (gradient,) = torch.autograd.grad(function(x, *others).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"ernie.*_backward"):
        (gradient.sum() + x.sum()).backward()


def test_work_on_a_cpu_imports_no_compiler(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = """
import sys, torch
from ernie_kernels import Recording, linear_cross_entropy, moe_experts, swiglu
x, ids = torch.ones(1, 2, requires_grad=True), torch.zeros(1, 1).int()
x = moe_experts(x, ids, torch.ones(1, 1), torch.ones(1, 2, 2), torch.ones(1, 2, 1))
linear_cross_entropy(x, torch.ones(3, 2), ids[0]).log_probs.sum().backward()
with torch.inference_mode(), Recording():
    swiglu(x)
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu():
    """The experts have a test of their own."""
    fused = [(case.op, case.inputs(9, 24, device="cuda", dtype=torch.bfloat16)) for case in CASES.values()]
    qkv, decoding = make_qkv(70, 70, device="cuda"), make_paged([30, 290], device="cuda")
    offsets, wanted = torch.tensor([0, 9, 70], device="cuda"), torch.ones(2, 3, dtype=torch.bool, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for op, inputs in fused:
            op(*inputs)[0].sum().backward()
        flashmask_attention(*qkv, ColumnMask.from_cu_seqlens(offsets, 70)).sum().backward()
        packing = Packing(wanted)
        packing.sum(packing.pack(decode_attention(*decoding).flatten(1), 6))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_op_runs_on_its_tensors_gpu_and_not_the_current_one():
    inputs = CASES["rms_norm"].inputs(9, 24, device="cuda:0", dtype=torch.bfloat16)
    assert_identical(rms_norm(*(x.to("cuda:1") for x in inputs), 1e-2).cpu(), rms_norm(*inputs, 1e-2).cpu())
