"""Runs on a real Ray cluster. A Ray node calls out as it starts, so Ray runs only in namespaces with no route out."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.rl import cluster
from tests.support.training import read_checkpoint, read_metrics

ADDRESS = "10.77.0.1:6379"
REWARD = """
import os, time
from pathlib import Path

def parity(response, task):
    if node := os.environ.get("TEST_NODE"):
        Path(f"used-{node}").touch()
        if Path(f"hold-{node}").exists():
            Path(f"held-{node}").touch()
            time.sleep(1000)
        time.sleep(Path("slow").exists())
    return sum(map(ord, response)) % 2
"""


class Hosts:
    """The head and the trainer are on host 0."""

    def __init__(self, names, folder):
        self.names, self.folder, self.children = names, folder, []
        self.environment = {key: value for key, value in os.environ.items() if not re.search("(?i)proxy|^ray_", key)}
        self.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
        self.environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)

    def spawn(self, host, log, *arguments, **environment):
        command = ["ip", "netns", "exec", self.names[host], sys.executable, *arguments]
        with Path(log).open("w") as file:
            self.children.append(
                subprocess.Popen(command, env=self.environment | environment, stdout=file, stderr=file)
            )
        return self.children[-1]

    def start_node(self, host, name, cpus, **environment):
        head = "--head", "--port=6379", "--include-dashboard=false"
        options = f"--node-ip-address=10.77.0.{host + 1}", f"--num-cpus={cpus}", "--num-gpus=0", "--disable-usage-stats"
        options += "--object-store-memory=100000000", *([f"--address={ADDRESS}"] if host else head)
        start = self.spawn(
            host, "ray.log", "-m", "ray.scripts.scripts", "start", *options, TEST_NODE=name, **environment
        )
        assert start.wait(120) == 0, Path("ray.log").read_text()

    def train(self, job, *overrides):
        return self.spawn(0, "log", "-m", "megatron_ernie", "rl", job.file, f"rl.cluster.address={ADDRESS}", *overrides)

    def kill(self, host):
        listing = ["ip", "netns", "pids", self.names[host]]
        while pids := subprocess.run(listing, capture_output=True, check=True).stdout.split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


@pytest.fixture
def hosts(two_hosts):
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        hosts = Hosts(two_hosts, folder)
        yield hosts
        hosts.kill(1)
        hosts.kill(0)
        for child in hosts.children:
            child.wait()


def said():
    return " ".join(Path("log").read_text().split())


def wait_for(run, condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert run.poll() is None, said()
        assert time.monotonic() < deadline, said()
        time.sleep(0.2)


def assert_refused(run, message):
    assert run.wait(180) == 2, said()
    assert re.search(message, said()), said()


@pytest.mark.large
def test_a_run_survives_losing_a_sampler_and_a_worker_and_uses_those_that_join(rl_job, hosts):
    Path("watched.py").write_text(REWARD)
    Path("slow").touch()
    common = "rl.reward=watched.py:parity", "rl.timeout_seconds=600", "train.steps=16"
    hosts.start_node(0, "head", cpus=2)
    hosts.start_node(1, "first", cpus=2)
    run = hosts.train(rl_job, *common, "rl.cluster.samplers=2")
    wait_for(run, lambda: "2 of 2 samplers" in said())
    Path("hold-first").touch()
    wait_for(run, Path("held-first").exists)
    hosts.kill(1)
    wait_for(run, lambda: re.search(r"A sampler is lost, and its [1-9]\d* turns", said()))
    steps = len(read_metrics(Path("run")))
    wait_for(run, lambda: len(read_metrics(Path("run"))) > steps)
    hosts.start_node(1, "second", cpus=2)
    wait_for(run, lambda: Path("used-second").exists() and said().count("2 of 2 samplers") == 2)
    Path("slow").unlink()
    assert run.wait(180) == 0, said()
    # A response that was dropped, or written with old weights, would part the two runs.
    alone = rl_job.train(*common, "run.dir=alone")
    for line, reference in zip(read_metrics(Path("run")), read_metrics(alone), strict=True):
        assert line == pytest.approx(reference, rel=1e-5, abs=1e-6)  # The loss and the gap are 0, but for rounding.
    torch.testing.assert_close(read_checkpoint(Path("run")), read_checkpoint(alone))


@pytest.mark.large
def test_a_hanging_reward_is_left_out_and_losing_every_sampler_ends_the_run(rl_job, hosts):
    hosts.start_node(0, "head", cpus=1)
    hosts.start_node(1, "first", cpus=2)
    settings = "rl.reward=mine.py:hangs", "rl.timeout_seconds=3", "rl.group=2", "rl.in_flight=2", "train.steps=1000"
    run = hosts.train(rl_job, *settings, "rl.cluster.sampler_cpus=2", "rl.cluster.wait_seconds=45")
    metrics = Path("run/metrics.jsonl")
    wait_for(run, lambda: metrics.exists() and metrics.read_text().count("\n") >= 2)
    hosts.kill(1)
    assert_refused(run, "has had no sampler for .* The last was lost because.* One needs 2 CPU on one node")
    assert "did not return within rl.timeout_seconds=3" in said()
    assert sum(json.loads(line)["failures"] for line in metrics.read_text().splitlines()[:2]) == 2


@pytest.mark.large
def test_a_cluster_without_room_is_reported(rl_job, hosts):
    hosts.start_node(0, "head", cpus=1)
    run = hosts.train(rl_job, "rl.cluster.device=cuda", "rl.cluster.wait_seconds=2")
    assert_refused(run, "One needs 1 CPU and a GPU on one node, and 1 CPU and 0 GPU are free")
    run = hosts.train(rl_job, "rl.cluster.wait_seconds=50", "rl.timeout_seconds=3")
    assert_refused(run, "They need a CPU that no sampler and no other job holds")


@pytest.mark.large
def test_samplers_that_cannot_start_end_the_run_with_their_reason(rl_job, hosts):
    Path("broken").mkdir()
    Path("broken/safetensors.py").write_text("raise ImportError('this node lacks safetensors')")
    hosts.start_node(0, "head", cpus=2, PYTHONPATH=f"{Path('broken').absolute()}:{os.environ.get('PYTHONPATH', '')}")
    assert_refused(hosts.train(rl_job), "has lost 3 samplers in a row.* this node lacks safetensors")


@pytest.mark.large
def test_a_port_that_is_not_rays_is_reported(rl_job, hosts):
    hosts.spawn(0, "server.log", "-m", "http.server", "--bind=10.77.0.1", "6379")
    assert_refused(hosts.train(rl_job), f"{ADDRESS} cannot be joined")


@pytest.mark.parametrize("address", ["local", "auto", "''", "head", "ray://head:10001", "head:65536", "a..b:1"])
def test_only_the_address_of_a_running_cluster_is_taken(rl_job, address):
    with pytest.raises(UserError, match="is not HOST:PORT"):
        rl_job.config(f"rl.cluster.address={address}")


@pytest.mark.parametrize(("installed", "message"), [(False, r"megatron-ernie\[ray\]"), (True, "does not answer")])
def test_a_cluster_that_cannot_be_joined_is_refused_before_anything_is_written(rl_job, monkeypatch, installed, message):
    monkeypatch.setattr(cluster, "find_spec", lambda _: installed)
    monkeypatch.setitem(sys.modules, "ray", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=message):
            rl_job.train(f"rl.cluster.address=127.0.0.1:{closed.getsockname()[1]}")
    assert not Path("run").exists()
