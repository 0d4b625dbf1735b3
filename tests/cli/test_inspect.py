import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from megatron_ernie.cli.main import app
from megatron_ernie.data.indexing.preparing import write_manifest, write_shard
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.settings import DataSettings
from tests.data.media import fakes
from tests.support.media import tone, write_tar, write_video, write_wav


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (300, 200), 51).save("a.png")
    (tmp_path / "a.txt").write_text("[bold]grey\x1b")
    write_video(tmp_path / "b.mp4", [np.full((16, 32, 3), level, np.uint8) for level in (0, 0, 255, 255, 255)], fps=10)
    write_wav(tmp_path / "c.wav", tone(1.5, 8000), 8000)
    (tmp_path / "d.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "1+1", "answer": "2"}\n')
    write_tar(tmp_path / "e.tar", {"0.png": (tmp_path / "a.png").read_bytes(), "0.txt": "grey"})
    return tmp_path


def inspect(*arguments):
    result = CliRunner().invoke(app, ["data", "inspect", *map(str, arguments), "--json"], catch_exceptions=False)
    return result, {found["path"]: found for found in map(json.loads, result.stdout.splitlines())}


def test_each_file_is_reported_as_it_was_decoded(folder):
    result, found = inspect(".")
    assert result.exit_code == 0
    documents = {path: each["documents"] for path, each in found.items()}
    assert documents == {"a.png": 1, "b.mp4": 1, "c.wav": 1, "d.jsonl": 2, "e.tar": 1, "tasks.jsonl": 1}
    expected = {
        "a.png": [300, 200, 1, 0, 0.2],
        "b.mp4": [32, 16, 5, 0.5, 0.6],
        "c.wav": [None, None, None, 1.5, 1 / np.pi],
    }
    for path, values in expected.items():
        keys = "width", "height", "frames", "seconds", "mean"
        assert [found[path][key] for key in keys] == pytest.approx(values, abs=0.005)


def test_bad_files_are_named_and_the_rest_are_still_reported(folder):
    picture = (folder / "a.png").read_bytes()
    bad = {"0.png": picture[:-40], "1.jsonl": b"", "2.json": b"{", "metadata.jsonl": b"{"}
    (folder / "more").mkdir()
    for name, content in (bad | {"2.png": picture, "3.png": picture}).items():
        (folder / ("more" if name == "metadata.jsonl" else "") / name).write_bytes(content)
    write_tar(folder / "e.tar", {"4.png": "?", "5.png": picture})
    result, found = inspect("missing", ".")
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 6
    assert all(name in result.stderr for name in ("missing", *bad, "4.png in e.tar"))
    assert {"3.png", "a.png", "b.mp4", "c.wav", "d.jsonl"} < found.keys()
    assert found["e.tar"]["documents"] == 1


def test_a_prepared_folder_is_counted_and_checked(folder):
    documents = ["one", "three", *read_records(folder / "e.tar"), *read_records(folder / "c.wav")]
    write_shard(folder / "out", "0", documents, fakes(), DataSettings(train="unused"))
    write_manifest(folder / "out", ["0"], fakes())
    counts = {"documents": 4, "tokens": 10, "image": 1, "video": 0, "audio": 1}
    assert inspect("out")[1] == {"out": {"path": "out", "format": "prepared", **counts}}
    (folder / "out/shards/0/encoded").write_text("")
    result, found = inspect("out")
    assert (result.exit_code, found) == (2, {})
    assert "encoded is missing, or not of the size" in result.stderr


def test_the_table_shows_captions_as_text(folder):
    header, row = CliRunner().invoke(app, ["data", "inspect", "a.png"]).stdout.splitlines()
    assert header.split() == ["documents", "format", "width", "height", "frames", "seconds", "mean", "path"]
    assert row.split() == ["1", "image", "300", "200", "1", "0.00", "0.200", "a.png", r"'[bold]grey\x1b'"]


def test_each_damaged_line_is_named_and_the_others_are_counted(folder):
    (folder / "d.jsonl").write_text('{"text\n{"text": "one"}\n{"id": 2}\n{"text": "two"}\n')
    result, found = inspect("d.jsonl")
    assert (result.exit_code, found["d.jsonl"]["documents"]) == (2, 2)
    assert [line[:22] for line in result.stderr.splitlines()] == ["error: d.jsonl, line 1", "error: d.jsonl, line 3"]


def test_real_files_as_people_saved_them_hold_what_their_notes_say(sample_data):
    result, found = inspect(sample_data / "as_saved")
    assert result.exit_code == 0
    for notes in json.loads((sample_data / "as_saved.json").read_text()):
        each = found[str(sample_data / "as_saved" / notes["file"])]
        each |= {"size": [each.get("width"), each.get("height")], "mean_0_to_1": each.get("mean")}
        for key in notes.keys() & each.keys():
            assert each[key] == pytest.approx(notes[key], abs=0.005), notes
