import gzip
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from benchmarks.ranks import run_ranks
from megatron_ernie.config import read_config
from megatron_ernie.data.curation import run
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.inspection import inspect_files
from megatron_ernie.data.reading.synthetic import images, sounds, write_shard
from megatron_ernie.data.streaming.mixture import CLASSES
from megatron_ernie.errors import UserError
from megatron_ernie.media.write import save_sound
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from tests.data.curation.support import OFF, Interrupting, Screen, config, contents, lines_of, prepare, prose
from tests.data.support import corpus, write_jsonl

ONE_VARIANT = {"media_variants": 1}


@pytest.fixture
def tokenizers():
    """Untrained ones, where a run keeps them."""
    vision = VisionArchitecture(stride=4, scales=(1, 2), bits=(4,), widths=(8,), blocks=1, vit_width=32, vit_layers=1)
    audio = AudioArchitecture(levels=2, codebook_size=8, width=8, layers=1)
    bundle = Tokenizers(
        BpeTokenizer([(0, 101), (0, 32), (258, 259)], 0.3), VisionTokenizer(vision).eval(), AudioCodec(audio).eval()
    )
    bundle.save(Path("trained/tokenizers"))
    return bundle


@pytest.mark.parametrize(
    "train",
    [
        "data",
        ["data/a.jsonl", "data/images.tar", "data/more", {"path": "data/sounds.tar", "direction": "generate"}],
        ["data/images.tar", "data/a.jsonl", "data/more", "data/sounds.tar"],
        [
            {"path": "data/more", "weight": 3},
            {"path": "data/a.jsonl", "weight": 1, "name": "a"},
            {"path": "data/*.tar", "weight": 2, "direction": "read"},
        ],
    ],
    ids=["folder", "list", "media-first", "weights"],
)
def test_with_no_filter_the_result_gives_the_raw_files_batches(tokenizers, train):
    texts = prose(30, 60)
    write_jsonl(Path("data/a.jsonl"), [*texts[:12], "", " ", texts[0], "中文\u2028，", *texts[12:15]])
    Path("data/a.jsonl").write_bytes(b"\xef\xbb\xbf" + Path("data/a.jsonl").read_bytes().replace(b"\n", b"\r\n\n"))
    gzipped = write_jsonl(Path("data/more/b.jsonl.gz"), texts[15:20])
    gzipped.write_bytes(gzip.compress(gzipped.read_bytes()))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[20:28]}), "data/more/c.parquet", row_group_size=2)
    for number, text in enumerate(texts[28:]):
        Path(f"data/more/{number}.txt").write_text(text)
    write_shard(Path("data/images.tar"), images(5))
    write_shard(Path("data/sounds.tar"), sounds(3))
    shared = {"media_variants": 2, "dropout_variants": 2, "valid_fraction": 0.1}
    assert not prepare(train, data=shared, tokenizers="trained", chunk_bytes=400, **OFF)

    raw, prepared = (corpus(each, **shared).index(tokenizers) for each in (train, "out"))
    for stream in (
        lambda data: data.train_stream(64, 1, seed=3).batch(range(40)),
        lambda data: data.train_stream(64, 1, 3, dict.fromkeys(CLASSES, 1)).batch(range(20)),
        lambda data: data.valid_stream(64, 1).batch([0]),
    ):
        torch.testing.assert_close(stream(prepared).tensors(), stream(raw).tensors(), rtol=0, atol=0)


def test_a_run_on_the_result_has_the_tokenizer_and_the_losses_of_one_on_the_raw_files(job):
    raw = job.config()
    prepare("corpus.jsonl", data={"valid_fraction": 0.1}, tokenizers=raw.tokenizers, seed=raw.run.seed, **OFF)
    folders = job.train("train.steps=2"), job.train("train.steps=2", "data.train=out", "run.dir=other")
    first, second = (
        [(line["loss"], line.get("valid/loss")) for line in lines_of(each / "metrics.jsonl")] for each in folders
    )
    assert first == second


def test_a_result_of_several_sources_is_evaluated_and_inspected_as_all_of_them(texts):
    prepare([{"path": "a.jsonl", "weight": 2}, {"path": "test.jsonl", "weight": 1}], **OFF)
    tokenizer = open_tokenizers(Path("out/tokenizers")).text
    raw, ready = (HeldOut(paths, "text", None).text_size(tokenizer) for paths in (["a.jsonl", "test.jsonl"], ["out"]))
    assert raw == ready
    found = {each["path"]: each["documents"] for each in inspect_files("out", "text", pytest.fail)}
    assert found == {"out/0-a": len(lines_of("a.jsonl")), "out/1-test": len(lines_of("test.jsonl"))}
    with pytest.raises(UserError, match="tokenized already"):
        prepare("out", "again")


def test_weights_are_not_lost_beside_other_entries(texts):
    prepare([{"path": "a.jsonl", "weight": 2}, {"path": "test.jsonl", "weight": 1}], **OFF)
    with pytest.raises(UserError, match="an entry: out/0-a, out/1-test"):
        corpus(["out", "a.jsonl"])


def test_copies_of_media_and_bad_media_go_and_distinct_ones_stay(tokenizers):
    random, folder = np.random.default_rng(0), Path("media")
    folder.mkdir()
    photo, other = (
        Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((160, 120)) for _ in "ab"
    )
    marked = photo.copy()
    marked.paste("white", (60, 40, 85, 65))
    pictures = {
        "a.png": photo, "b.png": other, "c.png": photo, "d.jpg": photo.resize((96, 72)), "e.png": marked,
        "f.png": photo.resize((8, 8)), "g.png": other.resize((400, 20)), "h.jpg": other.rotate(90),
        "i.png": Image.new("RGB", (20, 20), "red"), "j.png": Image.new("RGB", (20, 20), "blue"),
    }  # fmt: skip
    for name, picture in pictures.items():
        picture.save(folder / name)
        (folder / name).with_suffix(".txt").write_text("猫")
    (folder / "h.jpg").write_bytes((folder / "h.jpg").read_bytes()[:-700])
    for name, samples in {"k.wav": 4000, "l.wav": 4000, "m.wav": 100}.items():
        save_sound(folder / name, np.sin(np.arange(samples, dtype=np.float32)))
    documents = [[*prose(1), {"image": f"media/{name}.png"}] for name in "aba"]
    write_jsonl(Path("pages.jsonl"), documents, key="content")

    media = {
        "vision": "trained",
        "audio": "trained/tokenizers/audio",
        "text": {"vocab_size": 260, "phrase_length": None},
    }
    removed = prepare(["media", "pages.jsonl"], data=ONE_VARIANT | {"max_damaged": 0.1}, tokenizers=media)
    assert {where: (line["step"], line["reason"]) for where, line in removed.items()} == {
        "media/c.png": ("exact duplicates", "image"),
        "media/d.jpg": ("near duplicates", "image"),
        "media/f.png": ("media size", "too small"),
        "media/g.png": ("media size", "too narrow"),
        "media/h.jpg": ("damaged records", "cannot be decoded"),
        "media/l.wav": ("exact duplicates", "audio"),
        "media/m.wav": ("media size", "too short"),
        "pages.jsonl, line 3": ("exact duplicates", "text"),
    }


def test_small_real_pictures_of_the_same_things_stay(tokenizers, sample_data):
    shards = [sample_data / f"valid/{name}.tar" for name in ("fashion", "grocery")]
    assert not prepare(shards, data=ONE_VARIANT, tokenizers="trained")


def test_media_without_a_tokenizer_are_refused_with_the_command_that_trains_one(tokenizers):
    write_shard(Path("images.tar"), images(2))
    with pytest.raises(UserError, match="ernie tokenizer train vision CONFIG"):
        prepare("images.tar")
    assert not prepare("images.tar", tokenizers="trained")


def _prepare_on_rank(world, folder, settings):
    os.chdir(folder)
    run.prepare(settings, world, Screen())


def test_ranks_give_the_result_of_one_process(texts):
    assert len({line["step"] for line in prepare(**texts).values()}) == 4
    run_ranks(3, _prepare_on_rank, Path.cwd(), config(**texts, out="ranks"))
    assert contents("ranks") == contents("out")


def test_a_changed_config_or_input_is_refused_by_name(texts):
    with pytest.raises(KeyboardInterrupt):
        run.prepare(config(**texts), World(), Interrupting("Scanning"))
    with pytest.raises(UserError, match=r"begun with prepare\.duplicates\.similarity=0\.5, not 0\.9"):
        prepare(**texts, duplicates={"similarity": 0.9})
    write_jsonl(Path("a.jsonl"), prose(3))
    with pytest.raises(UserError, match=r"a\.jsonl has changed"):
        prepare(**texts)


def test_damaged_records_are_named_counted_and_skipped_up_to_the_share(texts):
    lines = write_jsonl(Path("b.jsonl"), prose(38)[20:]).read_bytes()
    Path("b.jsonl").write_bytes(lines + b'{"text": broken}\n{"text": "\xff"}\n')
    texts |= {"train": ["a.jsonl", "b.jsonl"]}
    with pytest.raises(UserError, match=r"2 of 43 .* data\.max_damaged=0\.01.*b\.jsonl, line 19 is not valid JSON"):
        prepare(**texts)
    prepare(**texts, data={"max_damaged": 0.05})
    named = [line["detail"][:28] for line in lines_of("out/removed.jsonl") if line["step"] == "damaged records"]
    assert named == ["b.jsonl, line 19 is not vali", "b.jsonl, line 20 is not UTF-"]
    report = json.loads(Path("out/report.json").read_text())
    assert (report["documents"], report["steps"]["damaged records"]["removed"]) == (43, 2)
    Path("b.jsonl").write_bytes(lines)
    prepare(**texts, out="clean", tokenizers="out")
    assert contents("out/shards") == contents("clean/shards")


def test_damage_in_a_listing_that_is_cut_into_chunks_is_reported(tokenizers):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in prose(9)]
    write_jsonl(Path("chats.jsonl"), [*chats[:5], 7, *chats[5:]], key="messages")
    (line,) = prepare("chats.jsonl", data={"max_damaged": 0.1}, tokenizers="trained", chunk_bytes=900).values()
    assert line["detail"].startswith("chats.jsonl, line 6")


def test_mending_a_file_keeps_the_other_files_scans(texts):
    Path("b.jsonl").write_text('{"text": "Some words."}\n{"text": broken}\n')
    texts |= {"train": ["a.jsonl", "b.jsonl"]}
    with pytest.raises(UserError, match=r"b\.jsonl, line 2 is not valid JSON"):
        prepare(**texts)
    write_jsonl(Path("b.jsonl"), ["Some words."])
    run.prepare(config(**texts), World(), screen := Screen())
    assert any(re.match("Scanning: [4-9] of", line) for line in screen)


@pytest.mark.parametrize(
    ("out", "message"), [("mine", "did not write"), ("a.jsonl/x", "lies in"), ("test.jsonl", "could not be written")]
)
def test_nothing_of_the_users_is_overwritten(texts, out, message):
    write_jsonl(Path("mine/report.json"), ["mine"])
    before = contents(".")
    with pytest.raises(UserError, match=message):
        prepare(**texts, out=out)
    assert contents(".") == before


def test_the_estimate_is_near_the_result_and_too_little_room_is_refused_at_once(texts, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UserError, match=r"needs about .* and its disk has 1\.0 kB free"):
        prepare("a.jsonl", **OFF)
    assert not any(Path("out/.preparing").glob("scans/*"))
    prepare("a.jsonl", **OFF, check_disk=False)
    size = sum(map(len, contents("out/shards").values()))
    assert json.loads(Path("out/report.json").read_text())["estimated_bytes"] == pytest.approx(size, rel=0.2)


def test_the_example_is_a_valid_config():
    example = Path(__file__).parents[3] / "examples/prepare.yaml"
    settings = read_config(
        PrepareConfig, example, ["prepare.duplicates=false", "prepare.heuristics.min_letters=9"]
    ).prepare
    assert not settings.duplicates.enabled and settings.heuristics.min_letters == 9
