import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from megatron_ernie.data.reading import lines, readers
from megatron_ernie.data.reading.readers import read_documents, read_text_lines
from megatron_ernie.errors import UserError, ignore
from tests.support.damage import flip

TEXTS = ["First line.\nSecond line.", "春眠不觉晓\u2028处处闻啼鸟\x85", " \t", "A rocket: 🚀\r\n"]
LINES = [json.dumps({"id": n, "text": text}, ensure_ascii=False) for n, text in enumerate(TEXTS)]
CLEAN = "\n".join(LINES) + "\n"


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def read(tmp_path, name, content, text_key="text"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(path, text_key))


SAVED_FORMS = {
    "clean.jsonl": CLEAN,
    "PowerShell.jsonl": CLEAN.encode("utf-16"),
    "bom.jsonl": "\ufeff" + CLEAN,
    "joined with cat.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "crlf.jsonl": "\r\n\r\n \r\n".join(LINES),
    "escaped.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "empty string.jsonl": '{"text": ""}\n' + CLEAN,
    "语料 [1].JSONL": CLEAN,
    "packed.jsonl.gz": gzip.compress(CLEAN.encode()),
    "two members.JSON.GZ": gzip.compress(CLEAN[:50].encode()) + gzip.compress(CLEAN[50:].encode()),
    "plain.parquet": parquet(id=[1, 2, 3, 4], text=TEXTS),
    "large.PARQUET": parquet(text=pyarrow.array(TEXTS, pyarrow.large_string())),
    "dictionary.parquet": parquet(text=pyarrow.array(TEXTS).dictionary_encode()),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_clean_documents(tmp_path, name):
    assert read(tmp_path, name, SAVED_FORMS[name]) == TEXTS


@pytest.mark.parametrize("content", ["a\n\nb\u2028中\n", "\ufeffa\r\n\r\nb\u2028中\r\n"])
def test_a_text_file_is_one_document(tmp_path, content):
    assert read(tmp_path, "a.TXT", content) == ["a\n\nb\u2028中\n"]


def test_a_huge_text_file_is_divided_at_line_ends_with_nothing_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_TEXT_FILE", 100)
    text = "".join(f"This is line {n}.\n" for n in range(100))
    parts = read(tmp_path, "a.txt", text)
    assert "".join(parts) == text
    assert all(part.endswith("\n") and len(part) < 120 for part in parts)
    with pytest.raises(UserError, match="line 101 "):
        read(tmp_path, "a.txt", text.encode() + b"\xff")


def test_the_text_key_is_a_setting(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"text": "no", "body": "yes"}', "body") == ["yes"]
    assert read(tmp_path, "a.parquet", parquet(text=["no"], body=["yes"]), "body") == ["yes"]


FLAWS = {
    "cut.jsonl": (CLEAN + '\n{"text": "unfinis', "line 6 is not valid JSON"),
    "indented.jsonl": (json.dumps({"text": "a"}, indent=2), "line 1 is not valid JSON.*one object"),
    "nested.jsonl": ("[" * 100_000, "line 1 is not valid JSON.*nested over 200"),
    "array.jsonl": ('[{"text": "a"}]', "line 1 is not a JSON object"),
    "key.jsonl": (CLEAN + '{"content": "a"}', r"line 5 has no key 'text'.*data.text_key.*content"),
    "null.jsonl": (CLEAN + '{"text": null}', "line 5: 'text' is null"),
    "half.jsonl": (r'{"text": "a\ud83d"}', "line 1 .*half of a character"),
    "gbk.jsonl": (CLEAN.encode() + '{"text": "中文"}'.encode("gbk"), "line 5 is not UTF-8"),
    "zipped.jsonl": (gzip.compress(CLEAN.encode()), "compressed"),
    "blank.jsonl": ("\ufeff\r\n\n", "is empty"),
    "unzipped.jsonl.gz": (CLEAN, "gzip"),
    "cut.jsonl.gz": (gzip.compress(CLEAN.encode())[:-20], "gzip"),
    "latin.txt": ("one\r\ntwo\r\ncafé".encode("latin-1"), "line 3 is not UTF-8"),
    "utf16 without a mark.txt": ("plain".encode("utf-16-le"), "UTF-16"),
    "blank.txt": (" \n", "is empty"),
    "json.parquet": (CLEAN, "not a whole Parquet file"),
    "cut.parquet": (parquet(text=TEXTS)[:-9], "not a whole Parquet file"),
    "column.parquet": (parquet(content=TEXTS), "no column 'text'.*content"),
    "null.parquet": (parquet(text=[*TEXTS, None]), "row 5: 'text' is null"),
    "numbers.parquet": (parquet(text=[7]), "row 1: 'text' is 7"),
    "no rows.parquet": (parquet(text=pyarrow.array([], pyarrow.string())), "is empty"),
}


@pytest.mark.parametrize("name", FLAWS)
def test_a_flaw_is_named_with_its_file_and_line(tmp_path, name):
    content, cause = FLAWS[name]
    with pytest.raises(UserError, match=cause) as error:
        read(tmp_path, name, content)
    assert name in str(error.value)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 100)
    with pytest.raises(UserError, match="line 5 is longer than 100"):
        read(tmp_path, "a.jsonl", CLEAN + json.dumps({"text": "a" * 100}))


DAMAGED_LINES = [
    b'{"text": "cut',
    b'{"text": "\xff"}',
    b"\0" * 30,
    b"[]",
    b'{"id": 1}',
    b'{"text": 7}',
    b'{"text": "a", "b": ' + b"[" * 201 + b"]" * 201 + b"}",
    b'{"text": "' + "长".encode() * 1100 + b'"}',
]


@pytest.mark.parametrize("line", DAMAGED_LINES, ids=range(8))
def test_a_damaged_line_costs_only_itself_in_the_file_and_in_any_span(tmp_path, monkeypatch, line):
    monkeypatch.setattr(lines, "LONGEST_LINE", 500)
    path, half, damage = tmp_path / "a.jsonl", line + b"\r\n" + CLEAN.encode(), []
    path.write_bytes(half * 2)
    assert list(read_documents(path, "text", damage.append)) == TEXTS * 2
    for span, first in (range(len(half)), 1), (range(len(half), 2 * len(half)), 6):
        assert [text for _, _, text in read_text_lines(path, "text", span, first, damage.append)] == TEXTS
    assert [re.match(r".*a\.jsonl, line (\d)", str(error))[1] for error in damage] == ["1", "6"] * 2


def test_a_null_row_and_an_undecodable_text_file_are_damaged_records(tmp_path):
    damage = []
    for name, content, left in ("a.parquet", parquet(text=[None, "b"]), ["b"]), ("a.txt", b"\xff", []):
        (tmp_path / name).write_bytes(content)
        assert list(read_documents(tmp_path / name, "text", damage.append)) == left
    assert len(damage) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"body": "a"}\n' * 3, "no key 'text'"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-20], "not a whole gzip"),
        ("bomb.jsonl.gz", gzip.compress(b"a" * 10**6), "longer than 500"),
        ("a.jsonl", json.dumps([{"text": "a"}] * 3, indent=1).encode(), "but an array"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not UTF-8"),
    ],
    ids=range(5),
)
def test_a_mistake_about_the_whole_file_is_never_skipped(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(lines, "LONGEST_LINE", 500)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause) as error:
        list(read_documents(tmp_path / name, "text", ignore))
    assert error.type is UserError


def test_real_files_as_people_saved_them(sample_data):
    folder = sample_data / "as_saved"
    for name in "bom.jsonl", "crlf_blank_lines.jsonl", "docs.jsonl.gz", "emoji_escapes.jsonl":
        raw = gzip.decompress((folder / name).read_bytes()) if name.endswith(".gz") else (folder / name).read_bytes()
        expected = [json.loads(line)["text"] for line in raw.split(b"\n") if line.strip()]
        assert list(read_documents(folder / name, "text")) == expected and len(expected) == 6
    notepad = folder / "notepad_utf16.txt"
    assert list(read_documents(notepad, "text")) == [notepad.read_text("utf-16")]


def test_a_flipped_byte_in_parquet_with_checksums_is_refused(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["one two"]}), path, write_statistics=False, write_page_checksum=True
    )
    flip(path, path.read_bytes().index(b"two"))
    with pytest.raises(UserError, match=r"a\.parquet.*checksum"):
        list(read_documents(path, "text"))
