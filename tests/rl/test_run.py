import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import megatron_ernie
from megatron_ernie.analysis.report.history import History
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.rl import run
from megatron_ernie.rl.buffer import Buffer
from megatron_ernie.rl.learner import Learner
from megatron_ernie.rl.settings import RLConfig
from megatron_ernie.rl.tasks import Tasks
from megatron_ernie.training.settings import Config
from tests.support.command import Command
from tests.support.training import assert_same_run, read_checkpoint, read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"


def progress_of(folder):
    return json.loads((max((folder / "checkpoints").glob("step-*")) / "queries.json").read_text())


def test_a_synchronous_run_resumes_to_the_bit_with_what_it_knew_of_each_query(rl_job):
    common = "rl.hints={share: 0.5, decay: 4}", "rl.wpsm={accuracy: 0.4, entropy: 9}", "data.valid=tasks.jsonl"
    rl_job.train(*common, "train.stop_at=2")
    resumed, unbroken = rl_job.train(*common), rl_job.train(*common, "run.dir=unbroken")
    assert_same_run(resumed, unbroken)
    assert progress_of(resumed) == progress_of(unbroken)
    assert len(progress_of(resumed)["pass_rates"]) == 6
    lines = read_metrics(resumed)
    assert ["valid/accuracy" in line for line in lines] == [True, False, False, True]
    assert lines[0]["hint_tokens"] > lines[-1]["hint_tokens"]
    assert History(resumed).config.rl.group == 4
    assert megatron_ernie.load(resumed).generate("1+1=?", max_tokens=2).token_ids


@pytest.mark.parametrize("kind", ["u-rb", "april"])
def test_a_run_that_dies_goes_on_with_its_buffers_order(rl_job, monkeypatch, kind):
    take, taken = Buffer.take, []

    def take_or_die(buffer):
        if len(taken) == 3:
            taken.append("dies")
            raise KeyboardInterrupt
        groups = take(buffer)
        taken.append([group.number for group in groups])
        return groups

    monkeypatch.setattr(Buffer, "take", take_or_die)
    common = "rl.in_flight=3", f"rl.buffer={kind}", "checkpoint.every=2", "rl.samplers=[cpu, cpu]"
    with pytest.raises(KeyboardInterrupt):
        rl_job.train(*common)
    assert sorted(progress_of(Path("run"))["waiting"] + taken[0] + taken[1]) == list(range(12))
    folder = rl_job.train(*common)
    assert [line["step"] for line in read_metrics(folder)] == [1, 2, 3, 4]
    trained = [number for step in taken[:2] + taken[4:] for number in step]
    assert sorted(trained + progress_of(folder)["waiting"]) == list(range(18))
    assert kind == "april" or trained == list(range(12))


SIGNALLING = """
import os, signal
from pathlib import Path
from mine import parity

def reward(response, task):
    if Path("armed").exists() and Path("run/metrics.jsonl").stat().st_size:
        pids, _ = Path("armed").read_text().split(), os.remove("armed")
        for pid in [*pids, 0]:  # As Slurm signals every process of a job.
            os.kill(int(pid), signal.SIGTERM)
    return parity(response, task)
"""


def test_a_signal_to_the_trainer_and_its_rewards_saves_a_step_of_the_unbroken_run(rl_job, capsys):
    Path("signalling.py").write_text(SIGNALLING)
    common = "rl.reward=signalling.py:reward", "rl.environment=mine.py:echo", "rl.turn_end=e", "train.steps=3"
    Path("armed").write_text(str(os.getpid()))
    rl_job.train(*common)
    assert "Stopped by SIGTERM after step 2, which is saved." in capsys.readouterr().out
    assert_same_run(rl_job.train(*common), rl_job.train(*common, "run.dir=unbroken"))


@pytest.mark.large
def test_a_signal_stops_two_ranks_without_a_word_on_stderr(rl_job):
    Path("signalling.py").write_text(SIGNALLING)
    with Command("rl", rl_job.file, "rl.reward=signalling.py:reward", ranks=2) as command:
        Path("armed").write_text(" ".join(str(process.pid) for process in command.processes))
        assert command.wait() == [0, 0]
        assert not "".join(command.errors()).replace("what a reward prints does no harm\n", "")
    assert progress_of(Path("run"))["started"] == 6


def test_a_reward_that_breaks_loses_no_step(rl_job):
    Path("frail.py").write_text(
        "import os\nfrom mine import parity\ndef reward(*call):\n"
        "    return parity(*call) / (os.path.exists('mended') or not os.path.getsize('run/metrics.jsonl'))\n"
    )
    common = "rl.reward=frail.py:reward", "train.steps=2"
    with pytest.raises(UserError, match=r"rl\.max_failures=8.*No step is lost"):
        rl_job.train(*common)
    assert progress_of(Path("run"))["started"] == 3
    Path("mended").touch()
    assert_same_run(rl_job.train(*common), rl_job.train(*common, "run.dir=unbroken"))


def test_a_reward_that_breaks_in_validation_loses_no_step(rl_job):
    Path("frail.py").write_text(
        "import os\nfrom mine import parity\ndef reward(response, task):\n"
        "    return parity(response, task) / (task['answer'] != 'valid' or not os.path.getsize('run/metrics.jsonl'))\n"
    )
    Path("valid.jsonl").write_text('{"prompt": "1+1=?", "answer": "valid"}\n')
    with pytest.raises(UserError, match="No step is lost"):
        rl_job.train("rl.reward=frail.py:reward", "data.valid=valid.jsonl", "train.steps=2")
    assert Path("run/checkpoints/step-0000002").is_dir()


def spoil_updates(monkeypatch, numbers):
    accumulate, count = Learner.accumulate, iter(range(1, 99))

    def spoiled(learner, update):
        if next(count) in numbers:
            update.batch.advantages.fill_(math.nan)
        return accumulate(learner, update)

    monkeypatch.setattr(Learner, "accumulate", spoiled)


def test_a_step_that_is_not_finite_is_as_one_that_was_passed_over(rl_job, monkeypatch):
    common = "rl.updates=2", "train.steps=2", "data.valid=tasks.jsonl"
    passed_over = rl_job.train(*common, "train.skip_steps=1", "run.dir=passed")
    spoil_updates(monkeypatch, {1, 2})
    first, second = read_metrics(spoiled := rl_job.train(*common))
    assert (first["skipped"], "valid/accuracy" in first, "skipped" in second) == (1, True, False)
    assert_same_run(spoiled, passed_over)


def test_one_update_that_is_not_finite_does_not_cost_the_others(rl_job, monkeypatch, caplog):
    spoil_updates(monkeypatch, {1})
    (line,) = read_metrics(folder := rl_job.train("rl.updates=2", "train.steps=1", "train.global_batch=6"))
    assert 0 < line["grad_norm"] < math.inf
    assert "step 1 takes 1 of its 2 updates" in caplog.text
    assert all(torch.isfinite(tensor).all() for tensor in read_checkpoint(folder).values())


@pytest.mark.large
def test_a_killed_command_resumes(rl_job):
    overrides = "train.steps=60", "checkpoint.every=3"
    with subprocess.Popen([sys.executable, "-m", "megatron_ernie", "rl", rl_job.file, *overrides]) as process:
        while process.poll() is None and not any(Path("run/checkpoints").glob("step-*")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_same_run(rl_job.train(*overrides), rl_job.train(*overrides, "run.dir=unbroken"))


def test_the_example_trains_its_first_model_and_then_goes_on_from_it(tmp_path):
    overrides = (
        f"run.dir={tmp_path}",
        "sft={steps: 2, warmup_steps: 1}",
        "train={steps: 2, seq_len: 48, global_batch: 2, valid_sequences: 2}",
    )
    run.train(read_config(RLConfig, EXAMPLES / "tiny-rl.yaml", [*overrides, "logging.tensorboard=false"]))
    assert read_metrics(tmp_path / "sft")[-1]["lr"] == 0
    assert {"reward", "entropy", "valid/accuracy", "loss", "loss/text", "grad_norm"} <= read_metrics(tmp_path)[1].keys()


def test_the_example_for_an_imported_model_runs(rl_job, text_model):
    overrides = f"model.init_from={text_model}", "data={train: tasks.jsonl, valid_fraction: 0.5}", "rl.max_tokens=4"
    sizes = "train={steps: 1, seq_len: 32, global_batch: 2}", "logging.tensorboard=false"
    run.train(config := read_config(RLConfig, EXAMPLES / "gsm8k-rl.yaml", [*overrides, *sizes]))
    assert "valid/accuracy" in read_metrics(config.run.dir)[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl.reward=fuzzy", "rl.reward=fuzzy is unknown. Use match, exact"),
        ("rl.reward=mine.py:absent", "cannot be loaded.*mine.py has no function absent"),
        ("rl.environment=absent:reply", "cannot be loaded.*No module named 'absent'"),
        ("train.seq_len=4", "tasks.jsonl, line 1: the prompt has 6 tokens.*train.seq_len"),
        ("rl.updates=4", "rl.updates=4 is more than"),
        ("rl.samplers=[cuda:99]", "rl.samplers names cuda:99"),
        ("rl.cache_tokens=39", "rl.cache_tokens=39 cannot hold a sequence"),
        ("rl={environment: calculator, turn_end: x}", "the calculator answers only </calc>"),
        ("elastic.enabled=true", "elastic.enabled has no meaning in ernie rl"),
        ("data.train=notes.txt", "notes.txt holds no tasks"),
    ],
)
def test_a_mistake_is_named(rl_job, override, message):
    Path("notes.txt").write_text("Some text.")
    with pytest.raises(UserError, match=message):
        rl_job.train("rl.reward=match", override)


def test_a_flipped_byte_in_the_queries_costs_only_its_checkpoint(rl_job, caplog):
    common = "checkpoint.every=1", "train.steps=3"
    file = rl_job.train(*common, "train.stop_at=2") / "checkpoints/step-0000002/queries.json"
    file.write_text(file.read_text().replace('"started":6', '"started":7'))
    assert_same_run(rl_job.train(*common), rl_job.train(*common, "run.dir=unbroken"))
    assert "queries.json fails its checksum" in caplog.text


def test_a_damaged_task_is_named_and_skipped_up_to_the_share(rl_job, caplog):
    clean = Tasks(rl_job.config().data)
    rl_job.tasks.write_text(rl_job.tasks.read_text() + '{"prompt": "7+1=?"}\n')
    with pytest.raises(UserError, match=r"1 of 7 records .* tasks\.jsonl, line 7 has no key 'answer'"):
        Tasks(rl_job.config().data)
    assert Tasks(rl_job.config("data.max_damaged=0.2").data).train == clean.train
    assert "tasks.jsonl, line 7" in caplog.text


def test_ernie_train_refuses_a_config_for_rl(rl_job):
    with pytest.raises(UserError, match="Run it with: ernie rl"):
        read_config(Config, rl_job.file)


def test_rewards_that_fail_in_validation_are_counted_there_alone(rl_job):
    Path("picky.py").write_text("def reward(response, task):\n    return 1 / task.get('divisor', 1)\n")
    lines = [{"prompt": "1+1=?", "answer": "2", "divisor": divisor} for divisor in (0, 1)]
    Path("valid.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    folder = rl_job.train("rl.reward=picky.py:reward", "data.valid=valid.jsonl", "rl.valid_samples=3", "train.steps=2")
    assert [(line["failures"], line["valid/failures"]) for line in read_metrics(folder)] == [(0, 3), (0, 3)]
