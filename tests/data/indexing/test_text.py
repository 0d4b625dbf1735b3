import errno
import gzip
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bundle import Tokenizers
from tests.data.support import (
    CharacterTokenizer,
    corpus,
    first_epoch,
    flip,
    index,
    steps_of,
    unique_texts,
    write_jsonl,
)

TEXTS = unique_texts(60)


@pytest.fixture(params=["young", "settled"])
def file_age(request, monkeypatch):
    """Young files are hashed at every start. Settled ones are trusted while their times stand."""
    monkeypatch.setattr("megatron_ernie.data.indexing.stamps.SETTLING_SECONDS", 1e9 if request.param == "young" else -1)
    return request.param


def test_text_is_tokenized_once_and_nothing_is_written_beside_it(tmp_path, cache, file_age, monkeypatch):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", TEXTS), CharacterTokenizer()
    index(path)
    again = corpus(path)
    monkeypatch.delattr("megatron_ernie.data.indexing.survey.read_documents")
    assert first_epoch(again.index(Tokenizers(tokenizer))) == steps_of(TEXTS)
    assert tokenizer.batch_sizes == []
    assert list(tmp_path.iterdir()) == [path] and list(cache.rglob("*.tokens"))


def test_a_file_changed_behind_its_size_and_time_is_not_served_stale(tmp_path, file_age):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    before, stat = index(path), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        write_jsonl(path, ["new"])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert first_epoch(index(path)) == steps_of(["new"])
    assert index(path).fingerprint != before.fingerprint


def test_another_tokenizer_or_text_key_is_not_served_stale(tmp_path, file_age):
    path, other = tmp_path / "a.jsonl", CharacterTokenizer(name="other")
    path.write_text('{"text": "one", "title": "two"}')
    assert index(path).fingerprint != index(path, other).fingerprint
    assert other.batch_sizes == [3]
    assert first_epoch(index(path, text_key="title")) == steps_of(["two"])


def test_the_stream_depends_on_neither_names_nor_formats_nor_the_cache(tmp_path):
    for name, texts in ("a", TEXTS[:20]), ("b", TEXTS[20:]):
        write_jsonl(tmp_path / "first" / f"{name}.jsonl", texts)
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / "z.jsonl.gz").write_bytes(gzip.compress((tmp_path / "first" / "a.jsonl").read_bytes()))
    shutil.copy(tmp_path / "first" / "b.jsonl", tmp_path / "second" / "y.jsonl")

    first, second = (
        index(tmp_path / name, CharacterTokenizer(0.2), cache_dir=tmp_path / f"{name} cache", valid_fraction=0.1)
        for name in ("first", "second")
    )
    assert first.fingerprint == second.fingerprint
    assert torch.equal(*(indexed.train_stream(16, 0, 0).batch(range(300)).tokens for indexed in (first, second)))
    assert list((tmp_path / "second cache").rglob("*.tokens"))


def test_ids_past_16_bits_are_kept(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a🚀"])
    assert first_epoch(index(path, CharacterTokenizer(vocab_size=200_000))) == steps_of(["a🚀"])


def test_text_is_tokenized_in_bounded_batches_with_progress(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ernie.data.indexing.text.BATCH_CHARACTERS", 100)
    tokenizer, heard = CharacterTokenizer(), []
    indexed = corpus(write_jsonl(tmp_path / "a.jsonl", TEXTS)).index(
        Tokenizers(tokenizer), lambda *news: heard.append(news)
    )
    shares = [share for name, share in heard if name == "Indexing data"]
    assert first_epoch(indexed) == steps_of(TEXTS)
    assert max(tokenizer.batch_sizes) < 130
    assert shares == sorted(shares) and shares[0] < 0.2 and shares[-1] == 1


def test_a_file_that_changes_during_indexing_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    with pytest.raises(UserError, match=r"a\.jsonl changed while"):
        corpus(path).index(Tokenizers(CharacterTokenizer()), lambda *_: write_jsonl(path, ["new"]))
    assert first_epoch(index(write_jsonl(path, ["old"]))) == steps_of(["old"])


def test_ranks_that_ask_at_once_tokenize_each_document_once_between_them(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ernie.data.indexing.text.BUNDLE_CHARACTERS", 1)
    for part in range(10):
        write_jsonl(tmp_path / f"{part}.jsonl", TEXTS[part::10])
    tokenizer = CharacterTokenizer()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: index(tmp_path, tokenizer), range(4)))
    assert all(first_epoch(indexed) == steps_of(TEXTS) for indexed in results)
    assert sum(tokenizer.batch_sizes) == sum(map(len, TEXTS))


def test_a_killed_build_leaves_neither_a_lock_nor_half_an_index(tmp_path, cache, pytestconfig):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    script = (
        "import os, sys; from tests.data.support import *\n"
        "tokenizers = Tokenizers(CharacterTokenizer())\n"
        "corpus(sys.argv[1]).index(tokenizers, lambda name, _: 'Index' in name and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, path], cwd=pytestconfig.rootpath).returncode == -signal.SIGKILL
    assert list(cache.rglob("*.draft/*.tokens"))
    assert first_epoch(index(path)) == steps_of(TEXTS)
    assert not list(cache.rglob("*.draft"))


@pytest.mark.parametrize("name", ["train0.tokens", "train0.table", "manifest.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 16)], ids=["removed", "cut"])
def test_a_damaged_index_is_built_again(tmp_path, cache, name, damage):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    index(path)
    damage(next(cache.glob(f"*/indexes/*/{name}")))
    assert first_epoch(index(path)) == steps_of(TEXTS)


@pytest.mark.parametrize("name", ["train0.tokens", "train0.table", "checksums"])
def test_a_flipped_bit_in_an_index_is_named_and_the_next_start_builds_it_again(tmp_path, cache, name):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    index(path)
    flip(next(cache.glob(f"*/indexes/*/{name}")))
    with pytest.raises(UserError, match=r"index is damaged: .*train0\..* fails its checksum\. Start the same command"):
        first_epoch(index(path))
    assert first_epoch(index(path)) == steps_of(TEXTS)


@pytest.mark.parametrize("kind", ["surveys", "indexes"])
def test_an_entry_with_a_flipped_bit_in_its_manifest_is_built_again(tmp_path, cache, kind, file_age):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    before = index(path)
    flip(manifest := next(cache.glob(f"*/{kind}/*/manifest.json")))
    damaged, after = manifest.read_bytes(), index(path)
    assert manifest.read_bytes() != damaged
    assert (after.fingerprint, first_epoch(after)) == (before.fingerprint, steps_of(TEXTS))


def test_a_full_disk_is_named_and_leaves_nothing_to_trust(tmp_path, cache):
    path, limits = write_jsonl(tmp_path / "a.jsonl", TEXTS), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(UserError, match=rf"indexes could not be written: {os.strerror(errno.EFBIG)}.*cache_dir"):
            index(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache.rglob("*.tokens"))
    assert first_epoch(index(path)) == steps_of(TEXTS)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    with pytest.raises(UserError, match=r"could not be written.*data\.cache_dir"):
        index(path, cache_dir=path / "cache")


def test_many_tiny_files_share_a_shard(tmp_path, cache):
    texts = unique_texts(1000)
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, encoding="utf-8")
    tokenizer = CharacterTokenizer()
    assert first_epoch(index(tmp_path, tokenizer)) == steps_of(texts)
    assert len(tokenizer.batch_sizes) == len(list(cache.rglob("*.tokens"))) == 1


def test_many_shards_need_few_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ernie.data.indexing.text.BUNDLE_CHARACTERS", 1)
    texts = unique_texts(200)
    for number, text in enumerate(texts):
        write_jsonl(tmp_path / f"{number}.jsonl", [text])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 80, limits[1]))  # noqa: PTH208
    try:
        assert first_epoch(index(tmp_path), seq_len=4096) == steps_of(texts)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
