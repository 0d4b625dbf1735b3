import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ernie_kernels import ColumnMask, flashmask_attention
from ernie_kernels.attention import reference
from tests.kernels.attention.cases import (
    TOLERANCE,
    attend,
    check_against_reference,
    make_qkv,
    random_intervals,
    random_mask,
    reserve,
)
from tests.kernels.devices import many_compilations
from tests.support.ops import (
    assert_identical,
    check_autocast,
    check_checkpointing,
    check_compiled,
    check_repeatable,
    check_strided,
    outputs_and_gradients,
    strided,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
pytestmark = pytest.mark.usefixtures("nan_memory")


def test_reference_matches_pytorch():
    qkv = make_qkv(50, 70, batch=2, heads=4, kv_heads=2, dtype=torch.float64)
    visible = random_mask(50, 70, batch=2).to_dense()
    visible[:, 7] = False

    def peer(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return scaled_dot_product_attention(*heads_first, visible[:, None], enable_gqa=True).transpose(1, 2)

    ours = outputs_and_gradients(lambda *qkv: reference.attention(*qkv, visible)[0], *qkv)
    torch.testing.assert_close(ours, outputs_and_gradients(peer, *qkv))


@pytest.mark.parametrize(("ranges", "dtype"), [(1, torch.float32), (2, torch.float16), (3, torch.bfloat16)])
def test_any_intervals_match_the_reference(device, ranges, dtype):
    qkv = make_qkv(300, 135, dtype=dtype, device=device)
    check_against_reference(*qkv, random_mask(300, 135, ranges, device=device), scale=0.3)


@pytest.mark.parametrize("mask_batch", [1, 2])
def test_each_head_and_sequence_reads_its_own_keys_and_mask(device, mask_batch):
    qkv = make_qkv(70, 140, batch=2, heads=6, kv_heads=2, device=device)
    check_against_reference(*qkv, random_mask(70, 140, batch=mask_batch, device=device))


def test_packed_documents_match_the_reference(device):
    mask = ColumnMask.from_cu_seqlens(torch.tensor([0, 3, 100, 520, 521, 650], device=device), 800)
    check_against_reference(*make_qkv(800, 800, heads=1, dim=64, device=device), mask)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 257), (129, 1), (127, 129), (128, 128), (65, 191)])
def test_lengths_off_the_tile_size_match_the_reference(device, queries, keys):
    check_against_reference(*make_qkv(queries, keys, device=device), ColumnMask.causal(keys, queries, device=device))


@many_compilations
@pytest.mark.parametrize("dim", [16, 17, 40, 64, 96, 128, 200, 256])
def test_head_sizes_match_the_reference(device, dim):
    qkv = make_qkv(256, 131, heads=1, dim=dim, device=device)
    check_against_reference(*qkv, ColumnMask(random_intervals(256, 131, 1).to(device), 256))


@DTYPES
@pytest.mark.parametrize("dim", [19, 64, 256])
def test_every_cpu_build_matches_the_reference(cpu_build, dtype, dim):
    qkv = make_qkv(275, 201, batch=2, heads=2, dim=dim, dtype=dtype)
    check_against_reference(*qkv, random_mask(275, 201, 3, batch=2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [
        pytest.param(dtype, dim, marks=() if dtype == torch.bfloat16 and dim in (64, 128, 256) else pytest.mark.large)
        for dtype in TOLERANCE
        for dim in (16, 64, 72, 128, 256)
    ],
    ids=str,
)
def test_many_tiles_match_the_reference_on_a_gpu(dtype, dim):
    qkv = make_qkv(2501, 2501, batch=2, heads=4, kv_heads=2, dim=dim, dtype=dtype, device="cuda")
    mask = ColumnMask.from_cu_seqlens(torch.tensor([0, 90, 1900, 2300], device="cuda"), 2501)
    assert_identical(check_against_reference(*qkv, mask), outputs_and_gradients(attend(mask), *qkv))


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero_neither_overflow_nor_vanish(device, sign):
    q, k, v = make_qkv(70, 200, device=device)
    with torch.no_grad():
        q[..., 0], k[..., 0] = 32, 32 * sign
    out, lse = attend(mask := random_mask(70, 200, device=device))(q, k, v)
    expected = reference.attention(q.double(), k.double(), v.double(), mask.to_dense())
    assert expected[1].abs().min() > 150
    torch.testing.assert_close((out.double(), lse.double()), expected, rtol=0, atol=1e-2)


def test_query_that_sees_nothing_and_key_that_nobody_sees_give_zeros(device):
    # Both at the edge of a live tile, and in tiles that are never visited.
    mask = ColumnMask.from_cu_seqlens(torch.tensor([5, 100], device=device), 260)
    out, lse, *gradients = check_against_reference(*make_qkv(260, 260, device=device), mask)
    padding = [*range(5), *range(100, 260)]
    assert (lse[:, :, padding] == -torch.inf).all()
    assert not any(x[:, padding].any() for x in (out, *gradients))


def test_parts_of_the_keys_merge_through_the_lse(device):
    """As in context parallelism. The last queries see neither part, so NaN comes back as their lse's gradient."""
    qkv = make_qkv(40, 40, dtype=torch.float32, device=device)
    intervals = ColumnMask.from_cu_seqlens(torch.tensor([0, 35], device=device), 40).intervals

    def merged(q, k, v):
        parts = slice(20), slice(20, 40)
        lses = [attend(ColumnMask(intervals[:, part], 40))(q, k[:, part], v[:, part])[1] for part in parts]
        return torch.stack(lses).logsumexp(0)

    whole = outputs_and_gradients(lambda *qkv: attend(ColumnMask(intervals))(*qkv)[1], *qkv)
    torch.testing.assert_close(outputs_and_gradients(merged, *qkv), whole)


def test_hidden_key_cannot_change_output(device):
    mask = ColumnMask.from_cu_seqlens(torch.tensor([0, 75, 150], device=device))
    q, k, v = make_qkv(150, 150, device=device)
    before = outputs_and_gradients(attend(mask), q, k, v)
    with torch.no_grad():
        k[:, 70:75] *= 1000
        v[:, 70:75] *= -1000
    after = outputs_and_gradients(attend(mask), q, k, v)
    before[1], after[1] = before[1].mT, after[1].mT
    blind = [*range(70), *range(75, 150)]
    assert not torch.equal(after[0], before[0])
    assert_identical([x[:, blind] for x in after[:3]], [x[:, blind] for x in before[:3]])
    assert_identical([x[:, 75:] for x in after[3:]], [x[:, 75:] for x in before[3:]])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_hidden_tiles_are_not_read(device):
    mask = ColumnMask.from_cu_seqlens(torch.tensor([0, 128, 256], device=device))
    q, k, v = make_qkv(256, 256, heads=1, device=device)
    with torch.no_grad():
        q[:, :128] = k[:, :128] = v[:, :128] = torch.nan
    out, _, *gradients = outputs_and_gradients(attend(mask), q, k, v)
    assert all(x[:, :128].isnan().all() and x[:, 128:].isfinite().all() for x in (out, *gradients))


def test_views_of_a_fused_projection_are_not_copied(device):
    mask = random_mask(70, 70, device=device)
    fused = torch.full((2, 80, 5, 32), torch.nan, dtype=torch.bfloat16, device=device)
    fused[:, 3:73, 1:] = torch.cat(qkv := make_qkv(70, 70, batch=2, device=device), dim=2).detach()
    views = fused.requires_grad_()[:, 3:73, 1:].split([2, 1, 1], dim=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        attend(mask)(*views)
    # The interpreter copies whole storages, which have one dimension.
    assert not [event for event in profile.events() if event.name == "aten::copy_" and len(event.input_shapes[0]) == 4]
    assert_identical(outputs_and_gradients(attend(mask), *views), outputs_and_gradients(attend(mask), *qkv))


def test_heads_first_unaligned_and_expanded_views_change_no_bit(device):
    mask = random_mask(70, 50, device=device)
    q, k, v = make_qkv(70, 50, batch=2, heads=4, kv_heads=2, device=device)
    views = (
        q.transpose(1, 2).contiguous().transpose(1, 2),
        torch.cat([k[..., :1], k], -1)[..., 1:],
        v[:1].expand_as(v),
    )
    copies = [view.contiguous() for view in views]
    assert_identical(outputs_and_gradients(attend(mask), *views), outputs_and_gradients(attend(mask), *copies))


@pytest.mark.parametrize("check", [check_strided, check_repeatable, check_checkpointing])
def test_strides_reruns_and_recomputation_change_no_bit(device, check):
    check(attend(random_mask(70, 130, device=device)), *make_qkv(70, 130, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_number_of_threads_changes_no_bit(dtype):
    qkv, mask = make_qkv(300, 1100, batch=3, dtype=dtype), random_mask(300, 1100, batch=3)
    before, results = torch.get_num_threads(), []
    try:
        # Three KV heads: all of them whole, one in pieces, and all in pieces.
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(outputs_and_gradients(attend(mask), *qkv))
    finally:
        torch.set_num_threads(before)
    assert_identical(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)])
def test_empty_inputs_give_zeros(device, batch, queries, keys):
    qkv = make_qkv(queries, keys, batch=batch, device=device)
    mask = random_mask(queries, keys, batch=batch, device=device)
    out, lse, *gradients = outputs_and_gradients(attend(mask), *qkv)
    assert_identical([out, *gradients], [torch.zeros_like(x) for x in (qkv[0], *qkv)])
    assert_identical(lse, torch.full((batch, 2, queries), -torch.inf, device=device))


def test_rows_past_two_to_the_31_are_read(device):
    size, stride = 2**31 + 2**26, 2**24
    memory = reserve(size, device)
    qkv, mask = make_qkv(131, 131, heads=1, device=device), ColumnMask.causal(131, device=device)
    fused = memory.as_strided((1, 131, 3, 32), (size, stride, 32, 1)).copy_(torch.cat(qkv, dim=2).detach())
    views = [view.requires_grad_() for view in fused.split(1, dim=2)]
    assert_identical(outputs_and_gradients(attend(mask), *views), outputs_and_gradients(attend(mask), *qkv))


@pytest.mark.gpu
def test_addresses_past_two_to_the_31_are_reached():
    """The last rows of q, of the output and of their gradients lie past 2^31 elements, and so do those of k and v."""
    length, heads, tail = 2**17 + 300, 128, 300
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    q, k, v, grad_out = (torch.randn(1, length, heads, 128, dtype=torch.bfloat16, device="cuda") for _ in range(4))

    def run(rows):
        qkv = [x[:, -rows:].requires_grad_() for x in (q, k, v)]
        mask = ColumnMask.from_cu_seqlens(torch.tensor([rows - tail, rows], device="cuda"))
        out = flashmask_attention(*qkv, mask)
        return [x[:, -tail:].clone() for x in (out, *torch.autograd.grad(out, qkv, grad_out[:, -rows:]))]

    assert q[:, :-tail].numel() >= 2**31
    assert_identical(run(length), run(tail))


def test_autocast_lowers_the_inputs(device):
    qkv = make_qkv(20, 30, dtype=torch.float32, device=device)
    check_autocast(attend(random_mask(20, 30, device=device)), *qkv, lowered=(0, 1, 2))


def test_ops_pass_opcheck(device):
    ops = torch.ops.ernie
    qkv, mask = make_qkv(20, 30, heads=1, device=device), ColumnMask.causal(30, 20, device=device)
    plan = mask.bounds, mask.by_query, mask.by_key, 0.2
    torch.library.opcheck(ops.attention_forward, (*qkv, *plan))
    qkv = [x.detach() for x in qkv]
    out, lse = ops.attention_forward(*qkv, *plan)
    torch.library.opcheck(ops.attention_backward, (*qkv, *plan, out, lse, strided(out), strided(lse)))


def test_new_mask_made_outside_causes_no_recompilation(device):
    first, second = ((*make_qkv(40, 50, device=device), random_mask(40, 50, device=device, seed=n)) for n in (0, 1))
    check_compiled(flashmask_attention, first, second)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_new_mask_made_inside_causes_no_recompilation(place, backend):
    def layer(q, k, v, intervals):
        return flashmask_attention(q, k, v, ColumnMask(intervals, q.shape[1]), scale=0.2, return_lse=True)

    first, second = ((*make_qkv(40, 150, device=place), random_intervals(40, 150, 2, seed=n).to(place)) for n in (0, 1))
    check_compiled(layer, first, second, backend)


def test_one_dynamic_graph_serves_every_length():
    def layer(q, k, v):
        return flashmask_attention(q, k, v, ColumnMask.causal(k.shape[1], q.shape[1]))

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*make_qkv(140, 270))
    qkv = make_qkv(300, 400)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(outputs_and_gradients(compiled, *qkv), outputs_and_gradients(layer, *qkv))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(8, 4, 16)}, r"q must be \[batch, queries, heads, dim\]"),
        ({"v": torch.zeros(2, 8, 2, 32)}, "k and v both"),
        ({"q": torch.zeros(2, 8, 3, 16)}, "3 heads must be a multiple of k's 2"),
        (dict.fromkeys("qkv", torch.zeros(2, 8, 1, 264)), "head size must be from 1 to 256"),
        ({"k": torch.zeros(2, 8, 2, 16).half()}, "k is torch.float16, .* give them one type"),
        (dict.fromkeys("qkv", torch.zeros(2, 8, 1, 16).double()), "q is torch.float64; cast it"),
        ({"k": torch.zeros(2, 8, 2, 16, device="meta")}, "k is on meta but q is on cpu"),
        ({"mask": torch.ones(8, 8)}, "must be a ColumnMask"),
        ({"mask": ColumnMask.causal(8, 7)}, "for 7 queries and 8 keys"),
        ({"mask": ColumnMask.causal(9, 8)}, "for 8 queries and 9 keys"),
        ({"mask": random_mask(8, 8, batch=3)}, "batch must be 1 or q's 2"),
        ({"scale": 0.0}, "scale must be positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    q, k, v = make_qkv(8, 8, batch=2, heads=4, kv_heads=2, dim=16, dtype=torch.float32)
    with pytest.raises(ValueError, match=message):
        flashmask_attention(**{"q": q, "k": k, "v": v, "mask": ColumnMask.causal(8)} | change)
