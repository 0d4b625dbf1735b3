"""The experts' forward and backward ops, and the order in which they call the kernels."""

from typing import Any

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.library import define_op
from ernie_kernels.moe.fp8 import QuantizedExperts, as_operand
from ernie_kernels.moe.operands import Layout, Operand


def run_experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    quantized: QuantizedExperts | None,
    buckets: tuple[Tensor, Tensor] | None,
    rows: int,
) -> Tensor:
    """`moe_experts` on checked inputs. It is in FP8 if `quantized` is given."""
    inputs = x, expert_ids, routing_weights, w_gate_up, w_down
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if buckets is None or not save:
        return _experts(*inputs, list(quantized or ()), save, rows)[0]
    gate_up_bucket = buckets[0] if w_gate_up.requires_grad else None
    down_bucket = buckets[1] if w_down.requires_grad else None
    return _Accumulating.apply(gate_up_bucket, down_bucket, rows, *inputs, *(quantized or ()))


def _allocate(
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    quantized: list[Tensor],
    save: bool,
    rows: int,
) -> list[Tensor]:
    if not save:
        return [x.new_empty(x.shape)]
    hidden = Operand.empty(x, (rows, 2, w_down.shape[2]), bool(quantized))
    inputs = Operand.empty(x, tuple(x.shape), fp8=True).tensors() if quantized else []
    return [x.new_empty(x.shape), *Layout.empty(ids, w_down.shape[0], rows), *hidden.tensors(), *inputs]


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, routing_weights, w_gate_up, w_down, quantized, *_ = inputs
    ctx.fp8 = len(quantized) > 0
    if quantized:
        weights = QuantizedExperts(*quantized)
        rest = weights.gate_up_transposed, weights.gate_up_scales, weights.down_transposed, weights.down_scales
        ctx.save_for_backward(routing_weights, *output[1:], *rest)
    else:
        ctx.save_for_backward(routing_weights, *output[1:], x, w_gate_up, w_down)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save_operands(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.weight_types = [(weight.shape, weight.dtype) for weight in inputs[3:5]]


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    unused = [None] * len(QuantizedExperts._fields) * ctx.fp8, None, None
    if (grad := grads[0]) is None:
        return None, None, None, None, None, *unused
    grad_weights = [
        grad.new_empty(shape, dtype=dtype) if needed else None
        for (shape, dtype), needed in zip(ctx.weight_types, ctx.needs_input_grad[3:5], strict=True)
    ]
    routing_weights, *saved = ctx.saved_tensors
    grad_x, grad_routing = _experts_backward(grad, routing_weights, saved, *grad_weights, False)
    return grad_x, None, grad_routing, *grad_weights, *unused


@define_op(_allocate, save=_save, backward=_gradients)
def _experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    quantized: list[Tensor],
    save: bool,
    rows: int,
) -> list[Tensor]:
    """The output; then, with `save`, the layout, the up projection and, in FP8, the input."""
    fp8 = bool(quantized)
    if fp8:
        weights = QuantizedExperts(*quantized)
        gate_up = Operand.from_tensors(weights.gate_up, weights.gate_up_scales)
        down = Operand.from_tensors(weights.down, weights.down_scales)
    else:
        gate_up, down = Operand(w_gate_up.contiguous()), Operand(w_down.contiguous())
    experts, size, width = w_down.shape
    layout, inputs = Layout.empty(expert_ids, experts, rows), as_operand(x, fp8)
    hidden = Operand.empty(x, (rows, 2, width), fp8) if save else None
    activations, outputs = Operand.empty(x, (rows, width), fp8), x.new_empty(rows, size)
    result = x.new_empty(x.shape)

    kernels = backend.kernels_for(x, "moe")
    kernels.sort(expert_ids.contiguous(), layout)
    kernels.project_up(inputs, gate_up, routing_weights.contiguous(), layout, hidden, activations)
    kernels.project(activations, down, layout, outputs)
    kernels.combine(outputs, layout, result)
    return [result] if hidden is None else [result, *layout, *hidden.tensors(), *(inputs.tensors() if fp8 else ())]


def _allocate_gradients(grad_output: Tensor, routing_weights: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return grad_output.new_empty(grad_output.shape), routing_weights.new_zeros(routing_weights.shape)


@define_op(_allocate_gradients, mutates=["grad_gate_up", "grad_down"])
def _experts_backward(
    grad_output: Tensor,
    routing_weights: Tensor,
    saved: list[Tensor],
    grad_gate_up: Tensor | None,
    grad_down: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and routing_weights. Those of the weights are written, or added, to the tensors given.

    `saved` is the layout, then four operands: the up projection, the input, and the two weights. In FP8 their values
    are the transposed copies.
    """
    layout, operands = Layout(*saved[:3]), saved[3:]
    step = len(operands) // 4
    hidden, inputs, gate_up, down = (Operand.from_tensors(*operands[i * step : (i + 1) * step]) for i in range(4))
    fp8, gate_up, down = hidden.scales is not None, _transposed(gate_up), _transposed(down)
    rows, _, width = hidden.values.shape
    inputs = inputs._replace(values=inputs.values.contiguous())
    grads, routing_weights = as_operand(grad_output, fp8), routing_weights.contiguous()
    grad_hidden = Operand.empty(grad_output, (rows, 2, width), fp8)
    activations = Operand.empty(grad_output, (rows, width), fp8)
    grad_x, grad_routing = _allocate_gradients(grad_output, routing_weights)
    grad_rows = grad_output.new_empty(rows, grad_output.shape[1])

    kernels = backend.kernels_for(grad_output, "moe")
    kernels.project_back(grads, down, hidden, routing_weights, layout, grad_hidden, activations, grad_routing)
    kernels.project(grad_hidden, gate_up, layout, grad_rows)
    kernels.combine(grad_rows, layout, grad_x)
    del grad_rows
    kernels.weight_gradients(inputs, grads, grad_hidden, activations, layout, grad_gate_up, grad_down, accumulate)
    return grad_x, grad_routing


def _transposed(weight: Operand) -> Operand:
    return Operand(weight.values.contiguous().mT) if weight.scales is None else Operand(weight.values, weight.scales.mT)


class _Accumulating(torch.autograd.Function):
    """`_experts`, with the weights' gradients added to buckets, which are kept as in the loss's `_Accumulating`."""

    @staticmethod
    def forward(
        ctx: Any, gate_up_bucket: Tensor | None, down_bucket: Tensor | None, rows: int, *tensors: Tensor
    ) -> Tensor:
        ctx.gate_up_bucket, ctx.down_bucket = gate_up_bucket, down_bucket
        inputs: Any = *tensors[:5], list(tensors[5:]), True, rows
        output = _experts(*inputs)
        _save_operands(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        routing_weights, *saved = ctx.saved_tensors
        buckets = ctx.gate_up_bucket, ctx.down_bucket
        in_place = not torch.compiler.is_compiling()
        # Inductor copies one of two views of a storage that an op changes, and in torch 2.11 overruns that copy.
        targets = buckets if in_place else [None if total is None else torch.empty_like(total) for total in buckets]
        grad_x, grad_routing = _experts_backward(grad, routing_weights, saved, *targets, in_place)
        for bucket, target in zip(buckets, targets, strict=True):
            if bucket is not None and not in_place:
                bucket.add_(target)
        quantized = [None] * len(QuantizedExperts._fields) * ctx.fp8
        return None, None, None, grad_x, None, grad_routing, None, None, *quantized
