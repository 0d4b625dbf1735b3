"""Finding the rank that holds a job up, from counts alone, as on GPUs, where no host is seen to wait."""

from megatron_ernie.parallel.ledger import REMEMBERED, Lag, Ledger, Report, find_lag, find_silent


def survey(late, beats=1, ranks=12_288):
    """The TP peers of the rank `late` are 3 operations ahead of it, and all four are late in their DP groups."""
    return [
        Report(beats, {f"tp{rank // 4}": 10 + 3 * (rank != late), f"dp{rank % 4}": 5 + (rank // 4 != late // 4)})
        for rank in range(ranks)
    ]


def test_among_thousands_the_rank_that_waits_for_nobody_is_blamed():
    assert find_lag(survey(9001), survey(9001, beats=2)) == Lag(9001, 9000, "tp2250", 11)


def test_a_rank_that_is_behind_but_moves_is_not_blamed():
    before = [Report(1, {"dp": 9}), Report(1, {"dp": 3})]
    assert find_lag(before, [Report(2, {"dp": 9}), Report(2, {"dp": 4})]) is None
    assert find_lag(before, [Report(2, {"dp": 9}), Report(2, {"dp": 3})]) == Lag(1, 0, "dp", 4)


def test_a_wait_that_has_just_begun_after_a_long_rest_is_no_lag():
    assert find_lag([Report(1, {"dp": 3})] * 2, [Report(2, {"dp": 4}), Report(2, {"dp": 3})]) is None


def test_nobody_is_blamed_while_any_rank_compiles():
    now = survey(5, beats=2, ranks=16)
    now[5] = now[5]._replace(compiling_beats=1)
    assert find_lag(survey(5, ranks=16), now) is None


def test_silent_ranks_are_those_without_a_new_beat():
    assert find_silent([Report(7, {})] * 3, [Report(9, {}), Report(7, {}), Report(8, {})]) == [1]


def test_the_stuck_operation_is_named_though_the_host_has_run_ahead():
    ledger = Ledger()
    for kind in ["an all-reduce"] * REMEMBERED + ["an all-to-all"] + ["an all-gather"] * 100:
        ledger.note("7", "ep", kind)
    assert ledger.channels["7"].describe(REMEMBERED + 1) == "an all-to-all of the group 'ep'"
    assert ledger.channels["7"].describe(1) == "an operation of the group 'ep'"
