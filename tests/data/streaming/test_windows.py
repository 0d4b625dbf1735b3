from collections import Counter
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from megatron_ernie.data.streaming.media_tape import MediaShare, MediaTape
from megatron_ernie.data.streaming.windows import Windows


class Table:
    """A class that is nothing but lengths, in blocks of 7 documents."""

    def __init__(self, lengths):
        self.sizes, self.longest = np.array(lengths), int(max(lengths))
        self.counts, self.totals = [len(lengths)], [int(sum(lengths))]

    def lengths(self, turn, rows):
        return self.sizes[rows]

    def blocks(self, turn):
        return 7, np.add.reduceat(self.sizes, np.arange(0, len(self.sizes), 7))


def between(low, high, count=3000):
    return np.random.default_rng(low).integers(low, high + 1, count)


def pack(tables, shares, seq_len, first=0):
    shares = [Fraction(str(share)) for share in shares]
    return Windows([MediaShare(MediaTape(t, n), shares[n], first) for n, t in enumerate(tables)], seq_len)


def rows(windows, samples):
    return [packed for sample in samples for packed in windows.sample(sample)]


def positions(packed):
    counts = Counter(text=sum(end - begin for begin, end in packed.text))
    for pick in packed.picks:
        counts[pick.source] += int(pick.source.sizes[pick.row])
    return counts


FOUR = [between(20, 30), between(122, 140), between(480, 500), between(8, 60)]


@pytest.mark.parametrize(
    ("lengths", "shares", "seq_len", "least_fill"),
    [
        (FOUR, (0.1, 0.3, 0.25, 0.05), 1024, 1),
        (FOUR, (0.1, 0.4, 0.45, 0.05), 1024, 0.97),
        (FOUR, (0.1, 0.4, 0.447, 0.05), 1024, 0.97),
        ([between(20, 500)], (1,), 1024, 0.97),
        (FOUR, (0.1, 0.4, 0.45, 0.05), 8192, 0.97),
        ([between(70, 400), between(600, 1000), between(1000, 8000)], (0.2, 0.3, 0.5), 8192, 0.97),
        ([between(70, 400), between(1000, 8000)], (0.2, 0.4), 8192, 1),
        ([[600] * 50], (0.9,), 1024, 0.62),
    ],
)
def test_packs_are_full_and_hold_the_shares_with_every_document_once(lengths, shares, seq_len, least_fill):
    tables = list(map(Table, lengths))
    windows = pack(tables, shares, seq_len)
    sequences = rows(windows, range(6 * windows.sequences))
    counts = list(map(positions, sequences))
    totals = sum(counts, Counter())
    assert max(count.total() for count in counts) <= seq_len
    assert totals.total() >= least_fill * len(sequences) * seq_len
    for key, share in zip([*tables, "text"], [*shares, 1 - sum(shares)], strict=True):
        assert totals[key] / totals.total() == pytest.approx(share, rel=0.01, abs=2e-4)

    trained = Counter((pick.source, pick.row) for packed in sequences for pick in packed.picks)
    for table in tables:
        assert np.ptp([trained[table, row] for row in range(len(table.sizes))]) <= 1
    ranges = sorted(each for packed in sequences for each in packed.text)
    assert all(end == begin for (_, end), (begin, _) in pairwise([(0, 0), *ranges]))


@pytest.mark.parametrize("seed", range(24))
def test_any_mixture_gives_every_document_once_an_epoch_and_all_its_text_even_where_windows_overflow(seed):
    random = np.random.default_rng(seed)
    seq_len = int(random.choice([64, 1000, 8192]))
    bounds = np.sort(random.integers(seq_len // 40, seq_len, (random.integers(1, 4), 2)))
    tables = [Table(random.integers(low, high + 1, random.integers(1, 200))) for low, high in bounds]
    weights = random.integers(1, 10, len(tables)).tolist()
    whole = sum(weights) + Fraction(random.choice(["0", "0.02", "9"]))
    shares = [MediaShare(MediaTape(table, seed), weights[n] / whole, 0) for n, table in enumerate(tables)]
    windows, is_crowded = Windows(shares, seq_len), seed % 2
    if is_crowded:  # As if the trial windows had been unlike the later ones.
        windows._size = windows.sequences * seq_len * 21 // 20
    sequences = rows(windows, range(3 * windows.sequences))

    assert len(sequences) > 3 * windows.sequences or not is_crowded
    assert max(positions(packed).total() for packed in sequences) <= seq_len
    trained = Counter((pick.source, pick.row) for packed in sequences for pick in packed.picks)
    for table, (_, share, _) in zip(tables, shares, strict=True):
        times = np.array([trained[table, row] for row in range(len(table.sizes))])
        assert np.ptp(times) <= 1
        assert abs(times @ table.sizes - 3 * windows._size * share) <= table.longest / 2 + 1
    ranges = sorted(each for packed in sequences for each in packed.text)
    assert all(end == begin for (_, end), (begin, _) in pairwise([(0, 0), *ranges]))


def test_an_epoch_has_every_document_once_in_a_new_order_however_it_is_divided():
    table = Table(between(1, 90, 100))
    tape, size = MediaTape(table, seed=0), table.totals[0]
    orders = []
    for epoch in 0, 1, 10**15:
        edges = [epoch * size + edge for edge in (0, 1, 50, 50, 2000, size)]
        stretches = list(map(tape.take, edges, edges[1:]))
        orders.append([row for (_, rows, _), _, _ in stretches for row in rows.tolist()])
        assert sorted(orders[-1]) == list(range(100))
        assert [start - edges[0] for *_, start in stretches[1:]] == list(np.cumsum([sum(s) for _, s, _ in stretches]))[
            :-1
        ]
    assert len(set(map(tuple, orders))) == 3


@pytest.mark.parametrize("first", [0, 10**13])
def test_any_eight_sequences_hold_a_fair_mix(first):
    tables, shares = list(map(Table, FOUR)), (0.1, 0.3, 0.25, 0.1)
    windows = pack(tables, shares, 1024, first)
    for step in range(first, first + 60):
        totals = sum(map(positions, rows(windows, range(8 * step, 8 * step + 8))), Counter())
        for key, share in zip([*tables, "text"], [*shares, 0.25], strict=True):
            assert share / 2.5 < totals[key] / 8192 < share * 2.5


def test_long_sequences_give_some_text_their_whole_length():
    windows = pack([Table(between(100, 900))], (0.5,), 32768)
    whole = [
        ranges for ranges in (each.text for each in rows(windows, range(64))) if ranges and np.ptp(ranges[0]) == 32768
    ]
    assert 12 <= len(whole) <= 16 and all(begin % 32768 == 0 for ((begin, _),) in whole)
