"""RMSNorm, alone or after a residual sum."""

from typing import Any

from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import check_floats
from ernie_kernels.library import define_op


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` for x [..., width] and weight [width], in the dtype of x."""
    check_floats(x=x, weight=weight)
    _check(x, weight, eps)
    return _rms_norm(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual` in the dtype of x, and that sum in the dtype that PyTorch would give it."""
    check_floats(x=x, residual=residual, weight=weight)
    _check(x, weight, eps)
    if residual.shape != x.shape:
        raise ValueError(f"residual has shape {list(residual.shape)}; it must have that of x, {list(x.shape)}")
    return _add_rms_norm(x, residual if residual.dtype == x.dtype else residual.float(), weight, eps)


def _check(x: Tensor, weight: Tensor, eps: float) -> None:
    if x.ndim == 0 or weight.shape != (x.shape[-1],):
        raise ValueError(f"x must be [..., width] and weight [width], not {list(x.shape)} and {list(weight.shape)}")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}; it must be at least 0")


def _save_input(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_rms_norm_backward(grad, None, *ctx.saved_tensors, ctx.eps), None


@define_op(lambda x, *_: x.new_empty(x.shape), save=_save_input, backward=_gradients)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = x.new_empty(x.shape)
    if x.numel():
        backend.kernels_for(x, "fused").rms_norm_forward(x.contiguous(), None, weight.contiguous(), normed, None, eps)
    return normed


def _allocate_both(x: Tensor, residual: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), residual.new_empty(x.shape)


def _save_total(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, ctx.eps = inputs
    ctx.save_for_backward(output[1], weight)
    ctx.set_materialize_grads(False)


def _add_gradients(ctx: Any, grad: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_weight = None
    if grad is not None:
        grad_total, grad_weight = _rms_norm_backward(grad, grad_total, *ctx.saved_tensors, ctx.eps)
    return grad_total, grad_total, grad_weight, None


@define_op(_allocate_both, save=_save_total, backward=_add_gradients)
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = _allocate_both(x, residual)
    if x.numel():
        kernels = backend.kernels_for(x, "fused")
        kernels.rms_norm_forward(x.contiguous(), residual.contiguous(), weight.contiguous(), normed, total, eps)
    return normed, total


@define_op(lambda grad, grad_total, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
def _rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradients of the norm's input x, with `grad_total` added, and of its weight."""
    grad_x, grad_weight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    if not x.numel():
        return grad_x, grad_weight.zero_()
    grad_total = None if grad_total is None else grad_total.contiguous()
    kernels = backend.kernels_for(x, "fused")
    kernels.rms_norm_backward(
        grad.contiguous(), grad_total, x.contiguous(), weight.contiguous(), grad_x, grad_weight, eps
    )
    return grad_x, grad_weight
