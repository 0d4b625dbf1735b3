"""The ops inside other people's models: opcheck, autocast, checkpointing, `torch.compile` and bad input."""

import pytest
import torch

from ernie_kernels import backend, count_experts, dequantize_rows, moe_experts, quantize_experts, quantize_rows, route
from tests.kernels.devices import real_devices
from tests.kernels.moe.cases import layer, make_inputs
from tests.support.ops import (
    assert_identical,
    check_autocast,
    check_checkpointing,
    check_compiled,
    outputs_and_gradients,
    strided,
)

both_precisions = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])


def routed_layer(fp8, top_k=2):
    def forward(x, logits, gate_up, down):
        ids, routing = route(logits, logits.new_zeros(len(down)), top_k)
        return moe_experts(x, ids, routing, gate_up, down, fp8), count_experts(ids, len(down))

    return forward


def routed_inputs(device, seed=0, tokens=40):
    x, _, logits, *weights = make_inputs(device, tokens, top_k=3, seed=seed)
    return x, logits, *weights


@real_devices
@both_precisions
def test_opcheck(device, fp8):
    ops = torch.ops.ernie
    x, _, routing, *weights = inputs = make_inputs(device)
    quantized = quantize_experts(*weights) if fp8 else ()
    torch.library.opcheck(ops.experts, (*inputs, list(quantized), True, inputs[1].numel()))
    with torch.no_grad():
        output, *saved = ops.experts(*inputs, list(quantized), True, inputs[1].numel())
    if fp8:
        saved += [quantized.gate_up_transposed, quantized.gate_up_scales]
        saved += [quantized.down_transposed, quantized.down_scales]
    else:
        saved += [x.detach(), *(weight.detach() for weight in weights)]
    totals = [torch.zeros_like(weight) for weight in weights]
    torch.library.opcheck(ops.experts_backward, (output, routing.detach(), saved, *totals, True))


@real_devices
def test_opcheck_of_the_router_and_the_casts(device):
    ops = torch.ops.ernie
    x, ids, logits, gate_up, _ = make_inputs(device, experts=2, top_k=2)
    torch.library.opcheck(ops.route, (logits, torch.zeros(2, device=device), 2, None, None))
    torch.library.opcheck(ops.route_backward, (logits.detach(), ids.int(), logits.detach()))
    torch.library.opcheck(ops.count_experts, (ids, 2))
    torch.library.opcheck(ops.quantize_rows, (x.detach(),))
    torch.library.opcheck(ops.dequantize_rows, (*ops.quantize_rows(x.detach()), torch.bfloat16))
    torch.library.opcheck(ops.quantize_weights, (gate_up.detach(), 2))


@real_devices
def test_autocast_lowers_the_products_and_not_the_router(device):
    check_autocast(routed_layer(fp8=False), *routed_inputs(device), lowered=(0, 2, 3))
    check_autocast(routed_layer(fp8=True), *routed_inputs(device), lowered=(0,))


@real_devices
@both_precisions
def test_checkpointing_changes_no_bit(device, fp8):
    check_checkpointing(routed_layer(fp8), *routed_inputs(device))


@real_devices
@pytest.mark.parametrize(("fp8", "compiler"), [(False, "aot_eager"), (True, "aot_eager"), (True, "inductor")])
def test_one_compiled_graph_serves_any_routing(device, fp8, compiler):
    check_compiled(routed_layer(fp8), routed_inputs(device), routed_inputs(device, seed=1), compiler)


def test_a_dynamic_graph_serves_any_length_and_top_k():
    torch.compiler.reset()
    compiled = torch.compile(layer(fp8=True), fullgraph=True, dynamic=True, backend="aot_eager")
    outputs_and_gradients(compiled, *make_inputs("cpu", tokens=40, top_k=4))
    inputs = make_inputs("cpu", tokens=77, top_k=5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(outputs_and_gradients(compiled, *inputs), outputs_and_gradients(layer(fp8=True), *inputs))


@real_devices
@pytest.mark.parametrize(("fp8", "compiler"), [(True, "aot_eager"), (False, "inductor")])
def test_one_compiled_graph_adds_into_a_bucket(device, fp8, compiler):
    _, _, _, *weights = inputs = make_inputs(device)
    bucket = torch.zeros(sum(weight.numel() for weight in weights), device=device)
    parts = bucket.split([weight.numel() for weight in weights])
    views = tuple(part.view_as(weight) for part, weight in zip(parts, weights, strict=True))
    torch.compiler.reset()
    compiled = torch.compile(layer(fp8, accumulate_into=views), fullgraph=True, backend=compiler)
    for output in [compiled(*inputs), compiled(*inputs)]:
        output.sum().backward()
    expected = torch.autograd.grad(moe_experts(*inputs, fp8).sum(), [inputs[0], *weights])
    torch.testing.assert_close([inputs[0].grad, *views], [2 * grad for grad in expected])


def test_a_compiled_graph_fills_the_bucket_of_the_only_weight_that_learns():
    x, ids, routing, gate_up, down = (tensor.detach() for tensor in make_inputs("cpu"))
    inputs, buckets = (x, ids, routing, gate_up, down.requires_grad_()), (gate_up * 0, torch.zeros_like(down))
    torch.compiler.reset()
    torch.compile(layer(False, accumulate_into=buckets), fullgraph=True, backend="aot_eager")(*inputs).sum().backward()
    assert_identical(buckets, (gate_up * 0, *torch.autograd.grad(moe_experts(*inputs).sum(), down)))


def test_routing_weights_may_have_the_type_of_x():
    x, ids, routing, *weights = make_inputs("cpu", dtype=torch.bfloat16)
    narrow = routing.detach().bfloat16().requires_grad_()
    expected = outputs_and_gradients(moe_experts, x, ids, narrow.detach().float().requires_grad_(), *weights)
    assert_identical(outputs_and_gradients(moe_experts, x, ids, narrow, *weights), [t.bfloat16() for t in expected])


def test_fp8_is_refused_before_sm_89(monkeypatch):
    monkeypatch.setattr(backend, "uses_triton", lambda device: True)
    monkeypatch.setattr(backend, "capability", lambda device: 86)
    with pytest.raises(ValueError, match=r"sm_89 or newer.* sm_86; use bf16"):
        moe_experts(*make_inputs("cpu"), fp8=True)


X, IDS, ROUTING, GATE_UP, DOWN = INPUTS = make_inputs("cpu", tokens=3)
LOGITS, BIAS = torch.zeros(3, 4), torch.zeros(4)
MISTAKES = {
    "x must be": lambda: moe_experts(X[None], *INPUTS[1:]),
    "x is torch.float64": lambda: moe_experts(X.double(), *INPUTS[1:]),
    "give them one type": lambda: moe_experts(X.bfloat16(), *INPUTS[1:]),
    "expert_ids is torch.float32": lambda: moe_experts(X, ROUTING, *INPUTS[2:]),
    "must both be": lambda: moe_experts(X, IDS[:2], ROUTING[:2], GATE_UP, DOWN),
    "E, 2n, d": lambda: moe_experts(X, IDS, ROUTING, GATE_UP, DOWN.mT),
    "no size may be 0": lambda: moe_experts(X, IDS, ROUTING, GATE_UP[:0], DOWN[:0]),
    "expert_ids is on meta": lambda: moe_experts(X, IDS.to("meta"), *INPUTS[2:]),
    "fp8 is False": lambda: moe_experts(*INPUTS, quantized=quantize_experts(GATE_UP, DOWN)),
    "quantized does not fit": lambda: moe_experts(*INPUTS, True, quantized=quantize_experts(GATE_UP[:2], DOWN[:2])),
    "accumulate_into must be two": lambda: moe_experts(*INPUTS, accumulate_into=(GATE_UP.detach(),)),
    "of its weight's shape": lambda: moe_experts(*INPUTS, accumulate_into=(DOWN.detach(), GATE_UP.detach())),
    "must be contiguous": lambda: moe_experts(*INPUTS, accumulate_into=(strided(GATE_UP.detach()), DOWN.detach())),
    "split the batch": lambda: count_experts(IDS[0, 0].expand(2**31), 4),
    "top_k is 5": lambda: route(LOGITS, BIAS, 5),
    "logits must be": lambda: route(LOGITS[None], BIAS, 2),
    "bias must be float32": lambda: route(LOGITS, BIAS.bfloat16(), 2),
    "expert_mask must be bool": lambda: route(LOGITS, BIAS, 2, expert_mask=BIAS),
    "forced_ids must be": lambda: route(LOGITS, BIAS, 3, forced_ids=IDS),
    "values and scales must be": lambda: dequantize_rows(X, ROUTING, torch.float32),
    "ceil": lambda: dequantize_rows(quantize_rows(X)[0], ROUTING, torch.float32),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
