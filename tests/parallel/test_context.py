import numpy as np
import pytest

from benchmarks import masks
from benchmarks.context import deal, fetched, imbalance
from benchmarks.measure import OURS
from megatron_ernie.parallel.context import Share, balanced_owners


@pytest.mark.parametrize("name", masks.ERNIE)
def test_at_128k_on_8_ranks_work_is_even_and_less_is_fetched_than_all(name):
    for pattern in masks.generate(name, 131_072, 3):
        shares = deal(pattern.intervals.numpy())[OURS]
        assert imbalance(shares) <= 1.05
        assert fetched(shares) < 1


def test_shares_see_every_visible_pair_once_and_fetch_no_chunk_in_vain():
    intervals = masks.generate("mixed", 1536, 1)[0].intervals.numpy()
    owners, rows = balanced_owners(intervals, 32, 3), np.arange(1536)

    def dense(intervals, queries):
        return ((intervals[..., :1] <= queries) & (queries < intervals[..., 1:])).any(1)

    shares = [Share.of(intervals, owners, rank) for rank in range(3)]
    assert sorted(np.concatenate([share.rows for share in shares])) == list(rows)
    for rank, share in enumerate(shares):
        keys = np.concatenate([other.rows[np.repeat(other.wanted[:, rank], 32)] for other in shares])
        visible = dense(intervals, rows)[:, share.rows]
        assert np.array_equal(dense(share.intervals, np.arange(len(share.rows))), visible[keys])
        assert visible[keys].sum() == visible.sum()
        assert visible[keys].reshape(-1, 32 * len(share.rows)).any(1).all()
