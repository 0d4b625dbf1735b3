"""Dropless routed SwiGLU experts: the public function, its ops, and the order in which they call the kernels."""

from typing import Any

import torch
from torch import Tensor

from ernie_kernels.moe.fp8 import QuantizedExperts, as_operand, check_quantized, check_weights, quantize_experts
from ernie_kernels.moe.operands import Layout, Operand, check_devices, check_float, check_ids, kernels_for


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    fp8: bool = False,
    *,
    quantized: QuantizedExperts | None = None,
    accumulate_into: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, d].

    x is [T, d]; expert_ids and routing_weights are [T, k]; w_gate_up is [E, 2n, d], gate rows first; w_down is
    [E, d, n]. An id outside [0, E) adds nothing. A token's output does not depend on the other tokens.

    With `fp8` all products are blockwise FP8, and `quantized=quantize_experts(w_gate_up, w_down)` saves casting the
    weights on each call. With `accumulate_into`, two contiguous fp32 tensors shaped like the weights, backward adds
    the weights' gradients to those and returns none to autograd; `torch.compile` then breaks its graph at this call.
    """
    check_float("x", x.dtype)
    check_weights(w_gate_up, w_down)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
        if not fp8:
            w_gate_up, w_down = w_gate_up.to(x.dtype), w_down.to(x.dtype)
    _check_inputs(x, expert_ids, routing_weights, w_gate_up, w_down, fp8)
    if quantized is not None:
        if not fp8:
            raise ValueError("quantized is given, but fp8 is False. Pass fp8=True, or leave quantized out.")
        check_quantized(quantized, w_gate_up, w_down)
    elif fp8:
        quantized = quantize_experts(w_gate_up, w_down)
    if accumulate_into is not None:
        _check_accumulators(accumulate_into, (w_gate_up, w_down))
    save = torch.is_grad_enabled() and any(t.requires_grad for t in (x, routing_weights, w_gate_up, w_down))
    options = list(quantized or ()), list(accumulate_into or ()), save
    # A compiled graph would save the accumulators for backward, and then refuse them once anything was added to them.
    op = torch.compiler.disable(_experts) if accumulate_into and torch.compiler.is_compiling() else _experts
    return op(x, expert_ids, routing_weights.float(), w_gate_up, w_down, *options)[0]


def _check_inputs(x: Tensor, ids: Tensor, routing: Tensor, w_gate_up: Tensor, w_down: Tensor, fp8: bool) -> None:
    check_ids("expert_ids", ids)
    check_float("routing_weights", routing.dtype)
    check_devices(x=x, expert_ids=ids, routing_weights=routing, w_down=w_down)
    if x.ndim != 2 or x.shape[1] != w_down.shape[1]:
        raise ValueError(f"x must be [T, {w_down.shape[1]}] for these weights, not {list(x.shape)}.")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0] or routing.shape != ids.shape:
        raise ValueError(
            f"expert_ids {list(ids.shape)} and routing_weights {list(routing.shape)} must both be [{x.shape[0]}, k]."
        )
    if not fp8 and not x.dtype == w_gate_up.dtype == w_down.dtype:
        raise ValueError(
            f"x is {x.dtype}, w_gate_up {w_gate_up.dtype}, w_down {w_down.dtype}. Give them one type or use autocast."
        )


def _check_accumulators(accumulators: tuple[Tensor, Tensor], weights: tuple[Tensor, Tensor]) -> None:
    if len(accumulators) != 2 or not all(
        (total.shape, total.dtype, total.device) == (weight.shape, torch.float32, weight.device)
        and total.is_contiguous()
        and not total.requires_grad
        for total, weight in zip(accumulators, weights, strict=True)
    ):
        raise ValueError(
            "accumulate_into must be two contiguous float32 tensors that need no gradient, "
            "with the shapes and device of w_gate_up and w_down."
        )


@torch.library.custom_op("ernie::experts", mutates_args=())
def _experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    quantized: list[Tensor],
    accumulate_into: list[Tensor],
    save: bool,
) -> list[Tensor]:
    """The output; then, with `save`, the layout, the up projection and, in FP8, the input."""
    fp8 = bool(quantized)
    if fp8:
        weights = QuantizedExperts(*quantized)
        gate_up = Operand.from_tensors(weights.gate_up, weights.gate_up_scales)
        down = Operand.from_tensors(weights.down, weights.down_scales)
    else:
        gate_up, down = Operand(w_gate_up.contiguous()), Operand(w_down.contiguous())
    rows, (_, size, width) = expert_ids.numel(), w_down.shape
    layout, inputs = _empty_layout(expert_ids, w_down.shape[0]), as_operand(x, fp8)
    hidden = Operand.empty(x, (rows, 2, width), fp8) if save else None
    activations, outputs = Operand.empty(x, (rows, width), fp8), x.new_empty(rows, size)
    result = x.new_empty(x.shape)

    with kernels_for(x) as kernels:
        kernels.sort(expert_ids.contiguous(), layout)
        kernels.project_up(inputs, gate_up, routing_weights.contiguous(), layout, hidden, activations)
        kernels.project(activations, down, layout, outputs)
        kernels.combine(outputs, layout, result)
    return [result] if hidden is None else [result, *layout, *hidden.tensors(), *(inputs.tensors() if fp8 else ())]


@_experts.register_fake
def _(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    quantized: list[Tensor],
    accumulate_into: list[Tensor],
    save: bool,
) -> list[Tensor]:
    if not save:
        return [x.new_empty(x.shape)]
    hidden = Operand.empty(x, (expert_ids.numel(), 2, w_down.shape[2]), bool(quantized))
    inputs = Operand.empty(x, tuple(x.shape), fp8=True).tensors() if quantized else []
    return [x.new_empty(x.shape), *_empty_layout(expert_ids, w_down.shape[0]), *hidden.tensors(), *inputs]


def _empty_layout(expert_ids: Tensor, experts: int) -> Layout:
    shapes = (expert_ids.numel(),), expert_ids.shape, (experts + 1,)
    return Layout(*(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


@torch.library.custom_op("ernie::experts_backward", mutates_args=("grad_gate_up", "grad_down"))
def _experts_backward(
    grad_output: Tensor,
    routing_weights: Tensor,
    saved: list[Tensor],
    grad_gate_up: Tensor | None,
    grad_down: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and routing_weights. Those of the weights are written, or added, to the tensors given.

    `saved` is the layout, then four operands: the up projection, the input, and the two weights transposed.
    """
    layout, operands = Layout(*saved[:3]), saved[3:]
    step = len(operands) // 4
    hidden, inputs, gate_up, down = (Operand.from_tensors(*operands[i * step : (i + 1) * step]) for i in range(4))
    fp8 = hidden.scales is not None
    rows, _, width = hidden.values.shape
    inputs = inputs._replace(values=inputs.values.contiguous())
    grads, routing_weights = as_operand(grad_output, fp8), routing_weights.contiguous()
    grad_hidden = Operand.empty(grad_output, (rows, 2, width), fp8)
    activations = Operand.empty(grad_output, (rows, width), fp8)
    grad_x, grad_rows = grad_output.new_empty(grad_output.shape), grad_output.new_empty(rows, grad_output.shape[1])
    grad_routing = torch.zeros_like(routing_weights)

    with kernels_for(grad_output) as kernels:
        kernels.project_back(grads, down, hidden, routing_weights, layout, grad_hidden, activations, grad_routing)
        kernels.project(grad_hidden, gate_up, layout, grad_rows)
        kernels.combine(grad_rows, layout, grad_x)
        del grad_rows
        kernels.weight_gradients(inputs, grads, grad_hidden, activations, layout, grad_gate_up, grad_down, accumulate)
    return grad_x, grad_routing


@_experts_backward.register_fake
def _(grad_output: Tensor, routing_weights: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return grad_output.new_empty(grad_output.shape), routing_weights.new_empty(routing_weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, routing_weights, w_gate_up, w_down, quantized, accumulate_into, _ = inputs
    if quantized:
        weights = QuantizedExperts(*quantized)
        rest = weights.gate_up_transposed, weights.gate_up_scales.mT, weights.down_transposed, weights.down_scales.mT
        ctx.save_for_backward(routing_weights, *output[1:], *rest)
    else:
        ctx.save_for_backward(routing_weights, *output[1:], x, w_gate_up, w_down)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.fp8 = bool(quantized)
    ctx.weight_types = [(weight.shape, weight.dtype) for weight in (w_gate_up, w_down)]
    # These are destinations, not activations. Saving them would trip autograd's version check when another layer adds
    # to the same bucket, and a hook that offloads saved tensors would send the sums to a copy.
    ctx.accumulate_into = accumulate_into


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    unused = [None] * len(QuantizedExperts._fields) * ctx.fp8, [None] * len(ctx.accumulate_into), None
    if (grad_output := grads[0]) is None:
        return None, None, None, None, None, *unused
    routing_weights, *saved = ctx.saved_tensors
    if not ctx.fp8:
        saved[-2:] = [weight.contiguous().mT for weight in saved[-2:]]
    accumulate = bool(ctx.accumulate_into)
    targets: list[Tensor | None] = [None, None]
    for index, (shape, dtype) in enumerate(ctx.weight_types):
        if ctx.needs_input_grad[3 + index]:
            targets[index] = ctx.accumulate_into[index] if accumulate else grad_output.new_empty(shape, dtype=dtype)
    grad_x, grad_routing = _experts_backward(grad_output, routing_weights, saved, *targets, accumulate)
    return grad_x, None, grad_routing, *((None, None) if accumulate else targets), *unused


_experts.register_autograd(_backward, setup_context=_save)
