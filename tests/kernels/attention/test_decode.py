import pytest
import torch

from ernie_kernels import backend, decode_attention
from ernie_kernels.attention import reference
from tests.kernels.attention.cases import TOLERANCE, make_paged, reserve
from tests.support.compiler import compile_launches
from tests.support.ops import assert_identical, strided

pytestmark = pytest.mark.usefixtures("nan_memory")


def check_against_reference(q, keys, values, table, lengths, scale=None):
    actual = decode_attention(q, keys, values, table, lengths, scale=scale)
    expected = reference.decode_attention(q.double(), keys.double(), values.double(), table, lengths, scale)
    assert actual.dtype == q.dtype
    assert ((actual - expected).abs().amax((1, 2)) <= TOLERANCE[q.dtype] * expected.abs().amax((1, 2))).all()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "page_size"),
    [(torch.float32, 2, 2, 7, 5), (torch.float16, 20, 1, 256, 1), (torch.bfloat16, 6, 2, 128, 64)],
    ids=str,
)
def test_matches_the_reference(device, dtype, heads, kv_heads, dim, page_size):
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "page_size": page_size}
    check_against_reference(*make_paged([1, 0, 259], **sizes, dtype=dtype, device=device), scale=0.2)


def test_a_context_longer_than_all_shortest_spans_matches_the_reference(device):
    check_against_reference(*make_paged([4200], heads=2, kv_heads=1, device=device))


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_every_cpu_build_matches_the_reference(cpu_build, dtype):
    check_against_reference(*make_paged([0, 1, 16, 75], dim=70, page_size=6, dtype=dtype))


def test_a_row_depends_on_nothing_but_its_own_keys(device):
    q, keys, values, table, lengths = make_paged([30, 290], device=device)
    together = decode_attention(q, keys, values, table, lengths)
    assert_identical(decode_attention(q[:1], keys, values, table[:1, :2], lengths[:1]), together[:1])
    assert_identical(decode_attention(q[1:], keys, values, table[1:].repeat(1, 2), lengths[1:]), together[1:])


def test_a_draft_shares_its_pages_with_a_shorter_row(device):
    q, keys, values, table, lengths = make_paged([17, 16], device=device)
    check_against_reference(strided(q), keys, values, table[:1].expand(2, -1), strided(lengths))


def test_pages_past_two_to_the_31_are_read(device):
    q, keys, _, table, lengths = make_paged([64], device=device)
    far = reserve(2**31 + 2**29, device).as_strided(keys.shape, (2**29, 64, 32, 1)).copy_(keys.flip(0))
    assert_identical(decode_attention(q, far, far, 4 - table, lengths), decode_attention(q, keys, keys, table, lengths))


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_nothing_to_attend_to_gives_zeros(device, lengths):
    inputs = make_paged(lengths, device=device)
    assert_identical(decode_attention(*inputs), torch.zeros_like(inputs[0]))


@pytest.mark.parametrize(("length", "page"), [(33, 0), (-1, 0), (20, -1), (20, 1000)])
def test_a_row_outside_the_cache_is_refused_or_gives_nan(device, length, page):
    q, keys, values, table, lengths = make_paged([20, 20], device=device)
    lengths[1], table[1, 1] = length, page
    if backend.uses_triton(device):
        out = decode_attention(q, keys, values, table, lengths)
        assert out[0].isfinite().all() and out[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=r"(lengths|page_table)\[1\]"):
            decode_attention(q, keys, values, table, lengths)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda q: q[None], r"q must be \[rows, heads, dim\]"),
        (0, lambda q: q[:, :3], "3 heads must be a multiple"),
        (0, lambda q: q.float(), "give them one type"),
        (1, strided, "stride of 1"),
        (3, lambda table: table.long(), "int32"),
        (4, lambda lengths: lengths[:1], r"lengths \[2\]"),
        (4, lambda lengths: lengths.to("meta"), "device"),
    ],
)
def test_bad_input_is_named(index, spoil, message):
    inputs = list(make_paged([3, 4]))
    inputs[index] = spoil(inputs[index])
    with pytest.raises(ValueError, match=message):
        decode_attention(*inputs)


def test_works_as_an_op_under_autocast_and_compile():
    q, keys, values, table, lengths = make_paged([3, 40])
    rest = keys.nan_to_num(), values.nan_to_num(), table
    torch.library.opcheck(torch.ops.ernie.decode_attention, (q, *rest, lengths, 0.3))
    with torch.autocast("cpu"):
        assert_identical(decode_attention(q.float(), *rest, lengths), decode_attention(q, *rest, lengths))
    torch.compiler.reset()
    compiled = torch.compile(decode_attention, fullgraph=True, backend="aot_eager")
    compiled(q, *rest, lengths)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(q, *rest, lengths - 1), decode_attention(q, *rest, lengths - 1))


@pytest.mark.gpu
def test_a_cuda_graph_serves_new_lengths():
    *inputs, lengths = make_paged([30, 290], device="cuda")
    expected, captured = decode_attention(*inputs, lengths), torch.zeros_like(lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = decode_attention(*inputs, captured)
    captured.copy_(lengths)
    graph.replay()
    assert_identical(out, expected)


def launch_at_several_sizes(dim, dtype):
    for lengths in ([1], [256] * 16, [5000, 3, 0]):
        decode_attention(*make_paged(lengths, dim=dim, dtype=dtype))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("capability", "dim", "dtype"),
    [(80, 64, torch.float32), (89, 256, torch.float16), (90, 128, torch.bfloat16)],
    ids=str,
)
def test_one_compilation_fits_the_card_and_serves_every_size(capability, dim, dtype):
    attend, merge = compile_launches(launch_at_several_sizes, capability, dim, dtype)
    assert attend.uses_tensor_cores == (dtype != torch.float32)
    assert attend.spills == merge.spills == 0
