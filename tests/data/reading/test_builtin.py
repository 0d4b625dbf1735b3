import inspect
import json
from pydoc_data.topics import topics

from megatron_ernie.data.reading.builtin import builtin_corpus


def test_corpus_is_the_same_documentation_and_source_each_time(tmp_path):
    written = builtin_corpus(tmp_path / "first", "text").read_bytes()
    assert written == builtin_corpus(tmp_path / "second", "text").read_bytes()
    assert 4e6 < len(written) < 12e6

    texts = {record["name"]: record["text"] for record in map(json.loads, written.splitlines())}
    assert texts["while"] == topics["while"]
    assert texts["json/decoder.py"] == inspect.getsource(json.decoder)
    assert not [name for name in texts if {"test", "site-packages", "encodings"} & set(name.split("/"))]
