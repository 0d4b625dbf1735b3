"""The wheel, the source archive and a git URL, as a user installs them."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = "benchmarks", "csrc", "docs", "examples", "kernels", "megatron_ernie", "requirements", "tests"
FILES = "LICENSE", "MANIFEST.in", "Makefile", "README.md", "pyproject.toml", "setup.py"
BUILT = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__", ".*")
EMPTY_COMPILER = '#!/bin/sh\nwhile [ $# -gt 0 ]; do [ "$1" = -o ] && : > "$2"; shift; done\n'
BRIEFLY = [
    *("train.steps=3", "train.valid_sequences=4", "data.media_variants=1", "tokenizers.text.sample_characters=1e5"),
    *("tokenizers.vision.steps=4", "tokenizers.vision.video_steps=2", "tokenizers.audio.steps=4", "run.device=cpu"),
]


def run(*command, cwd, status=0, **variables):
    """Its output. It cannot import from the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def build_wheel(archive, folder, *options, **keywords):
    return run(sys.executable, "-m", "pip", "wheel", "--no-deps", *options, archive, cwd=folder, **keywords)


def files_in(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}" for path in folder.rglob("*") if path.is_file()}


def copy_sources(folder):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=BUILT)
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = copy_sources(tmp_path_factory.mktemp("archive"))
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=folder)
    (file,) = folder.glob("dist/*.tar.gz")
    return file


def test_the_archive_holds_all_the_sources(sources, archive):
    with tarfile.open(archive) as tar:
        assert files_in(sources) <= {name.partition("/")[2] for name in tar.getnames()}


def test_the_wheel_holds_the_two_packages_and_the_examples_and_nothing_else(sources, archive, tmp_path):
    """A stand-in for the compiler makes empty modules."""
    (compiler := tmp_path / "compiler").write_text(EMPTY_COMPILER)
    build_wheel(archive, tmp_path, "--no-build-isolation", "--no-index", "--no-cache-dir", CXX=f"sh {compiler}")
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        names = set(wheel.namelist())
        about = {name.partition("/")[2]: wheel.read(name) for name in names if ".dist-info/" in name}
    assert {name for name in names if ".dist-info/" not in name and not name.endswith(".so")} == {
        *files_in(sources / "megatron_ernie", "megatron_ernie/"),
        *files_in(sources / "examples", "megatron_ernie/examples/"),
        *files_in(sources / "kernels"),
    }
    modules = {name.partition(".")[0] for name in names if name.endswith(".so")}
    assert {"megatron_ernie/_native", "ernie_kernels/_cpu_baseline"} <= modules
    assert message_from_bytes(about["METADATA"])["License-Expression"] == "Apache-2.0" and about["licenses/LICENSE"]


def test_a_missing_compiler_is_named_once_with_the_remedy(tmp_path):
    errors = run(sys.executable, "setup.py", "build_ext", cwd=copy_sources(tmp_path), status=1, CXX="absent++")
    assert errors.count("absent++") == 1 and "needs a C++20 compiler" in errors and "Traceback" not in errors


@pytest.mark.large
@pytest.mark.parametrize("route", ["wheel", "archive", "git"])
def test_an_installed_copy_trains_four_modalities_outside_the_checkout(route, archive, tmp_path):
    target = archive
    if route == "wheel":
        build_wheel(archive, tmp_path)
        (target,) = tmp_path.glob("*.whl")
    elif route == "git":
        clone = copy_sources(tmp_path / "repository")
        for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --message all"):
            run("git", *step.split(), cwd=clone)
        target = f"git+{clone.as_uri()}"
    (work := tmp_path / "work").mkdir()
    venv, pins = tmp_path / "venv", ROOT / "requirements"
    run(sys.executable, "-m", "venv", venv, cwd=work)
    pinned = "--constraint", pins / "cpu.txt", "--constraint", pins / "constraints.txt"
    run(venv / "bin/pip", "install", "--no-compile", *pinned, target, cwd=work)

    ernie = venv / "bin/ernie"
    (work / "tiny.yaml").write_text(run(ernie, "example", "tiny", cwd=work))
    run(ernie, "train", "tiny.yaml", *BRIEFLY, cwd=work)
    last = json.loads((work / "runs/tiny/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 3 and all(last[f"valid/loss/{name}"] > 0 for name in ("text", "image", "video", "audio"))

    (work / "small.yaml").write_text(run(ernie, "example", "small", cwd=work))
    errors = run(ernie, "tokenizer", "train", "vision", "small.yaml", "data.train=builtin:media", cwd=work, status=2)
    assert "needs transformers" in errors and "Traceback" not in errors
    shutil.rmtree(venv)  # It takes gigabytes, and pytest keeps its folders.
