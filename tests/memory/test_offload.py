"""Offload under a byte budget, where allocations fail as they do on a full card."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.memory.meter import Meter
from megatron_ernie.memory.offload import Offload
from megatron_ernie.memory.room import Room, Shortage
from tests.support.memory import WHOLE_BATCHES, assert_same_step, full_batch, take_step, with_memory
from tests.support.training import CPU, assert_same_run, make_trainer, read_metrics, tiny_config

KIB = 1024
LONG = {"seq_len": 512, "global_batch": 1}
SPIKY = {"layers": 4, "dense_layers": 0, "mtp_depth": 0, "experts_per_token": 2, "expert_width": 64}
EVEN, ALL_TO_RANK_0 = [[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 1]]


def chain(x, links):
    """Each link saves one tensor like `x`."""
    for _ in range(links):
        x = x.sin()
    return x.sum()


def test_just_enough_moves_and_what_backward_needs_last_goes_first():
    x, room = torch.rand(256, requires_grad=True), Room(CPU, 20 * KIB + 100)
    offload = Offload(room)
    with room.step(), offload.step(reserve=20 * KIB):
        total = chain(x, 11)
        assert offload.moved == 0
        torch.empty(13 * KIB, dtype=torch.uint8)
        assert offload.moved == 3 * KIB
        away = [kept.tensor is None for kept in sorted(offload.kept, key=lambda kept: kept.turn, reverse=True)]
        assert away == [False, True, True, True] + [False] * 7  # The first is `x`, which this test holds.
        offload.reserve = 2 * KIB
        total.backward()
    assert offload.fetched_ahead == 3 * KIB
    assert not offload.kept
    assert torch.equal(x.grad, torch.autograd.grad(chain(x, 11), x)[0])


def test_the_pass_whose_backward_comes_last_moves_first():
    x, room = torch.rand(256, requires_grad=True), Room(CPU, 10 * KIB + 100)
    offload, totals = Offload(room), []
    with room.step(), offload.step(reserve=10 * KIB):
        for offload.due in (1, 9, 5):
            totals.append(chain(x, 3))
        torch.empty(6 * KIB, dtype=torch.uint8)
    assert [parcel.turn[0] for parcel in offload.parcels] == [9, 9]


def test_views_of_one_storage_move_once_and_come_back_as_they_were():
    def product(x):
        left, right = (2 * x).view(8, 2, 16).unbind(1)
        return (left.T @ right).sum()

    x, room = torch.rand(256, requires_grad=True), Room(CPU, 8 * KIB)
    offload = Offload(room)
    with room.step(), offload.step(reserve=8 * KIB):
        total = product(x)
        torch.empty(7 * KIB + 1, dtype=torch.uint8)
        total.backward()
    assert offload.moved == KIB
    assert torch.equal(x.grad, torch.autograd.grad(product(x), x)[0])


def test_the_host_is_not_filled_without_bound():
    room = Room(CPU, 8 * KIB)
    offload = Offload(room)
    offload.host_limit = 4 * KIB
    with pytest.raises(Shortage), room.step(), offload.step(reserve=8 * KIB):
        chain(torch.rand(256, requires_grad=True), 20)
    assert offload.moved == 4 * KIB


def test_with_room_to_spare_nothing_moves_and_no_op_is_watched():
    config = tiny_config(train=LONG)
    taken = take_step(None, with_memory(config, 2**30), full_batch(config))
    assert (taken.moved, taken.caught) == (0, False)
    assert make_trainer(config).keeper.room is None


@pytest.mark.parametrize(
    ("precision", "settings"), [("fp32", {}), ("fp8", {"fp8_activations": True}), ("bf16", {"recompute": "selective"})]
)
def test_offload_changes_no_bit(precision, settings):
    config = tiny_config(model={"layers": 6}, train=LONG | {"precision": precision})
    batch = full_batch(config)
    expected = take_step(None, with_memory(config, **settings), batch, measure=True)
    lacking = expected.peak // 6
    taken = take_step(None, with_memory(config, expected.peak - lacking, **settings), batch)
    assert_same_step(taken, expected)
    assert 0 < taken.moved < 1.5 * lacking
    assert taken.fetched_ahead > 0


def spike(world, config, **settings):
    """The budget is half as much again as even routing needs."""
    budget = 3 * take_step(world, config, full_batch(config, EVEN), measure=True).peak // 2
    batch = full_batch(config, ALL_TO_RANK_0)
    return take_step(world, with_memory(config, budget, **settings), batch), take_step(world, config, batch)


def spike_unprotected(world, config):
    return spike(world, config, offload=False, expert_rows=WHOLE_BATCHES)


def test_a_step_with_all_tokens_on_one_ranks_experts_fails_without_the_measures_and_completes_with_them():
    config = tiny_config(model=SPIKY, train={"seq_len": 1024, "global_batch": 4}, parallel={"ep": 4})
    with pytest.raises(RuntimeError, match=r"(?s)on rank 0:.*Shortage: the step needed at least"):
        run_ranks(4, spike_unprotected, config)
    results = run_ranks(4, spike, config)
    for rank, (capped, free) in enumerate(results):
        assert_same_step(capped, free)
        assert capped.sent == free.sent
        assert (capped.moved > 0) == (rank == 0)
        assert capped.offloaded_gib == results[0][0].moved / 2**30


def sudden_spike(world, config):
    """The budget leaves even routing so much room that only the experts' counts can warn of the spike."""
    whole = with_memory(config, expert_rows=WHOLE_BATCHES)
    batch = full_batch(config, [[0]])
    free = take_step(world, whole, batch, measure=True)
    budget = int(0.95 * world.share(free.peak))
    even = take_step(world, with_memory(config, budget), full_batch(config, [[expert] for expert in range(8)]))
    return even, take_step(world, with_memory(config, budget, expert_rows=512), batch), free


def test_a_spike_in_a_step_that_had_room_is_caught():
    model = SPIKY | {"layers": 2, "experts_per_token": 1, "expert_width": 512, "shared_experts": 0}
    config = tiny_config(model=model, train={"seq_len": 512, "global_batch": 4}, parallel={"ep": 4})
    for rank, (even, capped, free) in enumerate(run_ranks(4, sudden_spike, config)):
        assert not even.caught
        assert capped.caught == (rank == 0)
        assert_same_step(capped, free, bound=1e-5)


def test_the_meter_agrees_with_pytorchs_own_record_of_allocations():
    config = tiny_config(train=LONG)
    trainer, batch = make_trainer(config), full_batch(config)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        trainer.step(batch, 1)
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    with Meter() as meter:
        trainer.step(batch, 2)
    assert meter.peak == pytest.approx(torch.tensor(changes).cumsum(0).max().item(), rel=0.03)


def test_a_run_goes_on_with_other_memory_settings_and_reports_what_it_moved(job):
    sizes = "train.steps=3", "train.seq_len=256", "train.global_batch=1", "train.valid_sequences=1"
    expected = job.train(*sizes, "run.dir=plain")
    job.train(*sizes, "train.stop_at=2", "memory.recompute=full")
    resumed = job.train(*sizes, f"memory.budget_gib={3.2 / 1024}")
    assert_same_run(resumed, expected)
    assert ["offloaded_gib" in line for line in read_metrics(resumed, timings=True)] == [False, False, True]
    with pytest.raises(UserError, match=r"memory\.fp8_activations"):
        job.train(*sizes, "memory.fp8_activations=true")


def test_a_job_that_cannot_fit_is_told_how_much_it_needs_and_what_to_change(job, monkeypatch):
    sizes = "train.seq_len=2048", "train.global_batch=1", "memory.offload=false", f"memory.budget_gib={4 / 1024}"
    remedy = r"Lower train\.micro_batch.*memory\.offload=true.*memory\.recompute=full"
    with pytest.raises(UserError, match=rf"needs at least \d\d\.\d\d MiB and has 4\.00 MiB.*{remedy}"):
        job.train(*sizes)
    monkeypatch.setattr("megatron_ernie.training.launch.plan.check_memory", lambda *_: None)
    with pytest.raises(UserError, match=rf"rank 0 ran out.* least 4\.\d\d MiB and has 4\.00 MiB.*about \d\d.*{remedy}"):
        job.train(*sizes)
