"""Whatever befalls a preparation, the same command ends in the bytes of an unbroken one."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron_ernie.config import config_text
from megatron_ernie.data.curation import run
from megatron_ernie.data.curation.workers import run_tasks
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World
from tests.data.curation.support import Interrupting, Screen, config, contents, prepare
from tests.data.support import corpus


@pytest.fixture
def whole(texts):
    prepare(**texts, out="whole")
    return contents("whole")


def interrupt(texts, activity):
    with pytest.raises(KeyboardInterrupt):
        run.prepare(config(**texts), World(), Interrupting(activity))


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_interrupted_work_goes_on(texts, whole):
    for activity in ("Scanning", "Finding copies", "Confirming copies", "Writing shards"):
        interrupt(texts, activity)
    with pytest.raises(UserError, match="only partly prepared"):
        corpus("out")
    for said in ("Writing shards: 1 of 5 chunks were done before.", "out is prepared already."):
        run.prepare(config(**texts), World(), screen := Screen())
        assert said in screen
        assert contents("out") == whole


def test_a_flipped_byte_in_each_kind_of_work_file_is_named_and_mended(texts, whole, caplog):
    interrupt(texts, "Writing shards")
    files = [path for path in Path("out").rglob("*") if path.is_file() and path.stat().st_size]
    kinds = {(path.parent.parent.name, path.name): path for path in files}
    assert {"scans", "pairs", "copies", "written", "shards", "tokenizers"} <= {folder for folder, _ in kinds}
    shutil.copytree("out", "stopped")
    for file in kinds.values():
        shutil.rmtree("out")
        shutil.copytree("stopped", "out")
        flip(file)
        caplog.clear()
        prepare(**texts)
        assert contents("out") == whole, file
        assert "damaged" in caplog.text, file


@pytest.mark.parametrize("name", ["shards/00001/train0.tokens", "removed.jsonl", "tokenizers/text/bpe.json"])
def test_a_finished_result_with_a_flipped_byte_is_prepared_again(texts, whole, caplog, name):
    flip(Path("whole", name))
    prepare(**texts, out="whole")
    assert f"whole/{name} is damaged" in caplog.text
    assert contents("whole") == whole


def test_work_of_a_newer_version_is_refused(texts):
    interrupt(texts, "Scanning")
    record = Path("out/preparation.json")
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="newer megatron-ernie"):
        prepare(**texts)


def test_a_disk_that_fills_again_and_again_gives_a_message_each_time(texts, whole, monkeypatch):
    fsync, room = os.fsync, iter(())

    def fail_when_full(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_when_full)
    messages = []
    while not Path("out/prepared.json").exists() or Path("out/.preparing").exists():
        room = iter(range(3 * len(messages)))
        try:
            prepare(**texts)
        except UserError as error:
            messages.append(str(error))
    assert len(messages) > 8
    assert all("No space left on device" in message for message in messages)
    assert contents("out") == whole


def _task(number):
    if number == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    if number == 9:
        raise UserError("nine")
    return number, os.getpid()


@pytest.mark.large
def test_workers_are_processes_whose_errors_and_deaths_reach_the_user():
    numbers, pids = zip(*sorted(run_tasks(_task, range(5), 2)), strict=True)
    assert numbers == (0, 1, 2, 3, 4)
    assert len(set(pids) - {os.getpid()}) == 2
    for number, message in {9: "nine", 8: "a worker was killed"}.items():
        with pytest.raises(UserError, match=message):
            list(run_tasks(_task, [0, number], 2))


@pytest.mark.large
def test_a_command_with_workers_is_stopped_and_killed_without_a_trace(texts):
    texts |= {"chunk_bytes": 200}
    prepare(**texts, out="whole")
    Path("prepare.yaml").write_text(config_text(config(**texts, workers=2)))
    command = [sys.executable, "-m", "megatron_ernie", "data", "prepare", "prepare.yaml"]
    for pattern, send, number, status in [
        (".preparing/scans/*/notes", os.killpg, signal.SIGINT, 0),
        ("shards/*", os.kill, signal.SIGKILL, -signal.SIGKILL),
    ]:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
            while process.poll() is None and not any(Path("out").glob(pattern)):
                time.sleep(0.01)
            send(process.pid, number)
            said, errors = process.communicate(timeout=60)  # Once the workers, which share the pipes, have ended too.
        assert (process.returncode, errors, "Stopped by SIGINT" in said) == (status, "", not status)
    prepare(**texts)
    assert contents("out") == contents("whole")
