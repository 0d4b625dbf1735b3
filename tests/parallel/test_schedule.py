"""Schedules in a simulation of NCCL: a send waits for its receive, and messages match by order alone."""

import itertools
from collections import defaultdict, deque
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ernie.parallel.schedule import Compute, Exchange, build_schedule


def peer_of_receive(user, ranks):
    return (user.stage + (1 if user.backward else -1)) % ranks


def simulate(schedule, stages, host_blocks, forward=1, backward=2, transfer=0):
    """When each rank ends. Raises if the ranks deadlock or a message reaches the wrong pass.

    A rank has one queue of exchanges, served in order; an exchange ends when all its messages have met their other
    end. With `host_blocks` a rank also stops until then, as it does whenever the GPU is synchronised.
    """
    ranks = len(schedule)
    programs, clocks = [deque(actions) for actions in schedule], [0] * ranks
    queues, queue_clocks = [deque() for _ in schedule], [0] * ranks
    posted = {"send": defaultdict(deque), "receive": defaultdict(deque)}
    met, arrived, computed, active = {}, {}, set(), [None] * ranks

    def run_host(rank):
        if not programs[rank] or (host_blocks and queues[rank]):
            return False
        action = programs[rank][0]
        if isinstance(action, Exchange):
            assert all(user.source(stages) in computed for user in action.sends)
            queues[rank].append((action, clocks[rank]))
        else:
            if action.source(stages) and action not in arrived:
                return False
            assert action.stage % ranks == rank
            assert not action.backward or action._replace(backward=False) in computed
            clocks[rank] = max(clocks[rank], arrived.get(action, 0)) + (backward if action.backward else forward)
            computed.add(action)
        programs[rank].popleft()
        return True

    def post(kind, pair, user, moment):
        posted[kind][pair].append((user, moment))
        while posted["send"][pair] and posted["receive"][pair]:
            (sent, sent_at), (expected, asked_at) = posted["send"][pair].popleft(), posted["receive"][pair].popleft()
            assert sent == expected
            met[sent] = max(sent_at, asked_at) + transfer

    def run_queue(rank):
        if not queues[rank]:
            return False
        exchange, moment = queues[rank][0]
        if active[rank] is not exchange:
            active[rank], start = exchange, max(moment, queue_clocks[rank])
            for user in exchange.sends:
                post("send", (rank, user.stage % ranks), user, start)
            for user in exchange.receives:
                post("receive", (peer_of_receive(user, ranks), rank), user, start)
            return True
        if not all(user in met for user in exchange.sends + exchange.receives):
            return False
        queue_clocks[rank] = max(met[user] for user in exchange.sends + exchange.receives)
        arrived.update(dict.fromkeys(exchange.receives, queue_clocks[rank]))
        queues[rank].popleft()
        return True

    while any([run_host(rank) | run_queue(rank) for rank in range(ranks)]):  # noqa: C419 (every rank takes its turn)
        pass
    if any(programs) or any(queues):
        raise TimeoutError("deadlock")
    return clocks


def passes(actions):
    return [action for action in actions if isinstance(action, Compute)]


def assert_completes_with_each_pass_once(ranks, virtual, micro_batches, training, *times):
    schedule = build_schedule(ranks, virtual, micro_batches, training)
    for host_blocks in (False, True):
        simulate(schedule, ranks * virtual, host_blocks, *times)
    wanted = itertools.product(range(ranks * virtual), range(micro_batches), [False, True][: 1 + training])
    assert sorted(action for actions in schedule for action in passes(actions)) == sorted(wanted)
    # The last micro-batch's backward pass is what starts a stage's reduction.
    for actions, stage in itertools.product(schedule, range(ranks * virtual)):
        order = [action.micro_batch for action in passes(actions) if action.stage == stage and action.backward]
        assert order == sorted(order)


@pytest.mark.parametrize(("ranks", "virtual"), [(1, 1), *itertools.product([2, 3, 4, 5, 12], [1, 2, 3])])
def test_every_schedule_completes_with_each_pass_once(ranks, virtual):
    for micro_batches, training in itertools.product(range(1, 3 * ranks + 3), [True, False]):
        assert_completes_with_each_pass_once(ranks, virtual, micro_batches, training)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.integers(2, 16), st.integers(1, 5), st.integers(1, 80), st.booleans(), st.tuples(*[st.integers(1, 9)] * 3))
def test_a_random_schedule_completes_at_any_speeds(ranks, virtual, micro_batches, training, times):
    assert_completes_with_each_pass_once(ranks, virtual, micro_batches, training, *times)


@pytest.mark.parametrize(("ranks", "virtual"), [*itertools.product([2, 3, 4, 12], [1, 2, 4])])
def test_idle_time_is_the_textbook_bubble(ranks, virtual):
    counts = range(1, 2 * ranks + 2) if virtual == 1 else (ranks, 2 * ranks, 5 * ranks)
    for micro_batches in counts:
        end = max(simulate(build_schedule(ranks, virtual, micro_batches), ranks * virtual, host_blocks=False))
        busy = 3 * virtual * micro_batches
        assert Fraction(end - busy, busy) == Fraction(ranks - 1, virtual * micro_batches)


def test_the_simulation_finds_a_deadlock():
    """Both ranks send before they receive, which gloo's buffering would hide."""
    first, second, back = Compute(1, 0), Compute(1, 1), Compute(0, 0, True)
    schedule = [
        [Compute(0, 0), Exchange((first,), ()), Compute(0, 1), Exchange((second,), ()), Exchange((), (back,))],
        [Exchange((), (first,)), first, Compute(1, 0, True), Exchange((back,), ()), Exchange((), (second,))],
    ]
    with pytest.raises(TimeoutError):
        simulate(schedule, 2, host_blocks=False)


@pytest.mark.parametrize(("virtual", "most"), [(1, 4), (2, 11)])
def test_live_activations_do_not_grow_with_the_micro_batches(virtual, most):
    first_rank = passes(build_schedule(4, virtual, 64)[0])
    assert max(itertools.accumulate(-1 if action.backward else 1 for action in first_rank)) == most


@pytest.mark.parametrize(("ranks", "virtual"), [(2, 2), (4, 2), (12, 3)])
def test_interleaved_transfers_hide_behind_compute(ranks, virtual):
    """Slow links lengthen the pipeline's start and end, but add nothing for each further micro-batch."""

    def end(micro_batches):
        return max(simulate(build_schedule(ranks, virtual, micro_batches), ranks * virtual, False, 20, 40, transfer=2))

    assert end(8 * ranks) - end(4 * ranks) == 4 * ranks * virtual * 60
