"""The controller and the buffer, over samplers that follow a script."""

import logging
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.errors import UserError
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.rl.buffer import Buffer
from megatron_ernie.rl.controller import Controller
from megatron_ernie.rl.experience import Response, pack
from megatron_ernie.rl.pools import Call, Sample
from megatron_ernie.rl.processes import LocalWorkers
from megatron_ernie.rl.queries import Progress, Queries
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.stopping import SIGNALS


class Scripted:
    """Writes a character of each turn in each poll. `script` gives a turn's text from all text before it."""

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.turns, self.polls = tokenizer, script, {}, 0

    def submit(self, turns):
        for key, turn in turns.items():
            text = self.script(self.tokenizer.decode(turn.ids))
            ids = self.tokenizer.encode([text])[0].tolist()
            experts = np.full((len(turn.ids) + len(ids) - 1, 1, 1), len(turn.ids))
            sample = Sample(ids, [-1.0] * len(ids), experts, text, text.endswith("</calc>"))
            self.turns[key] = self.polls + len(text), sample

    def poll(self):
        self.polls += 1
        return {key: self.turns.pop(key)[1] for key, (due, _) in list(self.turns.items()) if due <= self.polls}


@pytest.fixture
def parts(rl_job, text_model):
    stored = open_model(text_model)
    with closing(LocalWorkers(1, 30)) as workers:

        def parts(script, *overrides):
            config = rl_job.config("rl.reward=match", *overrides)
            samplers = Scripted(stored.tokenizer, script)
            controller = Controller(config, stored.tokenizer, samplers, workers)
            buffer = Buffer(Queries(Tasks(config.data).train, Reader(stored), config, Progress()), controller)
            return SimpleNamespace(samplers=samplers, workers=workers, controller=controller, buffer=buffer)

        yield parts


def long_tailed(before):
    return " " * 60 * before.startswith("0") + str(int(before[0]) + 1)


def test_u_rb_keeps_the_synchronous_order_in_fewer_passes_and_april_does_not(parts):
    runs = {}
    for name, overrides in {
        "sync": (),
        "u-rb": ["rl.in_flight=4"],
        "april": ["rl.in_flight=4", "rl.buffer=april"],
    }.items():
        run = parts(long_tailed, *overrides)
        runs[name] = [[group.rollouts[0].query.task.prompt for group in run.buffer.take()] for _ in range(8)]
        runs[name, "passes"] = run.samplers.polls
    assert runs["u-rb"] == runs["sync"]
    assert sorted(runs["sync"][0] + runs["sync"][1]) == [f"{n}+1=?" for n in range(6)]
    assert runs["u-rb", "passes"] < runs["sync", "passes"] / 1.5
    assert not any("0+1=?" in step for step in runs["april"])


@pytest.mark.parametrize("number", SIGNALS)
def test_a_call_whose_process_gets_a_signal_is_made_again(parts, capfd, number):
    workers = parts(long_tailed).workers
    workers.submit(0, Call("mine.py:signalled_once", "", {"signal": number}))
    assert workers.poll([0]) == {0: 1}
    assert Path("signalled").exists()
    assert not capfd.readouterr().err


def test_a_killed_controller_takes_a_hanging_reward_and_its_children_with_it(rl_job):
    script = (
        "import os; from megatron_ernie.rl.processes import Call, Process\n"
        "Process(999, os.pipe()[0]).ask(Call('mine.py:spins', '', {'answer': '3'}))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as controller:
        assert controller.stderr.readline() == b"spinning\n"
        controller.kill()
        assert not controller.communicate(timeout=30)[1]  # Returns once all that share the pipe have ended.


def with_tool(before):
    return before.rpartition("<result>")[2][0] if "<result>" in before else f"<calc>{before[:3]}</calc>"


def test_the_calculators_tokens_are_read_but_not_trained(parts):
    run = parts(with_tool, "rl.environment=calculator", "rl.max_tokens=30", "train.seq_len=60")
    rollout = run.buffer.take()[0].rollouts[0]
    asked, answer = rollout.query.task.prompt[:3], rollout.query.task.answer
    assert (rollout.text, rollout.reward) == (f"<calc>{asked}</calc><result>{answer}</result>{answer}", 1)
    batch, decode = pack([Response(rollout, 1.0, False)], 60, 1), run.samplers.tokenizer.decode
    assert decode(batch.targets[batch.weights > 0].tolist()) == f"<calc>{asked}</calc>{answer}"
    assert decode(batch.tokens[batch.real].tolist()).endswith(f"<result>{answer}</result>")
    # The first turn keeps the experts that wrote it, though the second read it again.
    assert batch.experts[batch.real].flatten().tolist() == [6] * 21 + [40] * 19


@pytest.mark.parametrize(("limit", "turns"), [("rl.turns=3", 3), ("rl.max_tokens=28", 2), ("train.seq_len=37", 1)])
def test_a_model_that_never_stops_calling_is_stopped(parts, limit, turns):
    run = parts(lambda _: "<calc>1</calc>", "rl.environment=calculator", "rl.max_tokens=99", "train.seq_len=999", limit)
    assert {rollout.turns for rollout in run.buffer.take()[0].rollouts} == {turns}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("raises", "it raised ZeroDivisionError"),
        ("exits", "its process ended with status 7"),
        ("forgets", "it returned None"),
        ("overflows", "it returned nan"),
        ("speaks", "it returned '1', not a number"),
    ],
)
def test_a_reward_that_fails_is_reported_and_scores_nothing(parts, caplog, function, reason):
    run = parts(long_tailed, f"rl.reward=mine.py:{function}", "train.global_batch=6", "rl.group=2")
    with caplog.at_level(logging.WARNING):
        scored = {group.rollouts[0].query.task.answer: len(group.scored) for group in run.buffer.take()}
    assert scored == dict.fromkeys("12456", 2) | {"3": 0}
    assert f"mine.py:{function} failed on tasks.jsonl, line 3, given '3': {reason}" in caplog.text


def test_a_reward_that_hangs_is_killed_and_too_many_failures_stop_the_run(parts):
    run = parts(long_tailed, "rl.reward=mine.py:parity", "train.global_batch=6", "rl.max_failures=0")
    run.buffer.take()
    (process,) = run.workers.processes
    child, process.seconds, run.controller.reward = process.child, 2, "mine.py:hangs"
    with pytest.raises(UserError, match=r"line 3.*did not return within rl.timeout_seconds=2.*rl.max_failures=0"):
        run.buffer.take()
    assert child.returncode == -9
