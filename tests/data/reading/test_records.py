import json
import math
import re
import tarfile

import pytest

from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, Format, format_of
from megatron_ernie.data.reading.records import files_behind, read_records
from megatron_ernie.errors import UserError, ignore
from tests.support.media import cut, write_tar

PAIRS = {
    "a.png": "A",
    "a.txt": "an apple".encode("utf-16"),
    "my photo.v2.JPG": "B",
    "my photo.v2.TXT": "\ufefftwo\r\nlines\r\n",
    "火箭.wav": "C",
    "火箭.json": '\ufeff{"text": "火箭\\n", "speaker": 7}\r\n',
    "deep/a.mp4": "D",
    "deep/a.json": '{"caption": "a clip", "speaker": "Ann"}',
    "both.jpg": "E",
    "both.json": '{"url": "x", "speaker": "Bo"}',
    "both.txt": "the text",
    "long.gif": "F",
    "long.gif.txt": "by its whole name",
    ".DS_Store": "\0",
    "bare.flac": "G",
    "blank.png": "H",
    "blank.txt": "",
    "._a.png": "\0",
    "__MACOSX/._a.txt": "\0",
}
EXPECTED = [
    (b"A", "an apple", None),
    (b"B", "two\nlines", None),
    (b"C", "火箭", "7"),
    (b"D", "a clip", "Ann"),
    (b"E", "the text", "Bo"),
    (b"F", "by its whole name", None),
    (b"G", None),
    (b"H", None),
]


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def records(pattern):
    """Each record's parts, with a file as its content, and then its speaker."""
    paths = [path for path in find_files(str(pattern), "data.train") if format_of(path) in RECORD_FORMATS]
    found = [record for path in paths for record in read_records(path)]
    return [(*(part if isinstance(part, str) else part.read() for part in each.parts), each.speaker) for each in found]


def test_a_folder_and_its_tar_give_the_same_pairs(tmp_path, caplog):
    folder = fill(tmp_path / "我的 [data]", PAIRS)
    assert find_files(str(folder), "data.train") == [folder, folder / "deep"]
    assert sorted(records(folder)) == EXPECTED
    with tarfile.open(tmp_path / "packed.TAR", "w") as tar:
        tar.add(folder, ".")
    assert sorted(records(tmp_path / "packed.TAR")) == EXPECTED
    scattered = dict(sorted(PAIRS.items(), key=lambda member: member[0][::-1]))
    assert sorted(records(write_tar(tmp_path / "scattered.tar", scattered))) == EXPECTED
    assert not caplog.text


def test_a_shard_groups_by_key_follows_hard_links_and_names_what_it_leaves_out(tmp_path, caplog):
    shard = write_tar(tmp_path / "a.tar", {"7.left.jpg": "L", "7.right.jpg": "R", "7.txt": "seven", "7.cls": "3"})
    with tarfile.open(shard, "a") as tar:
        link = tarfile.TarInfo("8.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, "7.left.jpg"
        tar.addfile(link)
    assert records(shard) == [(b"L", "seven", None), (b"R", "seven", None), (b"L", None)]
    assert "7.cls" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "units", "contents"),
    [
        ("a.png", ["a.png"], b"A"),
        ("*.png", ["*.png"], b"AH"),
        ("b*", ["b*"], b"EGH"),
        ("*", [".", "deep"], b"ABCDEFGH"),
        ("**", [".", "deep"], b"ABCDEFGH"),
        ("**/*.mp4", ["deep"], b"D"),
        ("**/a.*", ["a.*", "deep"], b"AD"),
        ("my photo.v2.JPG", ["my photo.v2.JPG"], b"B"),
    ],
)
def test_a_glob_or_file_gives_just_its_media_with_their_captions(tmp_path, pattern, units, contents):
    fill(tmp_path, PAIRS)
    assert sorted(find_files(str(tmp_path / pattern), "data.train")) == sorted(tmp_path / unit for unit in units)
    assert sorted(records(tmp_path / pattern)) == [each for each in EXPECTED if each[0] in contents]


def test_in_a_mixed_folder_everything_counts_once(tmp_path, caplog):
    listed = lines(
        {"file_name": "a.png", "text": "one"}, {"file_name": ".\\more\\b.wav", "caption": "two", "speaker": "s"}
    )
    files = {"book.txt": "text", "web.jsonl": lines({"text": "x"}), "loose.png": "L", "loose.txt": "loose"}
    files |= {"set/metadata.jsonl": listed, "set/a.png": "A", "set/more/b.wav": "B", "set/stray.png": "S"}
    files |= {"pages.jsonl": lines({"content": ["see", {"image": "figures/c.png"}]}), "figures/c.png": "C"}
    write_tar(fill(tmp_path, files) / "shard.tar", {"0.png": "T", "0.txt": "tarred"})
    assert {str(path.relative_to(tmp_path)): format_of(path) for path in find_files(str(tmp_path), "data.train")} == {
        "book.txt": Format.TEXT,
        "web.jsonl": Format.JSON_LINES,
        "pages.jsonl": Format.INTERLEAVED,
        "set/metadata.jsonl": Format.METADATA,
        "shard.tar": Format.TAR,
        ".": Format.MEDIA,
    }
    expected = [("see", b"C", None), (b"A", "one", None), (b"B", "two", "s"), (b"T", "tarred", None)]
    assert records(tmp_path) == [*expected, (b"L", "loose", None)]
    assert "stray.png" in caplog.text
    assert records(tmp_path / "set/a.png") == [(b"A", "one", None)]
    behind = {name: sorted(path.name for path in files_behind(tmp_path / name)) for name in (".", "pages.jsonl")}
    assert behind == {".": ["loose.png", "loose.txt"], "pages.jsonl": ["c.png", "pages.jsonl"]}


def test_parts_may_be_written_in_long_or_short_forms(tmp_path):
    long = [{"type": "text", "text": "a"}, {"type": "image", "path": "i.png"}, {"type": "audio", "path": "x/../s.wav"}]
    short = ["a", "", {"image": "./i.png"}, {"audio": "s.wav"}]
    table = [{"text": "a", "image": None}, {"type": "image", "image": "i.png", "text": None}, {"path": "s.wav"}]
    content = lines(*({"content": parts} for parts in (long, short, table, [], "only", ["two", "texts"])))
    fill(tmp_path, {"a.jsonl": "\ufeff\r\n" + content.replace("\n", "\r\n"), "i.png": "I", "s.wav": "S"})
    assert records(tmp_path) == [("a", b"I", b"S", None)] * 3 + [("only", None), ("two\ntexts", None)]
    assert not any(record.paired for record in read_records(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    "name", ["../out.png", "x/../../out.png", "{root}/out.png", "link.png", "..\\out.png", "C:\\a.png"]
)
@pytest.mark.parametrize("listing", ["metadata.jsonl", "pages.jsonl"])
def test_a_path_may_not_leave_the_folder(tmp_path, name, listing):
    name = name.format(root=tmp_path)
    fill(
        tmp_path,
        {
            "out.png": "secret",
            f"set/{listing}": lines({"file_name": name, "caption": "", "content": [{"image": name}]}),
        },
    )
    (tmp_path / "set/link.png").symlink_to("../out.png")
    with pytest.raises(UserError, match=f"{listing}, line 1.*outside this file's folder"):
        records(tmp_path / "set")


def test_a_linked_folder_is_followed_only_where_the_user_allows_it(tmp_path, monkeypatch):
    fill(tmp_path, {"disk/a.png": "A", "disk2/b.png": "B", "set/metadata.jsonl": lines(listed("images/a.png"))})
    (tmp_path / "set/images").symlink_to("../disk")
    with pytest.raises(UserError, match="ERNIE_LINKED_FOLDERS"):
        list(read_records(tmp_path / "set/metadata.jsonl", ignore))
    monkeypatch.setenv("ERNIE_LINKED_FOLDERS", f"/elsewhere:{tmp_path / 'disk'}")
    (tmp_path / "alias").symlink_to("set")
    assert records(tmp_path / "set") == records(tmp_path / "alias") == [(b"A", "one", None)]
    (tmp_path / "disk/a.png").unlink()
    (tmp_path / "disk/a.png").symlink_to("../disk2/b.png")
    with pytest.raises(UserError, match="outside this file's folder"):
        records(tmp_path / "set")


def test_a_listing_from_pandas_gives_the_clean_captions(tmp_path):
    rows = listed("a.png") | {"speaker": 7.0}, {"file_name": "b.png", "text": math.nan, "speaker": math.nan}
    fill(tmp_path, {"a.png": "A", "b.png": "B", "metadata.jsonl": lines(*rows)})
    assert records(tmp_path) == [(b"A", "one", "7"), (b"B", None)]


def listed(name):
    return {"file_name": name, "text": "one"}


def salvaged(path):
    """The first file of each record that is left, and the messages."""
    damage = []
    return [record.parts[0].read() for record in read_records(path, damage.append)], "\n".join(map(str, damage))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("metadata.jsonl", listed),
        ("pages.jsonl", lambda name: {"content": [{"image": name}]}),
        ("tasks.jsonl", lambda name: {"prompt": "?", "answer": "1", "inputs": name}),
        (
            "chats.jsonl",
            lambda name: {"messages": [{"role": role, "content": [{"image": name}]} for role in ("user", "assistant")]},
        ),
    ],
)
def test_a_listing_goes_on_after_each_damaged_line(tmp_path, name, line):
    names = "a.png", "gone.png", "../a.png", "n" * 300 + ".png", "b.png"
    fill(tmp_path, {"a.png": "A", "b.png": "B", name: "{\n" + lines({"id": 1}, *map(line, names))})
    contents, damage = salvaged(tmp_path / name)
    assert contents == [b"A", b"B"]
    assert re.findall(rf"{name}, line (\d)", damage) == ["1", "2", "4", "5", "6"]


def test_a_tar_goes_on_after_each_damaged_member_and_leads_nowhere(tmp_path):
    fill(tmp_path, {"secret.png": "secret", "secret.txt": "secret"})
    members = {"0.png": "A", "0.json": "{", "1.txt": "alone", "../secret.png": "B", "2.png": "C", "README.txt": "?"}
    with tarfile.open(write_tar(tmp_path / "a.tar", members), "a") as tar:
        for name, kind in ("2.txt", tarfile.SYMTYPE), ("3.png", tarfile.SYMTYPE), ("4.png", tarfile.LNKTYPE):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(tmp_path / f"secret{name[1:]}")
            tar.addfile(link)
    contents, damage = salvaged(tmp_path / "a.tar")
    assert contents == [b"B"]
    assert sorted(re.findall(r"(?m)^(\S+) in .*a\.tar", damage)) == ["0.json", "1.txt", "2.txt", "3.png", "4.png"]


def test_a_picture_does_not_lose_its_caption_to_a_damaged_line_unnoticed(tmp_path):
    fill(tmp_path, {"a.png": "A", "b.png": "B", "metadata.jsonl": lines(listed("a.png")) + '{"file_name": "b.p'})
    contents, damage = salvaged(tmp_path / "*.png")
    assert contents == [b"A"] and re.search(r"b\.png .*metadata.jsonl, line 2", damage)


def test_a_tar_with_a_zeroed_header_is_not_taken_for_a_shorter_one(tmp_path):
    content = write_tar(tmp_path / "a.tar", {"0.png": "A", "1.png": "B", "2.png": "C"}).read_bytes()
    (tmp_path / "a.tar").write_bytes(content[:1024] + bytes(1024) + content[2048:])
    with pytest.raises(UserError, match="breaks off after 1 files"):
        salvaged(tmp_path / "a.tar")


def test_a_snapshot_whose_files_are_all_links_is_read(tmp_path):
    listing, picture = (f"blobs/{digit * 32}" for digit in "12")
    fill(tmp_path, {listing: lines({"file_name": "a.png", "text": "one"}), picture: "A", "snapshot/.keep": ""})
    (tmp_path / "snapshot/metadata.jsonl").symlink_to(f"../{listing}")
    (tmp_path / "snapshot/a.png").symlink_to(f"../{picture}")
    assert records(tmp_path / "snapshot") == [(b"A", "one", None)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "红色的猫".encode("gbk"), "a.txt, line 1 is not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "a.txt, line 1 has a zero byte, so it is not UTF-8"),
        ("a.json", "{", "a.json is not valid JSON"),
        ("a.json", "[]", "a.json is not a JSON object"),
        ("a.json", '{"label": "cat"}', r"a.json has no key 'text' or 'caption', only \['label'\]"),
        ("a.json", '{"text": ["cat"]}', "a.json: 'text' is .*not a string"),
        ("metadata.jsonl", '{"image": "a.png"}', "line 1 has no key 'file_name'"),
        ("metadata.jsonl", '\n{"file_name": "b.png", "text": ""}', "line 2: .*b.png does not exist"),
        ("metadata.jsonl", '{"file_name": "a.pdf", "text": ""}', "line 1: 'a.pdf' does not end as"),
        ("metadata.jsonl", "\n", "metadata.jsonl is empty"),
        ("a.jsonl", '{"content": ["a", {"type": "table"}]}', "line 1, part 2 is .*A part is"),
        ("a.jsonl", '{"content": [{"text": "a", "image": "a.png"}]}', "line 1, part 1 is .*A part is"),
        ("a.jsonl", '{"content": ["a"]}\n{"text": "b"}', "line 2 has no list under the key 'content'"),
        ("a.jsonl", b'{"content": ["a"]}\n{"content": ["\xff"]}', "line 2 is not UTF-8"),
        ("a.tar", "no tar", "a.tar is not a whole tar"),
    ],
)
def test_a_flaw_is_named_with_its_place(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        records(fill(tmp_path, {"a.png": "A", name: content}))


def test_a_tar_with_a_listing_a_link_or_a_huge_caption_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"a\.tar holds a metadata.jsonl.*Unpack"):
        records(write_tar(tmp_path / "a.tar", {"0.png": "A", "metadata.jsonl": "{}"}))
    monkeypatch.setattr("megatron_ernie.data.reading.captions.LARGEST_CAPTION_FILE", 3)
    with pytest.raises(UserError, match=r"0\.txt in .*a\.tar is over the limit"):
        records(write_tar(tmp_path / "a.tar", {"0.png": "A", "0.txt": "four"}))
    (tmp_path / "0.png").symlink_to("a.tar")
    with tarfile.open(tmp_path / "b.tar", "w") as tar:
        tar.add(tmp_path / "0.png", "0.png")
    with pytest.raises(UserError, match=r"0\.png in .*b\.tar is a link"):
        records(tmp_path / "b.tar")


@pytest.mark.parametrize("size", [1024, 1100, 1537, 2048])
def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path, size):
    shard = write_tar(tmp_path / "a.tar", {"0.png": "A", "1.png": "BB"})
    with pytest.raises(UserError, match=r"a\.tar is not a whole tar"):
        records(cut(shard, size / shard.stat().st_size))


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz", "a.tar"])
def test_a_compressed_tar_is_to_be_unpacked(tmp_path, name):
    with pytest.raises(UserError, match=f"{name} is compressed.*unpack it"):
        records(write_tar(tmp_path / name, {"0.png": "A"}, "w:gz"))


def test_the_sample_shards_hold_what_their_notes_say(sample_data):
    paths = [path for path in find_files(str(sample_data / "valid"), "data.valid") if format_of(path) is Format.TAR]
    found = {path.stem: list(read_records(path)) for path in paths}
    counts = {name: (len(each), len({record.parts[1] for record in each})) for name, each in found.items()}
    assert counts == {"clips": (48, 12), "fashion": (100, 10), "grocery": (70, 10), "words": (81, 8)}
    assert len({record.speaker for record in found["words"]}) == 11
