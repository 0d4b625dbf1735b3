"""The command as users type it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_ernie.cli.main import main
from tests.support.training import read_metrics

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-text.yaml"


@pytest.fixture
def refusal(job, monkeypatch, capsys):
    """The one line with which `ernie train` stops."""

    def refusal(*arguments):
        monkeypatch.setattr(sys, "argv", ["ernie", "train", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        (line,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 2
        assert not Path("run/metrics.jsonl").exists()
        return line

    return refusal


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.hiden=64", "model.hiden"),
        ("model.experts_per_token=9", "model.experts_per_token=9"),
        ("model.hidden=1e9", "Lower model.hidden"),
        ("train.global_batch=1e15", "Lower train.global_batch"),
        ("model.experts=5000", "model.experts=5000"),
        ("parallel.ep=2", "parallel.ep=2"),
        ("data.train=missing.jsonl", "missing.jsonl does not exist"),
        ("data.train=empty.jsonl", "empty.jsonl is empty"),
        ("data.train=picture.jsonl", "picture.jsonl"),
        ("data.train=job.yaml", "job.yaml is not in a known format"),
        ("tokenizers.text=./nowhere", "nowhere"),
        ("run.dir=corpus.jsonl", "run.dir=corpus.jsonl cannot be used as a folder"),
    ],
)
def test_a_mistake_gives_one_message_before_training(job, refusal, override, named):
    Path("empty.jsonl").touch()
    Path("picture.jsonl").write_bytes(b"\x89PNG\r\n\x1a\n\x00\xff" * 9)
    assert named in refusal(job.file, override)


def test_a_copied_runs_own_config_resumes_the_copy(job, monkeypatch):
    shutil.copytree(job.train("train.stop_at=2"), "copy")
    monkeypatch.setattr(sys, "argv", ["ernie", "train", "copy/config.yaml"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert [len(read_metrics(Path(name))) for name in ("run", "copy")] == [2, 6]


def test_a_missing_config_is_named(refusal):
    assert refusal("nothing.yaml") == (
        "error: the config nothing.yaml cannot be read: No such file or directory. "
        "Name a YAML file. `ernie example NAME > NAME.yaml` saves one to start from."
    )


@pytest.mark.parametrize(("build", "cause"), [(None, "built without CUDA"), ("13.0", "driver supports CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use_stops_the_run(job, refusal, monkeypatch, build, cause):
    tool = Path("nvidia-smi")
    tool.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    line = refusal(job.file, "run.device=auto")
    assert cause in line
    assert "run.device=cpu" in line


def test_a_gpu_that_is_too_old_stops_the_run(job, refusal, monkeypatch):
    pytest.importorskip("triton")
    card = {"is_available": True, "device_count": 1, "set_device": None, "get_device_capability": (7, 5)}
    for name, answer in (card | {"get_device_name": "Tesla T4"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert "(Tesla T4) is too old" in refusal(job.file, "run.device=auto")


def test_a_mistake_in_the_config_is_found_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "megatron_ernie", "train", EXAMPLE, "model.hiden=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "pydantic" in result.stderr
    assert "torch" not in result.stderr


def test_the_example_trains_with_no_triton_installed(tmp_path):
    script = "import sys; sys.modules['triton'] = None; from megatron_ernie.cli.main import main; main()"
    small = ["train.steps=3", "train.valid_sequences=2", "tokenizers.text={vocab_size: 300, sample_characters: 1e5}"]
    command = [sys.executable, "-c", script, "train", EXAMPLE, *small, "data.dropout_variants=1", "run.device=cpu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "C++ kernels" in result.stdout
    assert len(read_metrics(tmp_path / "runs" / "tiny-text")) == 3


def test_a_text_run_reaches_its_first_step_without_the_slow_imports_that_it_does_not_need(job):
    script = """
import os, sys
from megatron_ernie.cli.main import main
from megatron_ernie.training.progress import Display
Display.step = lambda *_: (print(*sys.modules, flush=True), os._exit(0))
main()
"""
    command = [sys.executable, "-c", script, "train", job.file]
    imported = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "megatron_ernie.training.step.trainer" in imported
    assert not imported & {"sympy", "torch._dynamo", "torch.distributed.checkpoint", "av", "PIL", "pyarrow", "grpc"}


@pytest.mark.parametrize("lost", ["> /dev/full", "2>&1 | true"])
def test_a_log_that_cannot_be_written_costs_no_step(job, lost):
    command = ["bash", "-c", f'set -o pipefail; "$0" -m megatron_ernie train "$1" {lost}', sys.executable, job.file]
    result = subprocess.run(command, capture_output=True, text=True)
    warning = "warning: standard output cannot be written: No space left on device. The work goes on.\n"
    assert (result.returncode, result.stderr) == (0, "" if "2>&1" in lost else warning)
    assert Path("run/checkpoints/step-0000006").is_dir()
