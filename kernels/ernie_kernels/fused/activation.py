"""SwiGLU on the output of a fused gate and up projection."""

from typing import Any

import torch
from torch import Tensor

from ernie_kernels.fused.dispatch import check_floats, kernels_for


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` [..., n] for gate_up [..., 2n], whose first half is the gate."""
    check_floats(gate_up=gate_up)
    if gate_up.ndim == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up must be [..., 2n], the gate and then the up projection, not {list(gate_up.shape)}")
    return _swiglu(gate_up)


def _allocate(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)


@torch.library.custom_op("ernie::swiglu", mutates_args=())
def _swiglu(gate_up: Tensor) -> Tensor:
    out = _allocate(gate_up)
    if out.numel():
        with kernels_for(gate_up, "activation") as kernels:
            kernels.swiglu_forward(gate_up.contiguous(), out)
    return out


@torch.library.custom_op("ernie::swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    grad_gate_up = gate_up.new_empty(gate_up.shape)
    if grad.numel():
        with kernels_for(gate_up, "activation") as kernels:
            kernels.swiglu_backward(grad.contiguous(), gate_up.contiguous(), grad_gate_up)
    return grad_gate_up


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_swiglu.register_fake(_allocate)
_swiglu_backward.register_fake(lambda grad, gate_up: gate_up.new_empty(gate_up.shape))
_swiglu.register_autograd(lambda ctx, grad: _swiglu_backward(grad, *ctx.saved_tensors), setup_context=_save)
