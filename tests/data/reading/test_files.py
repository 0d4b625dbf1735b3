import pytest

from megatron_ernie.data.reading.files import find_files
from megatron_ernie.errors import UserError

DATA = ["B.TXT", "a [1].jsonl", "deep/c.jsonl.gz", "deep/d.parquet", "pair.v1.idx"]
CLUTTER = ["pair.v1.bin", ".DS_Store", "._a [1].jsonl", ".ipynb_checkpoints/a.jsonl", "__MACOSX/deep/._c.jsonl.gz"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "我的 data [v2]"
    for name in DATA + CLUTTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    return folder


def found(folder, pattern=""):
    return [str(path.relative_to(folder)) for path in find_files(str(folder / pattern), "data.train")]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", DATA),
        ("*", DATA),
        ("**", DATA),
        ("a [1].jsonl", ["a [1].jsonl"]),
        ("*.jsonl", ["a [1].jsonl"]),
        ("**/*.parquet", ["deep/d.parquet"]),
        ("deep/[cx].*", ["deep/c.jsonl.gz"]),
        *((f"pair.v1{ending}", ["pair.v1.idx"]) for ending in ("", ".bin", ".idx", "*")),
    ],
)
def test_a_file_folder_glob_or_prefix_finds_each_visible_file_once(folder, pattern, expected, caplog):
    assert found(folder, pattern) == expected
    assert not caplog.text


def test_paths_may_be_relative_or_start_at_home(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    for pattern in "*.TXT", "~/B.TXT", "deep/../B.TXT":
        assert [path.resolve() for path in find_files(pattern, "data.train")] == [folder / "B.TXT"]


def test_allowed_linked_folders_are_followed_but_not_in_circles(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ERNIE_LINKED_FOLDERS", str(tmp_path / "elsewhere"))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "e.txt").write_text("x")
    (folder / "z").symlink_to(tmp_path / "elsewhere")
    (folder / "deep" / "up").symlink_to(folder)
    assert found(folder) == [*DATA, "z/e.txt"]


def test_files_that_are_left_out_are_named(folder, caplog):
    (folder / "more.csv").write_text("x")
    assert found(folder) == DATA
    assert "more.csv" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("missing.jsonl", "data.train: .*missing.jsonl does not exist"),
        ("*.json", "matches no file"),
        ("empty.txt", "empty.txt is empty"),
        ("", "empty.txt is empty"),
        ("other/table.csv", "table.csv is not in a known format.*jsonl"),
        ("other", "other holds no data file"),
        ("other/lone", r"lone holds no data file.*\.idx"),
        ("links", "Cannot read .*gone.txt: No such file"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(folder, pattern, cause):
    (folder / "other").mkdir()
    (folder / "links").mkdir()
    (folder / "empty.txt").touch()
    (folder / "other" / "table.csv").write_text("x")
    (folder / "other" / "lone.bin").write_text("x")
    (folder / "links" / "gone.txt").symlink_to("nowhere")
    with pytest.raises(UserError, match=cause):
        found(folder, pattern)
