import os
from pathlib import Path

import pytest
import torch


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
