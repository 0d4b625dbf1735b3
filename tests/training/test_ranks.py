"""Whole runs on several ranks."""

import errno
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.ranks import run_ranks
from megatron_ernie.checkpoint import saver
from megatron_ernie.training import run
from tests.support.command import torchrun
from tests.support.training import (
    assert_close_runs,
    read_checkpoint,
    read_metrics,
    train_on_rank,
    train_on_ranks,
)

ALL_FIVE = "parallel={tp: 2, pp: 2, vp: 2, cp: 2, ep: 4, ranks_per_node: 2}"


def test_a_run_moves_from_layout_to_layout_with_the_unbroken_runs_losses(job):
    train_on_ranks(job, 16, "train.stop_at=2", ALL_FIVE)
    train_on_ranks(job, 4, "train.stop_at=3", "train.micro_batch=2")
    train_on_ranks(job, 3, "train.stop_at=4")
    train_on_ranks(job, 4, "train.stop_at=5", "parallel={tp: 4, ep: 2}")
    assert_close_runs(job.train(), job.train("run.dir=unbroken"))


def test_resuming_on_the_same_layout_changes_no_bit(job):
    common = "parallel={tp: 2, pp: 2, ep: 2}", "train.precision=fp8"
    train_on_ranks(job, 4, "train.stop_at=3", *common)
    resumed, unbroken = train_on_ranks(job, 4, *common), train_on_ranks(job, 4, "run.dir=unbroken", *common)
    assert read_metrics(resumed) == read_metrics(unbroken)
    torch.testing.assert_close(read_checkpoint(resumed), read_checkpoint(unbroken), rtol=0, atol=0)


def test_each_node_may_have_its_own_cache_and_copy_of_the_data(job):
    shutil.copy(job.corpus, "copy.jsonl")
    configs = [job.config("data.cache_dir=first"), job.config("data.cache_dir=second", "data.train=copy.jsonl")]
    assert run_ranks(2, train_on_rank, configs) == [None, None]
    assert_close_runs(Path("run"), job.train("run.dir=alone"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.5", "on rank 1, the ranks disagree on optimizer.lr: it is 0.5 here and 0.001 on rank 0"),
        ("parallel.pp=2", "the ranks disagree on parallel.pp"),
        ("data.train=other.jsonl", "the ranks disagree on the content of data.train"),
        ("data.train=missing.jsonl", "on rank 1, data.train: missing.jsonl does not exist"),
    ],
)
def test_ranks_that_disagree_all_stop_with_the_reason(job, override, message):
    Path("other.jsonl").write_text(job.corpus.read_text().replace("the", "a"))
    first, second = run_ranks(2, train_on_rank, [job.config(), job.config(override)], timeout=60)
    assert first == second
    assert message in first


def train_on_uneven_nodes(world, config):
    os.environ["LOCAL_WORLD_SIZE"] = str([2, 2, 1, 1][world.rank])
    return train_on_rank(world, config)


def test_nodes_may_have_different_numbers_of_ranks(job):
    assert run_ranks(4, train_on_uneven_nodes, job.config("parallel.ep=4"), timeout=60) == [None] * 4
    assert_close_runs(Path("run"), job.train("run.dir=alone"))


def fail_in_the_second_save(world, config, fault):
    write, saves = saver.write_boxes, itertools.count(1)

    def write_or_fail(*args):
        written = write(*args)
        if next(saves) == 2 and world.rank == 1:
            if fault == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else time.sleep(600)
        return written

    saver.write_boxes = write_or_fail
    raise SystemExit(train_on_rank(world, config))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill", "exited with -9|[Cc]onnection"),
        ("full disk", "on rank 1, .*step-0000004 could not be written: No space left"),
        ("stuck", "still not written after checkpoint.timeout_minutes"),
    ],
)
def test_a_save_that_fails_on_one_rank_ends_the_job_and_loses_no_checkpoint(job, fault, message):
    common = "parallel.pp=2", "checkpoint.every=2", "checkpoint.keep=1"
    with pytest.raises(RuntimeError, match=message):
        run_ranks(2, fail_in_the_second_save, job.config(*common, "checkpoint.timeout_minutes=0.1"), fault)
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-0000002"]
    assert read_metrics(train_on_ranks(job, 2, *common)) == read_metrics(
        train_on_ranks(job, 2, *common, "run.dir=unbroken")
    )


def peak_bytes(world, config):
    """The most memory that tensors held at once in a launch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run.train(config)
    events = trace.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return torch.tensor([change for _, change in changes]).cumsum(0).max().item()


def test_no_rank_holds_the_whole_model_at_the_start_or_in_saving_or_loading(job):
    """A rank's eighth of the model takes 16 bytes a parameter, and 12 more for the copy that is being saved."""
    sizes = "model.hidden=64", "model.experts=32", "model.expert_width=128", "model.dense_layers=0", "train.seq_len=8"
    for stop in (1, 2):
        config = job.config(*sizes, "parallel={pp: 2, ep: 4}", f"train.stop_at={stop}")
        share = config.model.parameters(300) / 8
        assert all(16 * share < peak < 31 * share for peak in run_ranks(8, peak_bytes, config))


def test_under_torchrun_a_mistake_is_reported_once(job):
    launch = torchrun(job, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", overrides=["model.hiden=1"])
    assert launch.communicate(timeout=120)[0].count("model.hiden is not a setting") == 1


def test_two_torchrun_nodes_train_together(job, two_hosts):
    rendezvous = "--nnodes=2", "--nproc-per-node=2", "--master-addr=10.77.0.1", "--master-port=29500"
    nodes = [
        torchrun(
            job, *rendezvous, f"--node-rank={node}", prefix=["ip", "netns", "exec", name], GLOO_SOCKET_IFNAME="wire",
            overrides=["parallel={tp: 2, ep: 4}", f"data.cache_dir=cache-{node}"],
        )
        for node, name in enumerate(two_hosts)
    ]  # fmt: skip
    try:
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "TP2, EP4, DP2" in outputs[0]
    assert_close_runs(Path("run"), job.train("run.dir=alone"))
