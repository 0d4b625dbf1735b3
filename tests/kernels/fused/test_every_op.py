"""The promises that all fused ops share."""

import pytest
import torch

from tests.kernels.devices import many_compilations, real_devices
from tests.kernels.fused.cases import CASES, DTYPES, assert_near, check_against_reference, randn
from tests.support import ops


@many_compilations
@pytest.mark.parametrize(
    ("dtype", "length", "width"),
    [(torch.float32, 1, 3), (torch.float32, 7, 333), (torch.bfloat16, 19, 64), (torch.float16, 7, 333)],
    ids=str,
)
def test_matches_reference(case, device, dtype, length, width):
    check_against_reference(case.op, case.reference, *case.inputs(length, width, device=device, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_cpu_build_matches_reference(case, cpu_build, dtype):
    check_against_reference(case.op, case.reference, *case.inputs(290, 75, dtype=dtype))


@pytest.mark.gpu
def test_matches_reference_at_a_models_size(case):
    check_against_reference(case.op, case.reference, *case.inputs(2051, 1024, device="cuda", dtype=torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "uni_rope", "swiglu"])
def test_offsets_pass_two_to_the_31(name):
    tail, *others = (x.detach() for x in CASES[name].inputs(8, 1024, device="cuda", dtype=torch.bfloat16))
    others = [x[0] for x in others] if name == "uni_rope" else others
    x = tail.new_zeros(2**31 // tail[0].numel() + 3, *tail.shape[1:])
    x[-2:] = tail
    assert_near(CASES[name].op(x, *others)[-2:], CASES[name].reference(tail, *others))


def test_no_tokens_give_empty_outputs_and_zero_gradients(case, device):
    inputs = case.inputs(0, 16, device=device)
    ops.assert_identical(*(ops.outputs_and_gradients(function, *inputs) for function in (case.op, case.reference)))


@pytest.mark.parametrize("check", [ops.check_repeatable, ops.check_strided, ops.check_checkpointing])
def test_no_bit_changes(case, device, check):
    check(case.op, *case.inputs(9, 24, device=device, dtype=torch.bfloat16))


def test_threads_change_no_bit(case):
    inputs, results, before = case.inputs(700, 96), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(ops.outputs_and_gradients(case.op, *inputs))
    finally:
        torch.set_num_threads(before)
    ops.assert_identical(*results)


@many_compilations
def test_autocast_lowers_only_the_loss_product(case, device):
    lowered = (0, 1) if case is CASES["linear_cross_entropy"] else ()
    ops.check_autocast(case.op, *case.inputs(5, 16, device=device), lowered=lowered)


@many_compilations
def test_compiles_to_one_graph(case, device):
    ops.check_compiled(case.op, case.inputs(5, 16, device=device), case.inputs(5, 16, device=device))


@real_devices
def test_inductor_compiles_all_ops_together(device):
    def chain(x, table, weight, head, targets):
        turned = CASES["uni_rope"].op(x, table).flatten(2)
        normed, total = CASES["add_rms_norm"].op(turned, x.flatten(2), weight)
        hidden = CASES["swiglu"].op(CASES["rms_norm"].op(normed + total, weight))
        return CASES["linear_cross_entropy"].op(hidden, head, targets)

    def inputs():
        head_and_targets = CASES["linear_cross_entropy"].inputs(5, 12, device=device)[1:]
        return *CASES["uni_rope"].inputs(5, 4, device=device), randn(24, device=device), *head_and_targets

    ops.check_compiled(chain, inputs(), inputs(), backend="inductor")


def test_one_dynamic_graph_serves_every_length(case):
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*case.inputs(5, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_against_reference(compiled, case.reference, *case.inputs(11, 16))


def registered_calls(device):
    x, residual, weight = CASES["add_rms_norm"].inputs(3, 8, device=device, dtype=torch.bfloat16)
    hidden, head, targets = CASES["linear_cross_entropy"].inputs(3, 8, device=device)
    scored, statistics = (hidden[0].detach(), head.detach(), targets[0]), torch.rand(3, 3, device=device)
    return {
        "rms_norm": (x, weight, 1e-5),
        "add_rms_norm": (x, randn(*x.shape, device=device), weight, 1e-5),
        "rms_norm_backward": (residual.detach(), None, x.detach(), weight.detach(), 1e-5),
        "uni_rope": (*CASES["uni_rope"].inputs(3, 8, device=device), False),
        "swiglu": (x,),
        "swiglu_backward": (residual.detach()[..., :4], x.detach()),
        "logit_statistics": (randn(3, 8, device=device), head, targets[0].abs(), 5, 0.7, False),
        "logit_statistics_backward": (statistics.clone(), *scored, statistics, 5, 0.7, torch.zeros_like(head)),
    }


def test_ops_pass_opcheck(device):
    for name, arguments in registered_calls(device).items():
        torch.library.opcheck(getattr(torch.ops.ernie, name).default, arguments)


def test_fp64_is_refused(case):
    with pytest.raises(ValueError, match="float64; cast it"):
        case.op(*case.inputs(2, 4, dtype=torch.float64))


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "uni_rope", "linear_cross_entropy"])
def test_mixed_devices_are_refused(name):
    *inputs, last = CASES[name].inputs(2, 4)
    with pytest.raises(ValueError, match="is on meta but"):
        CASES[name].op(*inputs, last.to("meta"))
