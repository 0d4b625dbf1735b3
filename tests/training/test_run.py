"""`ernie train` on one rank: what it writes, how it resumes, and that it never costs anyone a run."""

import errno
import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ernie.checkpoint import saver
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.training.launch import launch
from megatron_ernie.training.settings import Config
from tests.support.damage import contents
from tests.support.training import assert_same_run, read_checkpoint, read_metrics


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_run_leaves_its_config_metrics_and_newest_checkpoints(job):
    overrides = ["logging.tensorboard=true", "checkpoint.every=1", "checkpoint.keep=2", "logging.profile_steps=[2,3]"]
    folder = job.train(*overrides)
    lines = read_metrics(folder, timings=True)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["tokens"] for line in lines] == [step * 6 * 24 for step in range(1, 7)]
    assert [line["step"] for line in lines if "valid/loss/text" in line] == [2, 4, 6]
    assert all(line["loss"] == pytest.approx(line["loss/text"] + 0.3 * line["loss/mtp"]) for line in lines)
    assert all(line["grad_norm"] > 0 and line["lr"] > 0 and line["tokens_per_s"] > 0 for line in lines)
    assert read_config(Config, folder / "config.yaml").flat() == job.config(*overrides).flat()
    assert checkpoints(folder) == ["step-0000005", "step-0000006"]

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in lines])
    (trace,) = (folder / "profile").iterdir()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert names & {f"step {step}" for step in range(1, 7)} == {"step 2", "step 3"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(job, precision):
    """It takes more than an epoch, so the shuffle and the tokenizer's dropout both change on the way."""
    common = f"train.precision={precision}", "train.seq_len=200", "train.global_batch=16", "train.micro_batch=7"
    unbroken = job.train("run.dir=unbroken", *common)
    for stop in ("train.stop_at=1", "train.stop_at=3", "train.stop_at=null"):
        resumed = job.train(stop, *common)
    assert_same_run(resumed, unbroken)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_run_on_a_gpu_stops_resumes_and_follows_the_cpus(job, precision):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    job.train("run.device=cuda", f"train.precision={precision}", "train.stop_at=3")
    on_gpu = read_metrics(job.train("run.device=cuda", f"train.precision={precision}"))
    on_cpu = read_metrics(job.train("run.dir=cpu"))
    assert [line["loss"] for line in on_gpu] == pytest.approx([line["loss"] for line in on_cpu], rel=0.01)


def test_steps_after_the_last_whole_checkpoint_are_taken_again(job):
    unbroken = job.train("run.dir=unbroken")
    folder = job.train("checkpoint.every=2", "train.stop_at=4")
    (folder / "checkpoints" / "step-0000004").rename(folder / "checkpoints" / ".step-0000004.draft")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert_same_run(job.train(), unbroken)
    assert checkpoints(folder) == ["step-0000002", "step-0000006"]


def test_a_run_whose_checkpoints_are_gone_is_not_started_over(job):
    folder = job.train()
    (folder / "checkpoints").rename("elsewhere")
    with pytest.raises(UserError, match="no whole checkpoint left"):
        job.train()
    assert len(read_metrics(folder)) == 6


def test_pruning_spares_an_archive_behind_a_link_and_a_damaged_checkpoint(job):
    root = job.train("checkpoint.every=2", "train.stop_at=4") / "checkpoints"
    (root / "step-0000002").rename("archive")
    (root / "step-0000002").symlink_to(Path("archive").absolute())
    (root / "step-0000004" / "checkpoint.json").unlink()
    archived = contents(Path("archive"))
    damaged, newest = checkpoints(job.train("checkpoint.every=2", "checkpoint.keep=1"))
    assert contents(Path("archive")) == archived
    assert (damaged[:20], newest) == ("damaged-step-0000004", "step-0000006")


def test_a_failed_save_leaves_the_checkpoint_before_it(job, monkeypatch):
    folder = job.train("train.stop_at=2", "checkpoint.keep=1")
    with monkeypatch.context() as patch:
        patch.setattr(saver, "write_index", fill_the_disk)
        with pytest.raises(UserError, match="step-0000004 could not be written"):
            job.train("train.stop_at=4", "checkpoint.keep=1")
    assert_same_run(job.train("checkpoint.keep=1"), job.train("run.dir=unbroken"))
    assert checkpoints(folder) == ["step-0000006"]


def test_no_saving_thread_outlives_the_run(job):
    """One that is still freeing its tensors as the interpreter exits aborts the process."""
    write = saver.Saver._try_write
    before = set(threading.enumerate())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver.Saver, "_try_write", lambda *args: (write(*args), time.sleep(0.5)))
        job.train("train.steps=1")
    assert set(threading.enumerate()) <= before


def test_a_finished_run_is_left_alone_and_can_be_extended(job, capsys):
    folder = job.train()
    before = contents(folder)
    job.train()
    job.train("train.steps=2")
    assert "nothing to train" in capsys.readouterr().out
    assert contents(folder) == before
    assert len(read_metrics(job.train("train.steps=8"))) == 8


@pytest.mark.parametrize(
    "change", ["model.layers=3", "run.seed=9", "optimizer.lr=0.5", "tokenizers.text.vocab_size=280", "train.seq_len=8"]
)
def test_another_run_is_refused_the_folder(job, change):
    folder = job.train("train.stop_at=2")
    before = contents(folder)
    with pytest.raises(UserError, match=f"holds a run with {change.split('=')[0]}="):
        job.train(change)
    assert contents(folder) == before


def test_data_may_move_but_not_change(job):
    folder = job.train("train.stop_at=2")
    shutil.copy(job.corpus, "moved.jsonl")
    job.train("data.train=moved.jsonl", "train.stop_at=3")
    before = contents(folder)
    job.corpus.write_text(job.corpus.read_text().replace("the", "a"))
    with pytest.raises(UserError, match=r"data\.train is not what the run"):
        job.train()
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_folder_of_other_files_is_not_touched(job, name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"version": 1}')
    with pytest.raises(UserError, match="mine holds files that are not a run"):
        job.train("run.dir=mine")
    assert [path.read_text() for path in Path("mine").iterdir()] == ['{"version": 1}']


def test_two_jobs_cannot_share_a_folder(job):
    folder = job.train("train.stop_at=1")
    with FileLock(folder / ".run.lock"), pytest.raises(UserError, match="another job is training"):
        job.train()


def test_a_job_that_another_overtakes_before_it_has_the_lock_takes_no_step_twice(job, monkeypatch):
    claim = launch.claim_folder

    def claim_late(*arguments):
        monkeypatch.setattr(launch, "claim_folder", claim)
        job.train("train.stop_at=2")
        return claim(*arguments)

    monkeypatch.setattr(launch, "claim_folder", claim_late)
    with pytest.raises(UserError, match=r"another job saved .*step-0000002"):
        job.train()
    assert [line["step"] for line in read_metrics(job.train())] == [1, 2, 3, 4, 5, 6]


def test_a_launch_that_failed_before_training_does_not_bind_the_folder(job):
    Path("bad.jsonl").write_text(job.corpus.read_text() + "{oops\n")
    with pytest.raises(UserError, match=r"bad\.jsonl, line"):
        job.train("data.train=bad.jsonl")
    assert len(read_metrics(job.train("model.layers=2"))) == 6


def test_a_fork_goes_on_from_its_parent_and_leaves_it_alone(job):
    parent = job.train("run.dir=parent", "checkpoint.every=3")
    before = contents(parent)
    fork = job.train("run.resume_from=parent/checkpoints/step-0000003")
    assert read_metrics(fork) == read_metrics(parent)[3:]
    other = job.train("run.dir=other", "run.resume_from=parent", "train.steps=7", "optimizer.lr=1e-5")
    assert [line["step"] for line in read_metrics(other)] == [7]
    assert contents(parent) == before
    with pytest.raises(UserError, match=r"model\.layers=2, but the checkpoint"):
        job.train("run.dir=third", "run.resume_from=parent", "model.layers=2")
    with pytest.raises(UserError, match=r"run\.resume_from=nowhere is neither"):
        job.train("run.dir=third", "run.resume_from=nowhere")
    with pytest.raises(UserError, match="is at step 6, and this run ends at step 6"):
        job.train("run.dir=third", "run.resume_from=parent")


def test_a_fork_that_never_saved_keeps_no_metrics_of_its_first_try(job):
    job.train("run.dir=parent", "train.stop_at=2")
    with pytest.raises(UserError, match="could not be written"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver, "write_index", fill_the_disk)
        job.train("run.resume_from=parent", "train.stop_at=3")
    job.train("run.dir=parent", "train.stop_at=4")
    assert [line["step"] for line in read_metrics(job.train("run.resume_from=parent"))] == [5, 6]


def test_a_diverged_step_is_not_saved(job):
    with pytest.raises(UserError, match="diverged at step"):
        job.train("optimizer.lr=1e30", "checkpoint.every=1", "checkpoint.keep=1", "train.steps=20")
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(Path("run")).values())
    with pytest.raises(UserError, match="is not finite, so step-0000001 is not saved"):
        job.train("run.dir=other", "optimizer.lr=1e40", "train.steps=1")


def test_a_named_tokenizer_is_kept_with_the_run(job):
    first = job.train("run.dir=first")
    second = job.train("tokenizers.text=first/tokenizers/text", "train.stop_at=3")
    shutil.move(first, "gone")
    job.train("tokenizers.text=first/tokenizers/text")
    assert_same_run(second, Path("gone"))


@pytest.mark.parametrize("place", ["named/tokenizers/text", "run/tokenizers/text"])
def test_a_replaced_tokenizer_is_refused_by_name(job, place):
    job.train("run.dir=named", "train.stop_at=1")
    other = job.train("run.dir=other", "train.stop_at=1", "tokenizers.text.vocab_size=290")
    job.train("tokenizers.text=named/tokenizers/text", "train.stop_at=1")
    shutil.copytree(other / "tokenizers" / "text", place, dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"{place} is no longer the text tokenizer that the run in run trained with"):
        job.train("tokenizers.text=named/tokenizers/text")
    shutil.rmtree(place)
    assert len(read_metrics(job.train("tokenizers.text=named/tokenizers/text", "train.stop_at=2"))) == 2


def test_weights_and_biases_gets_the_metrics_only_when_asked(job, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logged, init = [], wandb.init

    def init_and_listen(**settings):
        run = init(**settings)
        run.log = lambda metrics, step: logged.append((step, metrics["loss"]))
        return run

    monkeypatch.setattr(wandb, "init", init_and_listen)
    job.train("train.stop_at=4")
    folder = job.train("logging.wandb_project=test")
    assert logged == [(line["step"], line["loss"]) for line in read_metrics(folder)[4:]]
