import json
import os
import resource
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from megatron_ernie.data.arrays import CHECKSUMS, write_checksums
from megatron_ernie.data.cache import read_manifest
from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.indexing.prepared import PREPARED, Prepared
from megatron_ernie.data.indexing.preparing import estimate_bytes, write_manifest, write_shard
from megatron_ernie.data.indexing.shard import ShardWriter
from megatron_ernie.data.indexing.sources import write_sources
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.formats import RECORD_FORMATS, format_of
from megatron_ernie.data.reading.readers import read_documents
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.settings import DataSettings, SourceSettings
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import train_text_tokenizer
from tests.data.media import FakeCodec, FakeVision, assert_same, fakes, index_media
from tests.data.support import START, CharacterTokenizer, corpus, flip, write_jsonl
from tests.support.media_model import random_tokenizers

SETTINGS = DataSettings(train="unused")


def documents_in(path):
    surveyed = sorted(corpus(path).survey().all_train.files, key=lambda file: file.survey.content)
    texts = [text for file in surveyed for text in read_documents(file.path, "text")]
    files = [file for file in find_files(str(path), "key") if format_of(file) in RECORD_FORMATS]
    return texts + [record for file in files for record in read_records(file)][::-1]


def prepare(path, folder, tokenizers, settings=SETTINGS):
    documents = documents_in(path)
    names = [f"{start:04}" for start in range(0, len(documents), 37)]
    for name in reversed(names):
        write_shard(folder, name, documents[int(name) : int(name) + 37], tokenizers, settings)
    write_manifest(folder, names, tokenizers)
    return folder


@pytest.fixture(scope="module")
def original(mixed, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return prepare(mixed, tmp_path_factory.mktemp("prepared"), fakes(CharacterTokenizer(0.2)))


@pytest.fixture
def prepared(original, tmp_path):
    return shutil.copytree(original, tmp_path / "prepared")


@pytest.mark.parametrize("settings", [{}, {"valid_fraction": 0.3}, {"media_variants": 2, "dropout_variants": 1}])
def test_a_prepared_folder_gives_the_batches_of_its_raw_files(mixed, original, settings):
    tokenizers = fakes(CharacterTokenizer(0.2))
    raw = index_media(mixed, fakes(CharacterTokenizer(0.2)), **settings)
    ready = index_media(original, tokenizers, **settings)
    assert_same(*(each.train_stream(128, 1, seed=3).batch(range(160), level=0.5) for each in (raw, ready)))
    assert raw.describe(128) == ready.describe(128)
    if "valid_fraction" in settings:
        streams = [each.valid_stream(128, 1) for each in (raw, ready)]
        assert_same(*(stream.batch(range(stream.sequences)) for stream in streams))
    assert tokenizers.vision.calls == tokenizers.audio.calls == []


def test_real_tokenizers_give_the_same_batches_of_real_files_and_interleaved_ones_either_way(sample_data, tmp_path):
    names = "gray.jpg", "palette.png", "animated.gif", "variable_rate.mp4", "vbr_22k.mp3"
    (tmp_path / "raw").mkdir()
    for name in names:
        shutil.copy(sample_data / "as_saved" / name, tmp_path / "raw")
    lines = ({"content": ["first", {"path": name}, "and", {"path": names[0]}]} for name in names)
    (path := tmp_path / "raw" / "web.jsonl").write_text("\n".join(map(json.dumps, lines)))
    folder = prepare(path, tmp_path / "ready", random_tokenizers(), DataSettings(train=path, media_variants=2))
    tokenizers = open_tokenizers(folder / "tokenizers")
    streams = (index_media(each, tokenizers, media_variants=2).train_stream(96, 1, 0) for each in (path, folder))
    raw, ready = (stream.batch(range(40), level=0.5) for stream in streams)
    assert {"seen/image", "seen/video", "drawn/0", "drawn/1", "heard", "spoken"} <= raw.media.keys()
    assert_same(raw, ready)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_prepared_text_validates_as_its_raw_files_with_the_tokenizer_that_it_carries(tmp_path, dropout):
    texts = [f"\ufeff{n} 火箭 rockets 🚀\r\n\0 " * (1 + n % 5) for n in range(60)]
    for part in range(3):
        write_jsonl(tmp_path / "raw" / f"{part}.jsonl", texts[part::3])
    trained = train_text_tokenizer(texts, TextTokenizerSettings(vocab_size=300, dropout=dropout))
    folder = prepare(tmp_path / "raw", tmp_path / "ready", Tokenizers(trained))
    assert corpus(tmp_path / "raw").prepared_tokenizer("text") is None
    tokenizers = open_tokenizers(corpus(folder).prepared_tokenizer("text").parent)
    both = [HeldOut([str(path)], "text", None) for path in (tmp_path / "raw", tmp_path / "read?")]
    assert_same(*(each.batch(range(each.sequences)) for each in (data.stream(tokenizers, 64) for data in both)))
    assert both[1].text_size(tokenizers.text)[1] == len("".join(texts).encode())


@pytest.mark.parametrize(
    ("kind", "other"),
    [("text", CharacterTokenizer()), ("vision", FakeVision("other")), ("audio", FakeCodec("other")), ("audio", None)],
)
def test_other_tokenizers_are_refused_by_name(prepared, kind, other):
    tokenizers = Tokenizers(**vars(fakes(CharacterTokenizer(0.2))) | {kind: other})
    with pytest.raises(UserError, match=f"another {kind} tokenizer.*tokenizers/{kind} in tokenizers.{kind}"):
        index_media(prepared, tokenizers)
    with pytest.raises(UserError, match="with other tokenizers"):
        write_manifest(prepared, sorted(path.name for path in (prepared / "shards").iterdir()), tokenizers)


def test_each_tokenizer_comes_from_a_folder_that_was_encoded_with_it(mixed, tmp_path):
    text = prepare(mixed / "text.jsonl", tmp_path / "text", Tokenizers(CharacterTokenizer(), FakeVision("unused")))
    pictures, sounds = (prepare(mixed / name, tmp_path / name, fakes()) for name in ("pictures", "sounds"))
    data = corpus([text, pictures, sounds])
    assert data.prepared_tokenizer("vision") == pictures / "tokenizers" / "vision"
    assert data.prepared_tokenizer("audio") == sounds / "tokenizers" / "audio"


def test_mirroring_must_be_as_prepared_wherever_it_shows(mixed, tmp_path):
    settings = DataSettings(train="unused", mirror_images=True)
    pictures, sounds = (prepare(mixed / name, tmp_path / name, fakes(), settings) for name in ("pictures", "sounds"))
    streams = (index_media(each, mirror_images=True).train_stream(128, 0, 0) for each in (mixed / "pictures", pictures))
    assert_same(*(stream.batch(range(40)) for stream in streams))
    with pytest.raises(UserError, match=r"pictures was prepared with data\.mirror_images=true"):
        index_media(pictures)
    assert index_media(pictures, media_variants=1).train_tokens and index_media(sounds, valid=pictures).valid_selections


def test_prepared_data_within_a_folder_is_not_taken_for_loose_files(prepared):
    write_jsonl(prepared / "removed.jsonl", ["a line about a removed document"])
    with pytest.raises(UserError, match=r"takes in the prepared data .*prepared\. Name"):
        corpus(prepared.parent)


def test_the_estimate_is_close_to_what_is_written(mixed, original):
    written = sum(path.stat().st_size for path in original.glob("shards/*/*") if path.suffix != ".json")
    estimate = estimate_bytes(documents_in(mixed), fakes(CharacterTokenizer(0.2)), SETTINGS)
    assert estimate == pytest.approx(written, rel=0.01)


def test_an_interrupted_shard_leaves_nothing_and_an_unfinished_folder_is_refused(tmp_path):
    def failing():
        yield "text"
        raise KeyboardInterrupt

    write_shard(tmp_path, "a", ["whole"], fakes(), SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        write_shard(tmp_path, "b", failing(), fakes(), SETTINGS)
    assert [path.name for path in (tmp_path / "shards").iterdir()] == ["a"]
    assert read_manifest(tmp_path / "shards/a") and not read_manifest(tmp_path / "shards/b")
    with pytest.raises(UserError, match="only partly prepared"):
        corpus(tmp_path)
    with pytest.raises(UserError, match="b is incomplete"):
        write_manifest(tmp_path, ["a", "b"], fakes())


def edit(folder, change):
    contents = PREPARED.read(folder / "prepared.json").content
    change(contents)
    PREPARED.write(folder / "prepared.json", contents)


def move_out(path):
    path.symlink_to(path.rename(path.parents[2] / "elsewhere"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / "shards/0000/train1.tokens", 8), "train1.tokens is missing, or not of"),
        (lambda folder: shutil.rmtree(folder / "shards/0037"), "0037"),
        (lambda folder: move_out(folder / "shards/0000/train0.tokens"), "train0.tokens is a link"),
        (lambda folder: move_out(folder / "shards/0000"), "0000 is a link"),
        (lambda folder: move_out(folder / "tokenizers/text"), "text is a link"),
        (lambda folder: edit(folder, lambda it: it["shards"][0].update(name="../shards/0000")), "shards.0.name"),
        (lambda folder: edit(folder, lambda it: it["shards"][0]["shards"][1].insert(0, "/a")), "shards.0.shards.1"),
        (lambda folder: edit(folder, lambda it: it["shards"][0]["bytes"].update({"../0037/parts": 8})), "is missing"),
        (lambda folder: replace(PREPARED, version=2).write(folder / "prepared.json", {}), "a newer megatron-ernie"),
        (lambda folder: flip(folder / "prepared.json", 130), r"damaged: .*prepared\.json"),
    ],
)
def test_damage_and_ways_out_of_the_folder_are_refused_at_once(prepared, damage, cause):
    damage(prepared)
    with pytest.raises(UserError, match=cause):
        corpus(prepared)


def test_a_source_that_is_a_link_out_of_its_result_is_refused(original, tmp_path):
    (tmp_path / "web").symlink_to(original)
    write_sources(tmp_path, [SourceSettings(path="web")])
    with pytest.raises(UserError, match="web is a link"):
        corpus(tmp_path)


@pytest.mark.parametrize(
    "name",
    [*(f"0000/{name}" for name in ("train0.tokens", "train0.table", "draws", "checksums")),
     *(f"0074/{name}" for name in ("parts", "captions", "encoded"))],
)  # fmt: skip
def test_a_flipped_bit_in_any_array_is_named_when_it_is_read(prepared, name):
    flip(prepared / "shards" / name)
    opened, cause = corpus(prepared, valid_fraction=0.1), f"damaged: .*{name.replace(CHECKSUMS, '.*')} fails its check"
    with pytest.raises(UserError, match=cause):
        opened.index(fakes(CharacterTokenizer(0.2))).train_stream(128, 0, 0).documents(range(300))
    with pytest.raises(UserError, match=cause):
        Prepared(prepared).count()


def sparse_corpus(folder, shards, tokenizers):
    """Each shard has 200 million positions, in the same sparse files."""
    write_shard(folder, "0", ["text"], tokenizers, SETTINGS)
    write_manifest(folder, ["0"], tokenizers)
    first, contents = folder / "shards" / "0", PREPARED.read(folder / "prepared.json").content
    (entry,) = contents["shards"]
    for name in "train0.table", "manifest.json", CHECKSUMS:
        (first / name).unlink()
    writer = ShardWriter(first, "train0", "<u2")
    writer.add_rows(np.arange(200_000) * 999, np.full(200_000, 999))
    entry["shards"][1] = writer.finish()
    os.truncate(first / "train0.tokens", 2 * 999 * 200_000)
    write_checksums(first)
    entry["bytes"] = {file.name: file.stat().st_size for file in first.iterdir()}
    for name in map(str, range(1, shards)):
        shutil.copytree(first, first.parent / name, copy_function=os.link)
        contents["shards"].append(entry | {"name": name})
    PREPARED.write(folder / "prepared.json", contents)


@pytest.mark.parametrize("shards", [300, pytest.param(10_000, marks=pytest.mark.large)])
def test_trillions_of_tokens_are_streamed_with_little_memory_and_few_open_files(tmp_path, cache, shards):
    sparse_corpus(tmp_path, shards, fakes())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 80, limits[1]))  # noqa: PTH208
    try:
        indexed = index_media(tmp_path)
        stream = indexed.train_stream(2048, 1, seed=0)
        tracemalloc.start()
        batch = stream.batch([0, 10**6, 10**8, 10**9, 10**15])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert stream.batch(range(200)).real.all()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert indexed.train_tokens == shards * 2 * 10**8
    assert (batch.tokens == START).sum(1).min() >= 2
    assert peak < 2**22 and not cache.exists()
