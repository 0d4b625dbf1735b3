import os
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

from ernie_kernels import backend
from tests.support.interpreter import has_triton, import_triton, mend

pytest.register_assert_rewrite("tests.support.compiler", "tests.support.ops")

BUILDS = ("baseline", "avx2", "avx512")
CAN_INTERPRET = has_triton() and not torch.cuda.is_available()
if CAN_INTERPRET:
    import_triton()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def sample_data():
    """A folder of real text: train/ and valid/ with en.jsonl and zh.jsonl, and as_saved/."""
    if "ERNIE_SAMPLE_DATA" not in os.environ:
        pytest.skip("ERNIE_SAMPLE_DATA is not set")
    return Path(os.environ["ERNIE_SAMPLE_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' indexes out of the user's cache folder."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def interpreter(monkeypatch):
    """Ops on CPU tensors run their Triton kernels. Import a module of such kernels only under this fixture."""
    if not CAN_INTERPRET:
        pytest.skip("the interpreter needs Triton, and stands in only where there is no GPU")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    mend()
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["native", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test through the C++ kernels, Triton's interpreter and a GPU."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=BUILDS)
def cpu_build(request, monkeypatch):
    """Runs a test through each build of the C++ kernels."""
    if BUILDS.index(request.param) > BUILDS.index(backend.instruction_set()):
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(backend, "instruction_set", lambda: request.param)
    return request.param


@pytest.fixture
def nan_memory():
    """`torch.empty` and its kin give NaN (or the largest integer), so that whatever is left unwritten shows."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(before)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A tiny run's config and corpus, in a working folder of its own."""
    from tests.support.job import Job  # The kernels' tests need none of the trainer's dependencies.

    monkeypatch.chdir(tmp_path)
    return Job(tmp_path)


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable named `wire` in each, with no route out."""
    names = [f"ernie-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("cannot make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
    for host, name in enumerate(names, 1):
        commands += [
            f"-n {name} {step}"
            for step in (f"addr add 10.77.0.{host}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])
