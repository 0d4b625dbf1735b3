"""Damaged records, found when indexing or only when decoding, and failures that must not pass for them."""

import json
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.indexing.preparing import write_manifest, write_shard
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import UserError
from megatron_ernie.sequence.document import Piece
from tests.data.media import assert_same, cut_picture, fakes, index_media, media_documents, picture, words
from tests.data.support import corpus, first_epoch, flip, index, steps_of, unique_texts, write_jsonl

TEXTS = unique_texts(400)
BAD_LINES = [b'{"text": "cut', b'{"text": null}', b'{"body": "x"}', b'{"text": "\xff"}']


def with_bad_lines(path, texts):
    lines = write_jsonl(path, texts).read_bytes().splitlines()
    for number, line in enumerate(BAD_LINES):
        lines.insert(10 * number, line)
    path.write_bytes(b"\n".join(lines))
    return path


@pytest.fixture
def pictures(tmp_path):
    """Eleven sound ones, and one whose header is sound."""
    for red in range(11):
        picture(tmp_path / "pictures" / f"{red}.png", red, f"r{red:02}")
    return cut_picture(tmp_path / "pictures" / "cut.jpg", "cut").parent


def test_bad_lines_are_named_at_every_start_and_the_rest_is_trained_as_a_clean_file(tmp_path, caplog):
    path, clean = with_bad_lines(tmp_path / "a.jsonl", TEXTS), index(write_jsonl(tmp_path / "b.jsonl", TEXTS))
    for _ in range(2):
        caplog.clear()
        indexed = index(path)
        assert "skipping 4 of 404 records" in caplog.text
        assert all(f"a.jsonl, line {line}" in caplog.text for line in (1, 11, 21, 31))
    assert (indexed.damaged, clean.damaged, indexed.fingerprint) == (4, 0, clean.fingerprint)
    assert first_epoch(indexed) == steps_of(TEXTS)
    assert sorted(corpus(path).sample_texts(10**6, 0)) == sorted(TEXTS)
    assert HeldOut([str(path)], "text", None).damaged == 4


def test_more_than_the_share_is_refused_until_it_is_raised(tmp_path):
    path = with_bad_lines(tmp_path / "a.jsonl", TEXTS[:96])
    cause = r"4 of 100 records \(4\.00%\) are damaged.*data\.max_damaged=0\.01.*a\.jsonl, line 1 "
    for attempt in lambda: index(path), lambda: HeldOut([str(path)], "text", None):
        with pytest.raises(UserError, match=cause):
            attempt()
    assert index(path, max_damaged=0.04).damaged == 4


@pytest.mark.parametrize(("line", "cause"), [('{"body": "x"}', "has no key 'text'"), ("words", "is not valid JSON")])
@pytest.mark.parametrize("lines", [2, 5000])
def test_a_wholly_wrong_file_is_an_error_however_small_its_share(tmp_path, line, cause, lines):
    for number in range(20):
        write_jsonl(tmp_path / f"{number}.jsonl", TEXTS)
    (tmp_path / "wrong.jsonl").write_text(f"{line}\n" * lines)
    with pytest.raises(UserError, match=rf"wrong\.jsonl, line 1 {cause}"):
        index(tmp_path, max_damaged=0.9)


def test_a_txt_file_or_a_picture_alone_in_its_folder_is_one_record(pictures, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "gbk.txt").write_bytes("火箭".encode("gbk"))
    (tmp_path / "lone").mkdir()
    (tmp_path / "lone" / "page.png").write_text("<html>")
    assert index_media(tmp_path, max_damaged=0.1).damaged == 2
    assert len(corpus(tmp_path, max_damaged=0.1).media("image")) == 12


def test_a_file_that_cannot_be_decoded_becomes_padding_and_moves_nothing_else(pictures, tmp_path, caplog):
    whole = shutil.copytree(pictures, tmp_path / "whole")
    stream = index_media(pictures, valid=pictures).valid_stream(64, 0)
    batch = stream.batch(range(stream.sequences))
    assert batch.tally == (24, 2)
    assert [record.levelno for record in caplog.records if "cut.jpg" in record.message] == [logging.ERROR]

    documents = media_documents(stream, range(stream.sequences))
    captions = sorted(words(part) for document in documents for part in document if isinstance(part, Piece))
    assert captions == sorted([f"r{red:02}" for red in range(11)] * 2)
    Image.fromarray(np.zeros((64, 64, 3), np.uint8)).save(whole / "cut.jpg")
    sound = index_media(whole, valid=whole).valid_stream(64, 0).batch(range(stream.sequences))
    assert sound.tally == (24, 0) and batch.real.sum() == sound.real.sum() * 11 // 12


def test_the_count_and_the_batches_do_not_depend_on_the_cache_or_on_preparing(pictures, tmp_path):
    write_shard(tmp_path / "ready", "0", read_records(pictures), fakes(), DataSettings(train=pictures))
    write_manifest(tmp_path / "ready", ["0"], fakes())
    sources = index_media(pictures), index_media(pictures, cache_gib=0), index_media(tmp_path / "ready")
    first, *others = (each.train_stream(64, 0, 0) for each in sources)
    batch = first.batch(range(24))
    assert batch.tally.damaged == sum(first.batch([sample]).tally.damaged for sample in range(24)) > 0
    for other in others:
        assert_same(batch, other.batch(range(24)))


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (lambda path: path.parent.rename(path.parent.with_name("unmounted")), "Cannot read"),
        (lambda path: path.write_bytes(b""), "not what it was when it was indexed"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "not what it was when it was indexed"),
    ],
    ids=["vanished", "emptied", "short"],
)
def test_a_failure_of_the_storage_is_no_damage(tmp_path, failure, cause):
    path = picture(tmp_path / "mount" / "a.png", 1, "one")
    stream = index_media(path.parent, max_damaged=0.9).train_stream(64, 0, 0)
    failure(path)
    with pytest.raises(UserError, match=cause):
        stream.batch([0])


def test_a_missing_file_of_a_listing_is_damage(pictures):
    lines = (json.dumps({"file_name": f"{number}.png", "text": "x"}) for number in range(12))
    (pictures / "metadata.jsonl").write_text("\n".join(lines))
    assert index_media(pictures / "metadata.jsonl", max_damaged=0.1).damaged == 1


@pytest.mark.parametrize("file", ["catalogs/*/records", "media/*/parts", "media/*/captions", "classes/*/documents0"])
def test_a_flipped_bit_in_the_cache_is_named_and_the_next_start_mends_it(pictures, cache, file, monkeypatch):
    monkeypatch.setattr("megatron_ernie.data.indexing.stamps.SETTLING_SECONDS", -1)

    def start():
        return index_media({"path": pictures, "direction": "read"}).train_stream(64, 0, 0).batch(range(4))

    before = start()
    flip(path := next(cache.glob(f"*/{file}")))
    with pytest.raises(UserError, match=f"{path} fails its checksum"):
        start()
    assert_same(before, start())
