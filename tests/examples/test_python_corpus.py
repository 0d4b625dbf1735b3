import inspect
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

SCRIPT = Path(__file__).parents[2] / "examples" / "python_corpus.py"


def test_corpus_is_the_same_documentation_and_source_each_time(tmp_path):
    paths = [tmp_path / "new" / "first.jsonl", tmp_path / "new" / "second.jsonl"]
    for path in paths:
        subprocess.run([sys.executable, SCRIPT, path], check=True)
    assert sorted((tmp_path / "new").iterdir()) == paths
    written = paths[0].read_bytes()
    assert written == paths[1].read_bytes()
    assert 4e6 < len(written) < 12e6

    texts = {record["name"]: record["text"] for record in map(json.loads, written.splitlines())}
    assert texts["while"] == topics["while"]
    assert texts["json/decoder.py"] == inspect.getsource(json.decoder)
    assert not [name for name in texts if {"test", "site-packages", "encodings"} & set(name.split("/"))]
