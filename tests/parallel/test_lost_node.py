"""Two torchrun nodes in network namespaces, of which one dies or is cut off in the middle of a run."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.command import Command, torchrun
from tests.support.training import read_metrics

RUN = "train.steps=30", "train.valid_every=30", "checkpoint.every=3", "run.timeout_minutes=0.1"


def kill(host):
    """All that runs in one of this test's own namespaces."""
    for pid in subprocess.check_output(["ip", "netns", "pids", host]).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def cut(host):
    subprocess.run(["ip", "-n", host, "address", "flush", "dev", "wire"], check=True)


@pytest.fixture
def lose_a_node(job, two_hosts):
    def lose(fault, options, victim=1):
        """The nodes, with the `options` of each number, and the step that was saved before the `fault`."""
        nodes = [
            torchrun(
                job, *options(node), overrides=RUN, prefix=["ip", "netns", "exec", host], GLOO_SOCKET_IFNAME="wire"
            )
            for node, host in enumerate(two_hosts)
        ]
        while not (saved := sorted(Path("run/checkpoints").glob("step-*"))):
            assert nodes[0].poll() is None, nodes[0].communicate()[0]
            time.sleep(0.01)
        fault(two_hosts[victim])
        return nodes, int(saved[-1].name.removeprefix("step-"))

    yield lose
    for host in two_hosts:
        kill(host)


def assert_is_the_unbroken_run(job):
    expected = read_metrics(job.train(*RUN, "run.dir=unbroken"))
    for line, reference in zip(read_metrics(Path("run")), expected, strict=True):
        assert (line["step"], line["tokens"]) == (reference["step"], reference["tokens"])
        assert line["loss"] == pytest.approx(reference["loss"], rel=1e-5)


def static(node):
    return "--nnodes=2", "--nproc-per-node=1", "--master-addr=10.77.0.1", f"--node-rank={node}"


def test_both_sides_of_a_cut_link_end_with_a_message_and_one_goes_on(job, lose_a_node, capsys):
    nodes, saved = lose_a_node(cut, static)
    first, second = (node.communicate(timeout=240)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [1, 1]
    assert len(re.findall(r"^error: rank 1 on \S+ has been frozen or cut off", first, re.MULTILINE)) == 1, first
    assert second.count("error: rank 1 has lost contact with the torchrun on 10.77.0.1") == 1, second
    assert "gloo" not in first + second
    job.train(*RUN)
    assert int(re.search(r"Resuming after step (\d+)", capsys.readouterr().out)[1]) >= saved
    assert_is_the_unbroken_run(job)


@pytest.mark.large
def test_the_death_of_the_node_that_holds_the_store_gives_a_message_and_no_traceback_of_a_rank(lose_a_node):
    nodes, _ = lose_a_node(kill, static, victim=0)
    output = nodes[1].communicate(timeout=240)[0]
    assert nodes[1].returncode == 1
    assert output.count("error: rank 1 has lost contact with the torchrun on 10.77.0.1") == 1, output
    assert "[rank1]" not in output, output


@pytest.mark.large
@pytest.mark.parametrize(("fault", "state"), [(kill, "is gone"), (cut, "has been frozen or cut off")])
def test_an_elastic_launch_goes_on_without_the_lost_node(job, lose_a_node, fault, state):
    elastic = "--nnodes=1:2", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=test"

    def options(node):
        place = "--rdzv-endpoint=10.77.0.1:29400", f"--local-addr=10.77.0.{node + 1}"
        return [*elastic, *place, f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=15"]

    nodes, saved = lose_a_node(fault, options)
    output = nodes[0].communicate(timeout=400)[0]
    assert nodes[0].returncode == 0, output
    assert len(re.findall(rf"^error: rank 2 on \S+ {state}.* 1 more up to rank 3", output, re.MULTILINE)) == 1
    assert re.findall(r"DP\d", output) == ["DP4", "DP2"]
    assert int(re.search(r"Resuming after step (\d+)", output)[1]) >= saved
    assert_is_the_unbroken_run(job)


def test_a_layout_that_no_longer_fits_the_ranks_is_refused_with_one_that_does(job):
    with Command("train", job.file, "parallel.ep=4", ranks=2, per_node=1) as command:
        assert command.wait() == [2, 2]
        assert all("With 2 ranks, use parallel.ep=2" in text for text in command.errors())
