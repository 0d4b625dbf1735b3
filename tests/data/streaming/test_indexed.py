"""Streams of text and media together."""

import gc
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.errors import UserError
from megatron_ernie.media.probe import probe
from megatron_ernie.sequence.document import Piece
from megatron_ernie.tokenizers.bundle import Tokenizers
from tests.data.media import (
    FakeVision,
    assert_same,
    class_of,
    fakes,
    index_media,
    media_documents,
    picture,
    positions_by_class,
    words,
    write_tar,
)
from tests.data.support import END, CharacterTokenizer, corpus, index, unique_texts, write_jsonl

CLASSES = {"text", *(name for kind in ("image", "video", "audio") for name in (f"{kind}>text", f"text>{kind}"))}


def captions(documents):
    return Counter((class_of(each), words(part)) for each in documents for part in each if isinstance(part, Piece))


def shares(stream, samples=512):
    counts = positions_by_class(stream.documents(range(samples)))
    return {name: count / counts.total() for name, count in counts.items()}


def test_weights_count_real_positions_and_a_path_may_have_one_for_each_direction(mixed):
    entries = [
        {"path": mixed / "text.jsonl", "weight": 3},
        {"path": mixed / "pictures", "weight": 1, "direction": "read"},
        {"path": mixed / "pictures", "weight": 4, "direction": "generate"},
        {"path": mixed / "sounds", "weight": 2, "direction": "read"},
    ]
    indexed = index_media(entries)
    expected = {"text": 0.3, "image>text": 0.1, "text>image": 0.4, "audio>text": 0.2}
    assert shares(indexed.train_stream(256, 0, seed=0)) == pytest.approx(expected, rel=0.01)
    # A picture takes 4 positions, and its caption 4.
    assert "image>text: 40 documents, 320 positions, 10.0% of the mixture" in indexed.describe(256)


def test_without_weights_each_class_of_a_mixed_folder_counts_by_its_size(mixed):
    sizes = {"media_variants": 1, "prompt_dropout": 0}
    indexed = index_media([mixed, mixed / "pictures"], valid=mixed, **sizes)
    valid = indexed.valid_stream(256, 0)
    assert indexed.train_tokens == positions_by_class(valid.documents(range(valid.sequences))).total()
    assert shares(indexed.train_stream(256, 0, seed=0), 1024) == pytest.approx(shares(valid, valid.sequences), rel=0.03)


def test_a_sample_is_the_same_in_any_batch_order_thread_or_cache_size(mixed):
    stream = index_media(mixed).train_stream(128, 1, seed=1)
    samples = [*range(20), -1, 10**14]
    together = stream.batch(samples, level=0.5)
    other = index_media(mixed, cache_gib=0).train_stream(128, 1, seed=1)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda sample: other.batch([sample], level=0.5), samples[::-1]))[::-1]
    for first, second in zip(together.split(1), alone, strict=True):
        # Only a batch with a generated clip has a second interval.
        assert first.intervals[:, :, :1].equal(second.intervals[:, :, :1])
        assert_same(type(first)(**vars(first) | {"intervals": second.intervals, "tally": second.tally}), second)
    assert not index_media(mixed).train_stream(128, 1, seed=2).batch(samples).tokens.equal(together.tokens)


def test_the_stream_follows_content_and_not_names_or_formats(mixed, tmp_path):
    folder, tar = index_media(mixed / "sounds"), index_media(write_tar(tmp_path / "other.tar", mixed / "sounds"))
    assert folder.fingerprint == tar.fingerprint
    assert_same(*(each.train_stream(128, 0, 0).batch(range(30)) for each in (folder, tar)))
    others = [
        index_media({"path": mixed / "sounds", "direction": "read"}),
        index_media(mixed / "sounds", media_variants=2),
        index_media(mixed / "sounds", valid_fraction=0.2),
    ]
    assert len({each.fingerprint for each in (folder, *others)}) == 4


@pytest.mark.parametrize("settling", [-1, 1e9], ids=["settled", "young"])
def test_media_are_probed_once_and_a_changed_file_or_caption_is_noticed(tmp_path, monkeypatch, settling):
    monkeypatch.setattr("megatron_ernie.data.indexing.stamps.SETTLING_SECONDS", settling)
    probed = []
    monkeypatch.setattr("megatron_ernie.media.probe.probe", lambda file: probed.append(file) or probe(file))
    picture(tmp_path / "a.png", 1, "old")
    fingerprints = [index_media(tmp_path).fingerprint for _ in range(2)]
    assert len(probed) == 1
    for text, size in ("newer", (16, 16)), (None, (20, 30)):
        picture(tmp_path / "a.png", 1, text, size)
        fingerprints.append(index_media(tmp_path).fingerprint)
    assert len(set(fingerprints)) == 3


def test_held_out_records_reach_neither_direction_nor_any_tokenizer(mixed):
    indexed, data = (make(mixed / "pictures", valid_fraction=0.25) for make in (index_media, corpus))
    valid = indexed.valid_stream(128, 0)
    held_out = captions(media_documents(valid, range(valid.sequences)))
    names = {name for _, name in held_out}
    kept = {name for _, name in captions(media_documents(indexed.train_stream(128, 0, 0), range(100)))} - {""}
    assert held_out == Counter((kind, name) for kind in ("image>text", "text>image") for name in names)
    assert 4 <= len(names) <= 16 and len(names | kept) == 40 and not names & kept
    assert set(data.sample_texts(10**6, 0)) == kept
    for is_valid, expected in (True, names), (False, kept):
        assert {file.path.stem for file, _ in data.media("image", is_valid)} == expected


def test_validation_has_every_document_once_in_each_direction_and_every_class_at_its_start(mixed):
    stream = index_media(mixed, valid=mixed).valid_stream(128, 0)
    counts = captions(media_documents(stream, range(stream.sequences)))
    assert set(counts.values()) == {1} and len(counts) == 2 * (40 + 12 + 3)
    assert positions_by_class(stream.documents(range(5))).keys() == CLASSES
    assert shares(stream, stream.sequences // 2) == pytest.approx(shares(stream, stream.sequences), abs=0.1)

    held_out = HeldOut([str(mixed)], "text", None)
    assert_same(*(each.batch(range(stream.sequences)) for each in (stream, held_out.stream(fakes(), 128))))
    assert sorted((file.path.stem, text) for file, text in held_out.transcripts()) == [
        (f"s{n:02}",) * 2 for n in range(12)
    ]


def test_a_stage_has_its_own_weights_by_name_or_path(mixed):
    text, sounds = str(mixed / "text.jsonl"), str(mixed / "sounds")
    for name in None, "speech":
        indexed = index_media([text, {"path": sounds, "name": name, "direction": "read"}, mixed / "pictures"])
        stream = indexed.train_stream(128, 0, 0, {text: 3, name or f"{sounds}/": 1, str(mixed / "pictures"): 0})
        assert shares(stream, 256) == pytest.approx({"text": 0.75, "audio>text": 0.25}, rel=0.02)
    for weights, cause in ({"speach": 1}, "speach, which is no entry.*speech"), ({text: 0}, "above 0"):
        with pytest.raises(UserError, match=cause):
            indexed.train_stream(128, 0, 0, weights)


def test_a_mixture_by_class_gives_each_its_share_whatever_the_entries_weigh(mixed):
    entries = [{"path": mixed / name, "weight": n} for n, name in enumerate(("text.jsonl", "pictures", "sounds"), 1)]
    indexed = index_media(entries)
    weights = {"text": 4, "image>text": 1, "text>image": 3, "audio>text": 2, "text>audio": 0, "text>video": 7}
    expected = {"text": 0.4, "image>text": 0.1, "text>image": 0.3, "audio>text": 0.2}
    assert shares(indexed.train_stream(256, 0, 0, weights)) == pytest.approx(expected, rel=0.01)
    for wrong, cause in ({"text": 1}, "class image>text, and the mixture no"), (dict.fromkeys(CLASSES, 0), "0 to all"):
        with pytest.raises(UserError, match=cause):
            indexed.train_stream(256, 0, 0, wrong)


def test_within_a_class_the_entries_keep_their_proportions(tmp_path):
    paths = [write_jsonl(tmp_path / f"{letter}.jsonl", [letter * 31] * 9) for letter in "ab"]
    indexed = index([{"path": path, "weight": weight} for path, weight in zip(paths, (3, 1), strict=True)])
    tokens = indexed.train_stream(32, 0, 0, {"text": 1}).batch(range(40)).tokens
    assert (tokens == ord("a")).sum() == 3 * (tokens == ord("b")).sum() > 0


def test_a_mixture_by_class_leaves_text_in_one_source_where_a_file_counts_once(tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", unique_texts(30, first=1000 + 20_000 * n)) for n in range(2)]
    indexed = index([tmp_path, paths[0]])
    assert_same(*(indexed.train_stream(32, 0, 0, weights).batch(range(20)) for weights in (None, {"text": 1})))


def test_a_stage_goes_on_in_the_text_where_the_last_stopped_even_at_another_length(tmp_path):
    paths = [str(write_jsonl(tmp_path / f"{n}.jsonl", unique_texts(600, first=1000 + 20_000 * n))) for n in range(2)]
    indexed, weights = index([{"path": path, "weight": 1} for path in paths]), {paths[0]: 3, paths[1]: 1}
    first = indexed.train_stream(16, 0, 0, weights, longest=64).batch(range(400))
    second = indexed.train_stream(64, 0, 0, earlier=[(6400, 16, weights)], longest=64).batch(range(100))
    before, after = (set(batch.targets.flatten().tolist()) for batch in (first, second))
    assert len(after) > 5000 and before & after == {END}


@pytest.mark.parametrize("seq_len", [70, 100])
def test_a_stage_goes_on_in_the_media_where_the_last_stopped_however_full_its_sequences(tmp_path, seq_len):
    path = picture(tmp_path / "a.png", 1)
    lines = (json.dumps({"file_name": path.name, "text": f"{number:03}" * 10}) for number in range(520))
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    indexed = index_media({"path": tmp_path / "metadata.jsonl", "direction": "read"}, media_variants=1)
    first = indexed.train_stream(seq_len, 0, 0)
    window = first._windows.sequences
    before = captions(media_documents(first, range(window)))
    second = indexed.train_stream(70, 0, 0, earlier=[(window * seq_len, seq_len, None)])
    after = captions(media_documents(second, range(128)))
    assert len(before) > 170 and len(after) > 250 and not before & after
    # Together they are the beginning of the class's tape, without a gap.
    unbroken = indexed.train_stream(70, 0, 0)._windows._classes[0].tape.take(0, 35 * (len(before) + len(after)))
    rows = indexed.mixture(70)[0].media.documents(0).take(unbroken[0][1].astype(int))["row"]
    assert {text for _, text in before | after} == {f"{row // 2:03}" * 10 for row in rows}


def test_each_encoder_is_called_once_a_batch_and_never_again_for_what_is_kept(mixed):
    tokenizers, service = fakes(), FakeVision()
    stream = corpus(mixed, media_variants=2).index(tokenizers, encoders={"vision": service}).train_stream(256, 0, 0)
    assert_same(stream.batch(range(8)), index_media(mixed, media_variants=2).train_stream(256, 0, 0).batch(range(8)))
    assert (len(service.calls), len(tokenizers.audio.calls), tokenizers.vision.calls) == (1, 1, [])
    for first in range(8, 200, 8):
        stream.documents(range(first, first + 8))
    assert (sum(service.calls), sum(tokenizers.audio.calls)) == (2 * 43, 2 * 12)
    with pytest.raises(UserError, match="vision service has another tokenizer"):
        corpus(mixed).index(tokenizers, encoders={"vision": FakeVision("other")})


def test_the_memory_for_encoded_media_is_bounded(mixed):
    tokenizers, each = fakes(), 16 * 21 * 2
    stream = index_media(mixed / "pictures", tokenizers, media_variants=1, cache_gib=20 * each / 2**30).train_stream(
        4096, 0, 0
    )
    for _ in range(2):
        stream.documents(range(4))
    assert tokenizers.vision.calls[0] == 40 and 20 <= tokenizers.vision.calls[1] < 35


def test_open_files_and_memory_stay_flat_over_thousands_of_samples(mixed):
    stream = index_media(mixed, media_variants=1).train_stream(64, 1, 0)

    def usage(first):
        for sample in range(first, first + 1200, 4):
            stream.batch(range(20 * sample, 20 * sample + 4))
        gc.collect()
        return len(os.listdir("/dev/fd")), sys.getallocatedblocks()  # noqa: PTH208

    (files, blocks), (files_later, blocks_later) = usage(0), usage(1200)
    assert files_later <= files and blocks_later - blocks < 300


def test_media_without_their_tokenizer_are_refused(mixed):
    with pytest.raises(UserError, match=r"p00\.png needs the vision tokenizer"):
        index_media(mixed / "pictures", Tokenizers(CharacterTokenizer()))


def test_media_are_listed_without_torch(mixed):
    script = (
        "import sys; from megatron_ernie.data.corpus import Corpus, DataSettings\n"
        "data = Corpus(DataSettings(train=sys.argv[1]))\n"
        "print(*sorted(data.modalities), len(data.media('video')), 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, mixed], text=True) == "audio image text video 3 False\n"
    )
