"""SwiGLU on the output of a fused gate and up projection."""

from typing import Any

from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import check_floats
from ernie_kernels.library import define_op


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` [..., n] for gate_up [..., 2n], whose first half is the gate."""
    check_floats(gate_up=gate_up)
    if gate_up.ndim == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up must be [..., 2n], the gate and then the up projection, not {list(gate_up.shape)}")
    return _swiglu(gate_up)


def _allocate(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> Tensor:
    return _swiglu_backward(grad, *ctx.saved_tensors)


@define_op(_allocate, save=_save, backward=_gradients)
def _swiglu(gate_up: Tensor) -> Tensor:
    out = _allocate(gate_up)
    if out.numel():
        backend.kernels_for(gate_up, "fused").swiglu_forward(gate_up.contiguous(), out)
    return out


@define_op(lambda grad, gate_up: gate_up.new_empty(gate_up.shape))
def _swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    grad_gate_up = gate_up.new_empty(gate_up.shape)
    if grad.numel():
        backend.kernels_for(gate_up, "fused").swiglu_backward(grad.contiguous(), gate_up.contiguous(), grad_gate_up)
    return grad_gate_up
