import hashlib
import shutil

import pytest

from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.errors import UserError
from tests.data.reading.test_records import fill, lines, listed, records
from tests.formats.uses import SAMPLES

LAYOUTS = {
    "Hugging Face": ("datasets--a--b/snapshots/1", "datasets--a--b/blobs/{}", "blobs/ab/{}"),
    "git-annex": ("set", ".git/annex/objects/{0}/{0}", ".git/annex/objects/{0}/{0}"),
}
"""The data set's folder, and where its JSON files and its others lie."""


@pytest.fixture(params=LAYOUTS)
def stored(request, tmp_path):
    """Makes a data set of links out of a folder."""
    home, small, large = LAYOUTS[request.param]

    def store(plain):
        folder = shutil.copytree(plain, tmp_path / home)
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            blob = tmp_path / (small if "json" in file.suffix else large).format(digest)
            blob.parent.mkdir(parents=True, exist_ok=True)
            file.symlink_to(file.replace(blob))
        return folder

    return store


def test_files_that_share_their_content_in_a_store_are_all_read(tmp_path, stored):
    listing = lines(listed("1.png"))
    pictures = {"a/metadata.jsonl": listing, "a/1.png": "A", "b/metadata.jsonl": listing, "b/1.png": "B"}
    folder = stored(fill(tmp_path / "plain", pictures | {"0.idx": "same", "0.bin": "0", "1.idx": "same", "1.bin": "1"}))
    assert records(folder) == [(b"A", "one", None), (b"B", "one", None)]
    assert [path.name for path in find_files(str(folder / "*.idx"), "data.train")] == ["0.idx", "1.idx"]


def test_a_prepared_folder_opens_from_a_store(tmp_path, stored):
    plain = shutil.copytree(SAMPLES / "prepared/1-images", tmp_path / "plain")
    assert Prepared(stored(plain)).count() == Prepared(plain).count()


def test_a_link_in_the_place_of_a_store_leads_nowhere(tmp_path):
    fill(tmp_path, {"own/a.png": "secret", "set/metadata.jsonl": lines(listed("a.png")), "set/.git/annex/x": ""})
    (tmp_path / "set/.git/annex/objects").symlink_to(tmp_path / "own")
    (tmp_path / "set/a.png").symlink_to(".git/annex/objects/a.png")
    with pytest.raises(UserError, match="outside this file's folder"):
        records(tmp_path / "set")


@pytest.mark.parametrize(
    ("link", "target", "pattern"),
    [
        *(("cat.txt", "id_rsa", pattern) for pattern in ("", "*.png", "cat.png")),
        *(("notes.txt", "id_rsa", pattern) for pattern in ("", "*.txt", "notes.txt")),
        *(("more", "", pattern) for pattern in ("", "*", "*/*.txt", "**/diary.txt")),
        ("keys.txt", ".config/keys.txt", ""),
        ("dog.png", "id_rsa", ""),
        ("pair.bin", "id_rsa", "*.idx"),
    ],
)
def test_a_link_to_private_files_is_refused_unless_the_user_allows_it(tmp_path, monkeypatch, link, target, pattern):
    fill(tmp_path / "own", dict.fromkeys(["id_rsa", "diary.txt", ".config/keys.txt"], "secret"))
    folder = fill(tmp_path / "set", {"cat.png": "A", "pair.idx": "0"})
    (folder / link).symlink_to(tmp_path / "own" / target)
    with pytest.raises(UserError, match=f"a link leads {folder / link} outside its data set.*ERNIE_LINKED_FOLDERS"):
        records(folder / pattern)
    monkeypatch.setenv("ERNIE_LINKED_FOLDERS", str(tmp_path / "own"))
    records(folder / pattern)


def test_a_users_folder_of_links_to_data_elsewhere_is_read(tmp_path, stored):
    files = {"a.jsonl": lines({"text": "a"}), "cat.JPEG": "A", "cat.txt": "one", "notes.txt": "text"}
    plain, mine = fill(tmp_path / "plain", files), fill(tmp_path / "mine", {".keep": ""})
    (mine / "README").symlink_to(plain / "notes.txt")
    (tmp_path / "alias").symlink_to(mine)
    for number, source in enumerate([plain, stored(plain)]):
        for name in files:
            (mine / f"{number}-{name.replace('JPEG', 'jpg')}").symlink_to(source / name)
    found = [path.name for path in find_files(str(tmp_path / "alias"), "data.train")]
    assert found == ["0-a.jsonl", "0-notes.txt", "1-a.jsonl", "1-notes.txt", "alias"]
    assert records(mine) == [(b"A", "one", None)] * 2
