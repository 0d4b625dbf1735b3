"""Dropless routed SwiGLU experts: the public function and its checks."""

from torch import Tensor

from ernie_kernels.inputs import (
    check_accumulator,
    check_floats,
    check_ids,
    check_one_device,
    check_one_dtype,
    follow_autocast,
)
from ernie_kernels.moe.fp8 import QuantizedExperts, check_quantized, check_weights, quantize_experts
from ernie_kernels.moe.passes import run_experts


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
    max_choices: int | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, d].

    x is [T, d]; expert_ids and routing_weights are [T, k]; w_gate_up is [E, 2n, d], gate rows first; w_down is
    [E, d, n]. An id outside [0, E) adds nothing. A token's output does not depend on the other tokens.

    With `fp8` all products are blockwise FP8, and `quantized=quantize_experts(w_gate_up, w_down)` saves casting the
    weights on each call. With `accumulate_into`, two contiguous fp32 tensors shaped like the weights, backward adds
    the weights' gradients to those and returns none to autograd. Buffers have a row for each of the T x k ids,
    unless `max_choices` promises that at most so many are in range.
    """
    check_floats(x=x, routing_weights=routing_weights, w_down=w_down)
    check_weights(w_gate_up, w_down)
    _check_routing(x, expert_ids, routing_weights, w_down.shape[1])
    if fp8:
        (x,) = follow_autocast(x)
    else:
        x, w_gate_up, w_down = follow_autocast(x, w_gate_up, w_down)
        check_one_dtype(x=x, w_gate_up=w_gate_up, w_down=w_down)
    if quantized is not None:
        if not fp8:
            raise ValueError("quantized is given, but fp8 is False; pass fp8=True, or leave quantized out")
        check_quantized(quantized, w_gate_up, w_down)
    elif fp8:
        quantized = quantize_experts(w_gate_up, w_down)
    if accumulate_into is not None:
        if len(accumulate_into) != 2:
            raise ValueError("accumulate_into must be two tensors, for w_gate_up and w_down")
        check_accumulator(accumulate_into[0], w_gate_up)
        check_accumulator(accumulate_into[1], w_down)
    if max_choices is not None and max_choices < 0:
        raise ValueError(f"max_choices is {max_choices}; it must be at least the number of ids in range")
    # Never 0 rows for some ids: a kernel would be handed null pointers.
    rows = expert_ids.numel() if max_choices is None else min(max(max_choices, 1), expert_ids.numel())
    return run_experts(x, expert_ids, routing_weights.float(), w_gate_up, w_down, quantized, accumulate_into, rows)


def _check_routing(x: Tensor, ids: Tensor, routing: Tensor, size: int) -> None:
    check_ids("expert_ids", ids)
    check_one_device(x=x, expert_ids=ids)
    if x.ndim != 2 or x.shape[1] != size:
        raise ValueError(f"x must be [T, {size}] for these weights, not {list(x.shape)}")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0] or routing.shape != ids.shape:
        raise ValueError(
            f"expert_ids {list(ids.shape)} and routing_weights {list(routing.shape)} must both be [{x.shape[0]}, k]"
        )
