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
