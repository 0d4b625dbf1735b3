from pathlib import Path

import pytest

from tests.data.curation.support import prose
from tests.data.support import write_jsonl


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def texts():
    """Several chunks, with something for every step to remove."""
    originals = prose(20)
    write_jsonl(Path("a.jsonl"), [*originals, "ok", originals[3], "News: " + originals[0]])
    write_jsonl(Path("test.jsonl"), [originals[7][100:200]])
    return {"train": "a.jsonl", "chunk_bytes": 2000, "decontamination": {"benchmarks": "test.jsonl"}}
