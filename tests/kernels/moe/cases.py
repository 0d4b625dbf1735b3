"""Inputs for the experts, and comparison with the plain reference."""

import functools

import torch

from ernie_kernels import moe_experts
from ernie_kernels.moe import reference
from tests.support.ops import outputs_and_gradients

RESULTS = ("output", "x", "routing_weights", "w_gate_up", "w_down")
# Errors relative to each tensor's norm. FP8 is 5% or more from fp32. Against its emulation only values at the very
# edge between two FP8 numbers round otherwise; a GPU has more of them, since it sums FP8 products in 14 bits.
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 6e-3, torch.float16: 8e-4}
FP8_TOLERANCE = {"cpu": 2e-3, "cuda": 1.5e-2}


def make_inputs(device, tokens=40, size=48, width=32, experts=3, top_k=2, dtype=torch.float32, ids=None, seed=0):
    """x, expert_ids, routing_weights, w_gate_up, w_down. Ids may repeat in a row.

    Tests keep to these sizes where they can, since a GPU compiles the kernels anew for others.
    """
    generator = torch.Generator().manual_seed(seed)
    if ids is None:
        ids = torch.randint(experts, (tokens, top_k), generator=generator)

    def draw(*shape):
        # Rows and blocks differ in size, so that a scale taken from the wrong place shows.
        values = torch.randn(shape, generator=generator) * (0.25 + torch.rand(*shape[:-1], 1, generator=generator))
        return values * torch.linspace(0.2, 2, shape[-1]) * torch.linspace(2, 0.2, shape[-2])[:, None]

    x, gate_up, down = draw(len(ids), size), draw(experts, 2 * width, size), draw(experts, size, width)
    floats = (
        x.to(dtype),
        torch.rand(ids.shape, generator=generator),
        (gate_up / size**0.5).to(dtype),
        (down / width**0.5).to(dtype),
    )
    x, routing, gate_up, down = (tensor.to(device).requires_grad_() for tensor in floats)
    return x, ids.to(device), routing, gate_up, down


def layer(fp8, **options):
    return functools.partial(moe_experts, fp8=fp8, **options)


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def check_against_reference(inputs, fp8):
    exact = [t.detach().cpu().double().requires_grad_() if t.is_floating_point() else t.cpu() for t in inputs]
    actual = outputs_and_gradients(layer(fp8), *inputs)
    expected = outputs_and_gradients(functools.partial(reference.moe_experts, fp8=fp8), *exact)
    tolerance = max(TOLERANCE[inputs[0].dtype], FP8_TOLERANCE[inputs[0].device.type] * fp8)
    for name, ours, theirs in zip(RESULTS, actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < tolerance, name
    return actual
