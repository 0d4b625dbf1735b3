"""A job whose rank dies, freezes or is stuck ends with one message on each node, and slow work does not end it."""

import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.parallel.group import Group
from megatron_ernie.training.launch.provision import Provision
from megatron_ernie.training.step.trainer import Trainer
from tests.support.command import Command, open_store, run_command
from tests.support.training import assert_close_runs

SECONDS = 3
TIMEOUT = f"run.timeout_minutes={SECONDS / 60}"


def in_step_4(victim, action, rank):
    step = Trainer.step

    def act_and_step(trainer, batch, number):
        if (rank, number) == (victim, 4):
            action()
        return step(trainer, batch, number)

    Trainer.step = act_and_step


def send_self(number):
    os.kill(os.getpid(), number)


def assert_ends_with(command, pattern, speakers, lost=None):
    """All ranks but the `lost` one fail, and only the `speakers` say anything."""
    others = [rank for rank in range(len(command.processes)) if rank != lost]
    assert command.wait(others, timeout=120) == [1] * len(others), command.errors()
    for rank, text in enumerate(command.errors()):
        assert re.fullmatch(f"error: {pattern}.*\n" if rank in speakers else "", text), command.errors()


@pytest.mark.parametrize(("victim", "speakers"), [(2, {0, 3}), (0, {1, 2})])
def test_a_dead_rank_is_named_once_on_each_node_and_fewer_ranks_go_on(job, victim, speakers):
    arguments, store = ("train", job.file, "checkpoint.every=2", "parallel.pp=2"), open_store()
    before = partial(in_step_4, victim, partial(send_self, signal.SIGKILL))
    with Command(*arguments, ranks=4, per_node=2, store=store, before=before) as command:
        assert_ends_with(command, rf"rank {victim} on \S+ is gone; rank \d lost its connection in a", speakers, victim)
    run_command(*arguments, ranks=2, store=store)
    assert_close_runs(Path("run"), job.train("run.dir=unbroken"))


def freeze_in_provision(victim, rank):
    if rank == victim:
        Provision.text = lambda _: send_self(signal.SIGSTOP)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_is_named_while_the_others_wait_outside_a_step(job, victim):
    with Command("train", job.file, TIMEOUT, ranks=2, before=partial(freeze_in_provision, victim)) as command:
        waiting = f"rank {1 - victim} waits in a (gather|broadcast) among all ranks"
        pattern = rf"rank {victim} on \S+ has been frozen or cut off for {TIMEOUT}; {waiting}"
        assert_ends_with(command, pattern, {1 - victim}, victim)


def hang_before_gathering(victim, rank):
    def hang():
        Group.all_gather = lambda *_, **__: time.sleep(600)

    in_step_4(victim, hang, rank)


def test_the_rank_that_does_not_arrive_is_named_and_not_those_that_it_holds_up(job):
    layout = "parallel={tp: 2, pp: 2}"
    with Command("train", job.file, TIMEOUT, layout, ranks=4, before=partial(hang_before_gathering, 3)) as command:
        operation = "(an all-gather of the group 'tp', where rank 2|a transfer of the group 'pp', where rank 1) waits"
        assert_ends_with(
            command, rf"rank 3 on \S+ has not arrived for {TIMEOUT} at {operation}. It is in megatron_", {0}
        )


def test_ranks_whose_torchrun_is_killed_end_and_free_the_run_folder(job):
    with Command("train", job.file, "train.steps=100000", ranks=2) as command:
        while not Path("run/metrics.jsonl").exists():
            assert command.wait(timeout=0.05) == [None, None]
        del command.store
        assert command.wait() == [1, 1]
        assert "".join(command.errors()).count("error: rank 0 has lost contact with the torchrun on 127.0.0.1") == 1
    job.train("train.steps=100000", "train.stop_at=1")


def slowly(function):
    def slow(*args, **options):
        time.sleep(1.6 * SECONDS)
        return function(*args, **options)

    return slow


def compile_slowly():
    torch.compile(lambda x: x + 1, backend=slowly(lambda graph, _: graph))(torch.ones(1))


def slow_down(rank):
    in_step_4(1, compile_slowly, rank)
    if rank == 0:
        Provision._text, Saver._complete = slowly(Provision._text), slowly(Saver._complete)


def test_training_a_tokenizer_compiling_and_saving_may_take_longer_than_the_timeout(job):
    run_command("train", job.file, TIMEOUT, ranks=2, before=slow_down)
    assert_close_runs(Path("run"), job.train("run.dir=alone"))
