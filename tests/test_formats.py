import errno
import json
from pathlib import Path

import pytest

from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing, writing
from megatron_ernie.formats import DamagedError, Format

THING = Format("thing", version=1, remedy="Make it again.")
CONTENT = {"empty": "", "nested": {"ratio": 0.1 + 0.2, "text": "a\n}\n中"}}


@pytest.fixture
def record(tmp_path):
    with publishing(tmp_path / "thing") as draft:
        (draft / "inner").mkdir()
        (draft / "inner/data.bin").write_bytes(b"0123")
        THING.write(draft / "thing.json", CONTENT, covers=draft.rglob("*"), payload=b"\x00\n}\n\xff")
    return tmp_path / "thing/thing.json"


def test_a_record_gives_back_what_was_written(record):
    found = THING.read(record)
    found.verify()
    assert (found.content, found.payload, list(found.sums)) == (CONTENT, b"\x00\n}\n\xff", ["inner/data.bin"])


@pytest.mark.parametrize("name", ["thing.json", "inner/data.bin"])
def test_every_flipped_byte_and_every_cut_is_damage_that_names_the_file(record, name):
    file = record.parent / name
    whole = file.read_bytes()
    for at in range(len(whole)):
        for changed in (whole[:at], *(whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :] for bits in (1, 32))):
            file.write_bytes(changed)
            with pytest.raises(DamagedError, match=f"{name} .* Make it again"):
                THING.read(record).verify()
    file.unlink()
    with pytest.raises(DamagedError, match=f"{name} is missing"):
        THING.read(record)


def test_a_newer_version_is_no_damage(record):
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="newer megatron-ernie") as caught:
        THING.read(record)
    assert not isinstance(caught.value, DamagedError)


def test_failing_storage_is_no_damage(record, monkeypatch):
    def fail(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(UserError, match="Stale file handle") as caught:
        THING.read(record)
    assert not isinstance(caught.value, DamagedError)


def test_a_record_cannot_cover_files_outside_its_folder(record):
    THING.write(record, {"covers": {"../other": [0, ""]}})
    with pytest.raises(DamagedError, match="outside its folder"):
        THING.read(record)


def test_a_failed_write_leaves_the_old_folder_and_no_draft(record):
    with pytest.raises(UserError, match="No space"), writing(record.parent), publishing(record.parent) as draft:
        (draft / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")
    THING.read(record).verify()
    assert list(record.parent.parent.iterdir()) == [record.parent]
