"""A damaged checkpoint costs only the steps since the one before it, and nothing else ever moves a checkpoint."""

import contextlib
import errno
import shutil
from pathlib import Path

import pytest

import megatron_ernie
from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from tests.support.damage import contents, cut_short, flip, lose, raise_version
from tests.support.job import Job
from tests.support.training import assert_same_run, train_on_rank, train_on_ranks

NEWEST = Path("run/checkpoints/step-0000003")
COMMON = "checkpoint.every=1", "train.steps=4", "train.valid_every=9"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with contextlib.chdir(folder):
        job = Job(folder)
        job.train(*COMMON, "train.stop_at=3")
        job.train(*COMMON, "run.dir=unbroken")
    return folder


@pytest.fixture
def stopped(job, runs):
    """A job whose run has checkpoints of the steps 1 to 3."""
    shutil.copytree(runs / "run", "run")
    return job


def checkpoints():
    return sorted(path.name for path in NEWEST.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip),
        ("__0_0.distcp", cut_short),
        (".metadata", flip),
        ("tensors.json", lose),
        ("checkpoint.json", flip),
        ("tokenizers/text/bpe.json", flip),
    ],
)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_run_ends_as_if_unbroken(stopped, runs, caplog, name, harm):
    harm(NEWEST / name)
    damaged = contents(NEWEST)
    assert_same_run(stopped.train(*COMMON), runs / "unbroken")
    assert f"{NEWEST / name} " in caplog.text
    assert contents(NEWEST.with_name("damaged-step-0000003-1")) == damaged


def test_a_finished_run_takes_its_last_step_again(stopped):
    intact = contents(NEWEST)
    flip(NEWEST / "__0_0.distcp")
    stopped.train(*COMMON, "train.stop_at=3")
    assert contents(NEWEST)[Path("tensors.json")] == intact[Path("tensors.json")]
    assert checkpoints() == ["damaged-step-0000003-1", "step-0000001", "step-0000002", "step-0000003"]


def test_with_no_intact_checkpoint_the_run_is_refused_each_time(stopped):
    for file in NEWEST.parent.glob("*/*.distcp"):
        flip(file)
    for _ in range(2):
        with pytest.raises(UserError, match=r"step-0000001/__0_0\.distcp fails its checksum\. No earlier one is left"):
            stopped.train(*COMMON)
    assert checkpoints() == ["damaged-step-0000002-1", "damaged-step-0000003-1", "step-0000001"]


def fail_to_open(patch, name, code):
    open_file = Path.open

    def open_or_fail(path, *arguments, **options):
        if path.name == name:
            raise OSError(code, errno.errorcode[code])
        return open_file(path, *arguments, **options)

    patch.setattr(Path, "open", open_or_fail)


@pytest.mark.parametrize(
    ("name", "code"), [("__0_0.distcp", errno.EIO), ("checkpoint.json", errno.ESTALE), (".metadata", errno.EACCES)]
)
def test_failing_storage_moves_nothing(stopped, name, code):
    before = contents(Path("run"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=f"{name} cannot be read: E"):
        fail_to_open(patch, name, code)
        stopped.train(*COMMON)
    assert contents(Path("run")) == before


def test_a_newer_checkpoint_moves_nothing(stopped):
    raise_version(NEWEST / "checkpoint.json")
    before = contents(Path("run"))
    with pytest.raises(UserError, match=r"step-0000003/checkpoint\.json was written by a newer"):
        stopped.train(*COMMON)
    assert contents(Path("run")) == before


@pytest.mark.parametrize(("name", "harm"), [("__0_0.distcp", lambda file: flip(file, 0)), ("checkpoint.json", lose)])
def test_readers_neither_move_a_damaged_checkpoint_nor_use_an_older_one(stopped, name, harm):
    harm(NEWEST / name)
    before = contents(Path("run"))
    for read in (
        lambda: megatron_ernie.load("run"),
        lambda: stopped.train(*COMMON, "run.dir=fork", "run.resume_from=run"),
        lambda: stopped.train(*COMMON, "run.dir=tuned", "model.init_from=run"),
    ):
        with pytest.raises(UserError, match=f"damaged: .*step-0000003/{name} "):
            read()
    assert contents(Path("run")) == before


def lose_the_mount_on_rank_1(world, config):
    if world.rank == 1:
        fail_to_open(pytest.MonkeyPatch(), "__1_0.distcp", errno.ENOENT)
    return train_on_rank(world, config)


def test_all_ranks_go_back_for_damage_that_one_meets_but_not_for_one_nodes_fault(job):
    common = *COMMON, "parallel.pp=2"
    shutil.copytree(train_on_ranks(job, 2, *common), "unbroken")
    first, second = run_ranks(2, lose_the_mount_on_rank_1, job.config(*common, "train.steps=5"))
    assert first == second and "rank 1 finds that" in first
    shutil.rmtree(NEWEST.with_name("step-0000004"))
    flip(NEWEST / "__1_0.distcp")
    assert_same_run(train_on_ranks(job, 2, *common), Path("unbroken"))
    assert checkpoints() == ["damaged-step-0000003-1", "step-0000002", "step-0000003", "step-0000004"]
