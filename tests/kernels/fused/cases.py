"""Each fused op beside its reference, with inputs of any size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import ernie_kernels
from ernie_kernels.fused import reference
from tests.support.ops import outputs_and_gradients

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SUM_ERROR = 4e-6


def randn(*shape, device="cpu", dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(device, dtype).requires_grad_()


def norm_inputs(length, width, **like):
    return randn(2, length, width, **like), randn(width, **like)


def add_norm_inputs(length, width, **like):
    return randn(2, length, width, **like), *norm_inputs(length, width, **like)


def rope_inputs(length, width, **like):
    x = randn(2, length, 3, 2 * width, **like)
    return x, ernie_kernels.rotary_table(100 * torch.rand(2, length, 3, device=x.device), 2 * width, 1e4)


def swiglu_inputs(length, width, **like):
    return (randn(2, length, 2 * width, scale=3, **like),)


def loss_inputs(length, width, vocabulary=131, **like):
    hidden, weight = randn(2, length, width, **like), randn(vocabulary, width, scale=2 * width**-0.5, **like)
    targets = torch.randint(vocabulary, (2, length), device=hidden.device)
    targets[:, 1::4] = -100
    return hidden, weight, targets


class Case(NamedTuple):
    op: Callable
    reference: Callable
    inputs: Callable
    """From (length, width, device=, dtype=)."""


def _case(name, inputs, **options):
    return Case(*(functools.partial(getattr(module, name), **options) for module in (ernie_kernels, reference)), inputs)


CASES = {
    "rms_norm": _case("rms_norm", norm_inputs, eps=1e-2),
    "add_rms_norm": _case("add_rms_norm", add_norm_inputs, eps=1e-2),
    "uni_rope": _case("uni_rope", rope_inputs),
    "swiglu": _case("swiglu", swiglu_inputs),
    "linear_cross_entropy": _case("linear_cross_entropy", loss_inputs, temperature=0.7),
}


def assert_near(actual, expected, sum_error=SUM_ERROR):
    """Within one rounding of the largest expected value or, if that is more, the relative error of an fp32 sum."""
    assert actual.shape == expected.shape
    if expected.numel():
        tolerance = max(torch.finfo(actual.dtype).eps, sum_error) * expected.abs().max().item()
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def check_against_reference(op, plain, *inputs, sum_error=SUM_ERROR):
    """Outputs and gradients have the reference's dtypes, and are near its values in fp64."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    actual = outputs_and_gradients(op, *inputs)
    assert [x.dtype for x in actual] == [x.dtype for x in outputs_and_gradients(plain, *inputs)]
    for ours, exact in zip(actual, outputs_and_gradients(plain, *wide), strict=True):
        assert_near(ours, exact, sum_error)
