"""Files that an earlier commit wrote still mean what they meant, and none of them can rot or be newer unnoticed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from megatron_ernie.data.indexing.prepared import Prepared
from megatron_ernie.errors import UserError
from tests.formats import uses
from tests.support.damage import cut_short, flip, lose, raise_version


def prepared_shards():
    for source in sorted(Path("prepared").glob("?-*")):
        Prepared(source).count()


CHECKPOINT = "checkpoints/step-0000001"
RECORDS = {
    "run/run.json": uses.run,
    f"run/{CHECKPOINT}/checkpoint.json": uses.run,
    "run/tokenizers/text/bpe.json": uses.run,
    f"rl/{CHECKPOINT}/checkpoint.json": uses.rl_checkpoint,
    "export/ernie.json": uses.export,
    "export/tokenizers/text/bpe.json": uses.text_tokenizer,
    "export/tokenizers/vision/vision-tokenizer.json": uses.vision_tokenizer,
    "export/tokenizers/audio/audio-codec.json": uses.audio_codec,
    "huggingface-tokenizer/ernie-tokenizer.json": uses.huggingface_tokenizer,
    "refiner/refiner.json": uses.refiner,
    "refining/fitting/refiner/training/step-000000001.checkpoint": uses.fitting_checkpoint,
    "prepared/prepared-sources.json": uses.prepared_data,
    "prepared/0-text/prepared.json": uses.prepared_data,
}
COVERED = {
    f"run/{CHECKPOINT}/**/*": uses.run,
    f"rl/{CHECKPOINT}/queries.json": uses.rl_checkpoint,
    "export/**/*": uses.export,
    "export/tokenizers/vision/weights.*": uses.vision_tokenizer,
    "export/tokenizers/audio/weights.*": uses.audio_codec,
    "huggingface-tokenizer/[gt]*": uses.huggingface_tokenizer,
    "refiner/weights.*": uses.refiner,
    "prepared/0-text/shards/*/[cdtv]*": prepared_shards,
    "prepared/1-images/shards/*/[cep]*": prepared_shards,
}


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(uses.SAMPLES, tmp_path / "samples"))


@pytest.mark.parametrize("use", uses.USES)
def test_a_sample_gives_the_recorded_values_and_resumes_where_it_stopped(use):
    assert use() == pytest.approx(json.loads(uses.EXPECTED.read_text())[use.__name__], rel=1e-3)
    for metrics in uses.SAMPLES.rglob("metrics.jsonl"):  # A step that was taken again would have other timings.
        first = metrics.read_text().splitlines()[0]
        assert metrics.relative_to(uses.SAMPLES).read_text().startswith(first)


@pytest.mark.parametrize("record", RECORDS)
def test_a_newer_version_is_refused(record):
    raise_version(Path(record))
    with pytest.raises(UserError, match=f"{re.escape(record)} was written by a newer megatron-ernie"):
        RECORDS[record]()


@pytest.mark.parametrize("record", RECORDS)
def test_a_flipped_byte_in_a_record_is_named(record):
    flip(Path(record))
    with pytest.raises(UserError, match=f"damaged.*{re.escape(Path(record).name)}"):
        RECORDS[record]()


@pytest.mark.parametrize("pattern", COVERED)
def test_a_flipped_cut_or_lost_file_is_named(pattern):
    files = sorted(filter(Path.is_file, Path().glob(pattern)))
    assert files
    for file in files:
        # A changed checksum cannot be told from a change of the array that it is for.
        intact, named = file.read_bytes(), file.parent if file.name == "checksums" else file
        for harm in (flip, cut_short, lose):
            harm(file)
            with pytest.raises(UserError, match=re.escape(str(named))):
                COVERED[pattern]()
            file.write_bytes(intact)
