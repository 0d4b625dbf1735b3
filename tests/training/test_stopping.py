"""A job that is asked to stop, or whose data fails, saves the step that it is at on all ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.ranks import run_ranks
from megatron_ernie.data.streaming.stream import Stream
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World
from megatron_ernie.training.fitting.checkpoints import FitCheckpoints
from megatron_ernie.training.step.trainer import Trainer
from tests.support.training import assert_same_run, read_metrics, train_on_rank, train_on_ranks

SLURM = Path(__file__).parents[2] / "examples" / "slurm.sbatch"


def saved_steps(folder="run"):
    return [int(path.name[5:]) for path in sorted(Path(folder, "checkpoints").glob("step-*"))]


def signal_in_step_three(world, config, number):
    """Only the last rank gets it."""
    step = Trainer.step

    def signalled_step(trainer, batch, count):
        if count == 3 and world.rank == world.size - 1:
            signal.raise_signal(number)
        return step(trainer, batch, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", signalled_step)
        return train_on_rank(world, config)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda each: each.name)
def test_a_signal_saves_the_step_that_it_falls_in(job, capsys, number):
    handler = signal.getsignal(number)
    assert signal_in_step_three(World(), job.config(), number) is None
    assert f"Stopped by {number.name} after step 3, which is saved." in capsys.readouterr().out
    assert (saved_steps(), signal.getsignal(number)) == ([3], handler)
    assert_same_run(job.train(), job.train("run.dir=unbroken"))


def test_a_signal_to_one_rank_stops_all_at_the_same_step_while_a_save_is_under_way(job):
    common = "parallel.pp=2", "checkpoint.every=2"
    assert run_ranks(4, signal_in_step_three, job.config(*common), signal.SIGTERM) == [None] * 4
    assert saved_steps() == [2, 3]
    assert_same_run(train_on_ranks(job, 4, *common), train_on_ranks(job, 4, *common, "run.dir=unbroken"))


def test_launches_that_run_out_of_time_after_each_step_add_up_to_the_unbroken_run(job, capsys):
    """Through the vision tokenizer's two phases, the codec and the model."""
    job.add_media()
    for _ in range(2 + 1 + 2 + 2):
        job.train("train.steps=2", "train.stop_after_minutes=1e-9")
    assert capsys.readouterr().out.count("Stopped by train.stop_after_minutes") == 7
    assert_same_run(Path("run"), job.train("train.steps=2", "run.dir=unbroken"))


def test_a_signal_in_a_tokenizers_last_save_is_not_forgotten(job, monkeypatch):
    save = FitCheckpoints.save
    monkeypatch.setattr(FitCheckpoints, "save", lambda *args: (signal.raise_signal(signal.SIGTERM), save(*args)))
    assert [path.name for path in (job.add_media().train() / "fitting").glob("*/*")] == ["images"]


def lose_the_data_in_step_four(world, config):
    """In the second replica alone."""
    batch = Stream.batch

    def batch_or_fail(stream, samples, **settings):
        if 19 in samples:
            raise UserError("no service answers.")
        return batch(stream, samples, **settings)

    Stream.batch = batch_or_fail
    return train_on_rank(world, config)


def test_data_that_fails_on_one_rank_costs_no_step(job):
    messages = run_ranks(4, lose_the_data_in_step_four, job.config("parallel.tp=2"))
    assert messages == ["on rank 2, no service answers. No step is lost."] * 4
    assert (saved_steps(), len(read_metrics(Path("run")))) == ([3], 3)


def start_and_wait_for_steps(command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **pipes)
    metrics = Path("run/metrics.jsonl")
    while not (metrics.exists() and metrics.stat().st_size):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    return process


def test_slurms_warning_saves_and_ends_the_example_script_with_success(job):
    """Stand-ins for Slurm's commands start torchrun on loopback."""
    launcher = f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    scripts = {"scontrol": "echo localhost", "srun": 'shift 2; exec "$@"', "torchrun": f'shift 4; exec {launcher} "$@"'}
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    slurm = {f"SLURM_{name}": "1" for name in ("JOB_NODELIST", "CPUS_ON_NODE", "JOB_NUM_NODES")}
    path = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", SLURM, job.file, "train.steps=2000", "checkpoint.every=5000"]
    script = start_and_wait_for_steps(command, PATH=path, SLURM_JOB_ID=f"test{os.getpid()}", **slurm)
    script.send_signal(signal.SIGUSR1)
    output = script.communicate(timeout=240)[0]
    assert (script.returncode, "Stopped by SIGUSR1" in output, "Traceback" in output) == (0, True, False), output
    assert saved_steps() == [len(read_metrics(Path("run")))]
