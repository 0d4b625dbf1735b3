import itertools

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from ernie_kernels import ColumnMask
from ernie_kernels.attention.plan import HEADER, TILE, plan_tiles
from tests.kernels.attention.cases import random_intervals, random_mask


def test_dense_form_is_the_union_of_each_keys_intervals():
    intervals = random_intervals(30, 140, 3, batch=2)
    expected = torch.zeros(2, 30, 140, dtype=torch.bool)
    for batch, key in itertools.product(range(2), range(140)):
        for start, end in intervals[batch, key].tolist():
            expected[batch, max(start, 0) : max(end, 0), key] = True
    mask = ColumnMask(intervals, 30)
    assert torch.equal(mask.to_dense(), expected)
    assert torch.equal(mask.visible_pairs(), expected.sum((1, 2)))


def test_intervals_may_span_all_of_int32():
    intervals = torch.tensor([[[[-(2**31), 2**31 - 1]], [[2**31 - 1, -(2**31)]]]], dtype=torch.int32)
    assert ColumnMask(intervals, 7).visible_pairs().tolist() == [7]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (3, 9), (9, 3)])
def test_causal_mask_ends_at_the_last_key(queries, keys):
    assert torch.equal(ColumnMask.causal(keys, queries).to_dense()[0], causal_lower_right(queries, keys)._materialize())


@pytest.mark.parametrize("causal", [True, False])
def test_documents_do_not_see_each_other(causal):
    blocks = [torch.zeros(2, 2), torch.ones(3, 3), torch.ones(1, 1), torch.ones(4, 4), torch.zeros(2, 2)]
    expected = torch.block_diag(*blocks).bool()[None]
    expected = expected.tril() if causal else expected
    offsets = torch.tensor([2, 5, 5, 6, 10])
    assert torch.equal(ColumnMask.from_cu_seqlens(offsets, 12, causal=causal).to_dense(), expected)
    assert torch.equal(ColumnMask.from_cu_seqlens(offsets, causal=causal).to_dense(), expected[:, :10, :10])


@pytest.mark.parametrize(("causal", "columns"), [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize("queries", [12, 200])
def test_flashmask_columns_hide_the_rows_that_they_name(causal, columns, queries):
    indices = torch.randint(queries + 1, (2, 1, 200, columns), generator=torch.Generator().manual_seed(0)).int()
    row, column = torch.arange(queries)[:, None], indices.unbind(3)
    hidden = row >= column[0]
    if columns == (2 if causal else 4):
        hidden &= row < column[1]
    if causal:
        hidden |= row + 200 - queries < torch.arange(200)
    else:
        hidden |= row < column[1] if columns == 2 else (column[2] <= row) & (row < column[3])
    assert torch.equal(ColumnMask.from_flashmask(indices, causal=causal, queries=queries).to_dense(), ~hidden)


def touching_halves(device):
    """Every tile is full, but only through two intervals that meet inside it."""
    return ColumnMask(torch.tensor([[70, 256], [0, 70]], dtype=torch.int32, device=device).expand(1, 256, 2, 2))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "make_mask",
    [
        lambda device: random_mask(700, 390, 3, batch=2, device=device),
        lambda device: ColumnMask.from_cu_seqlens(torch.tensor([0, 1, 129, 640, 900], device=device), 1100),
        lambda device: ColumnMask.causal(512, 257, device=device),
        touching_halves,
    ],
)
def test_plan_lists_exactly_the_live_tiles_with_heaviest_rows_first(make_mask, place):
    mask = make_mask(place)
    dense = torch.nn.functional.pad(mask.to_dense(), (0, -mask.keys % TILE, 0, -mask.queries % TILE))
    tiles = dense.unflatten(2, (-1, TILE)).unflatten(1, (-1, TILE))
    full, live = tiles.all((2, 4)), tiles.any((2, 4))
    assert full.any()
    for lists, is_full, is_live in ((mask.by_query, full, live), (mask.by_key, full.mT, live.mT)):
        for batch, rows in enumerate(lists.tolist()):
            assert sorted(row[0] for row in rows) == list(range(is_live.shape[1]))
            assert [row[2] for row in rows] == sorted(is_live[batch].sum(1).tolist(), reverse=True)
            for row in rows:
                (own, full_count, live_count), listed = row[:HEADER], row[HEADER:]
                assert listed[:full_count] == is_full[batch, own].nonzero()[:, 0].tolist()
                assert sorted(listed[:live_count]) == is_live[batch, own].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("ranges", [1, 3])
def test_plan_passes_opcheck(ranges):
    keys_first = random_intervals(130, 2, ranges, batch=256).transpose(0, 1)
    torch.library.opcheck(plan_tiles, (keys_first, 130))


@pytest.mark.gpu
def test_planning_does_not_wait_for_the_gpu():
    intervals = random_intervals(5000, 5000, 3).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = ColumnMask(intervals)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(mask.by_query.cpu(), ColumnMask(intervals.cpu()).by_query)


@pytest.mark.parametrize(
    ("make_mask", "first", "second"),
    [
        (lambda x: ColumnMask.from_cu_seqlens(x, 4), [0, 1, 4], [0, 2, 3]),
        (lambda x: ColumnMask.from_flashmask(x.view(1, 1, 4, 1), causal=True), [2, 2, 4, 4], [1, 4, 3, 4]),
    ],
)
def test_conversions_compile_into_one_graph(make_mask, first, second):
    torch.compiler.reset()
    compiled = torch.compile(make_mask, fullgraph=True, backend="aot_eager")
    compiled(torch.tensor(first).int())
    second = torch.tensor(second).int()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(second).bounds, make_mask(second).bounds)


@pytest.mark.parametrize(
    ("make_mask", "message"),
    [
        (lambda: ColumnMask(torch.zeros(1, 4, 1, 2).long()), "must be int32"),
        (lambda: ColumnMask(torch.zeros(4, 1, 2).int()), r"\[batch, keys, R, 2\]"),
        (lambda: ColumnMask(torch.zeros(1, 4, 4, 2).int()), "R from 1 to 3"),
        (lambda: ColumnMask(torch.zeros(1, 4, 1, 2).int(), -1), "queries must be from 0"),
        (lambda: ColumnMask.causal(10**12, 1), "keys must be from 0 to 2,097,152"),
        (lambda: ColumnMask.from_cu_seqlens(torch.tensor([0.0, 4.0])), "int32 or int64"),
        (lambda: ColumnMask.from_cu_seqlens(torch.tensor([5, 3, 4])), "must not decrease"),
        (lambda: ColumnMask.from_flashmask(torch.zeros(1, 1, 4, 4).int(), causal=True), "1 or 2"),
        (lambda: ColumnMask.from_flashmask(torch.zeros(1, 1, 4, 1).int(), causal=False), "2 or 4"),
        (lambda: ColumnMask.from_flashmask(torch.zeros(1, 2, 4, 1).int(), causal=True), "all heads share a mask"),
    ],
)
def test_bad_masks_are_named(make_mask, message):
    with pytest.raises(ValueError, match=message):
        make_mask()
