import pytest
import torch

from ernie_kernels import swiglu
from ernie_kernels.fused import reference
from tests.kernels.fused.cases import check_against_reference, randn
from tests.support.ops import outputs_and_gradients


def test_rows_may_be_wider_than_a_tile(device):
    check_against_reference(swiglu, reference.swiglu, randn(5, 2 * 1100, device=device))


def test_extreme_gates_saturate(device):
    gate = torch.tensor([-1e4, -100, -20, 0, 20, 100, 1e4], device=device)
    gate_up = torch.cat([gate, torch.ones_like(gate)]).requires_grad_()
    torch.testing.assert_close(outputs_and_gradients(swiglu, gate_up), outputs_and_gradients(reference.swiglu, gate_up))


def test_odd_width_is_refused():
    with pytest.raises(ValueError, match=r"must be \[..., 2n\]"):
        swiglu(torch.zeros(2, 7))
