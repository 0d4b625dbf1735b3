"""`ernie eval` on images, video and sound."""

import json
import shutil
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO

import numpy as np
import pytest

from benchmarks.ranks import run_ranks
from megatron_ernie.cli.evaluate import evaluate
from megatron_ernie.inference.model import Model
from megatron_ernie.media.write import save_sound
from tests.data.support import write_jsonl
from tests.support.job import Job
from tests.support.media_model import random_tokenizers, write_media
from tests.support.training import read_metrics

CAPTIONS = {"wide": "a wide one", "clip": "noise", "low": "A low tone.", "high": "high"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With `run`, which trained for two steps on `data` and validated on it."""
    folder = tmp_path_factory.mktemp("media-run")
    job, data = Job(folder), write_media(folder / "data")
    for name, caption in CAPTIONS.items():
        (data / f"{name}.txt").write_text(caption)
    write_jsonl(data / "texts.jsonl", ["Some text.", "And some more of it."])
    random_tokenizers().save(folder)
    places = [f"run.dir={folder / 'run'}", f"data.train={data}", f"data.valid={data}", "data.valid_fraction=0"]
    places += [f"tokenizers.{kind}={folder / kind}" for kind in ("vision", "audio")]
    job.train(*places, "train.steps=2", "train.seq_len=160", "train.global_batch=2", "model.frame_window=1")
    return folder


@pytest.fixture
def measure(folder, ernie):
    def measure(*arguments, data=folder / "data", model=folder / "run"):
        status, out, error = ernie("eval", model, "--json", "--data", data, "--max-tokens=4", *arguments)
        assert status == 0, error
        return json.loads(out)

    return measure


def test_each_modalitys_loss_is_the_runs_own(folder, measure):
    results, last = measure(), read_metrics(folder / "run")[-1]
    expected = {f"loss/{name}": last[f"valid/loss/{name}"] for name in ("text", "image", "video", "audio")}
    assert list(results) == ["loss", *expected, "tokens", "wer", "words"]
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert results["loss"] == pytest.approx(sum(expected.values()))


def test_a_direction_is_scored_alone(measure):
    both, read, generate = measure(), measure("--direction=read"), measure("--direction=generate")
    assert list(read) == ["loss", "loss/text", "tokens", "wer", "words"] and "wer" not in generate
    assert read["loss/text"] == pytest.approx(both["loss/text"], rel=1e-5)
    assert generate["loss/audio"] == pytest.approx(both["loss/audio"], rel=1e-5)
    assert generate["loss/text"] != pytest.approx(both["loss/text"], rel=1e-5)


def test_word_errors_are_pooled_and_a_sound_that_is_too_long_is_counted_apart(folder, measure, tmp_path, monkeypatch):
    data = shutil.copytree(folder / "data", tmp_path / "data")
    save_sound(data / "long.wav", np.zeros(13 * 16_000))
    (data / "long.txt").write_text("silence")
    generate_all, heard = Model.generate_all, {"low": "a slow tone", "high": "High!"}

    def transcribe(model, requests):
        requests = list(requests)
        results = zip(requests, generate_all(model, requests), strict=True)
        return [replace(result, text=heard[request.inputs.path.stem]) for request, result in results]

    monkeypatch.setattr(Model, "generate_all", transcribe)
    assert measure(data=data).items() >= {"wer": 1 / 4, "words": 4, "too_long": 1}.items()


def test_a_sub_model_scores_as_its_export_does(folder, measure, ernie, tmp_path):
    cut = "--layers=3", "--experts=4", "--experts-per-token=1"
    assert ernie("export", folder / "run", tmp_path / "cut", *cut)[0] == 0
    assert measure(*cut) == measure(model=tmp_path / "cut") != measure()


def printed_by_rank(_, run, data):
    with redirect_stdout(StringIO()) as out:
        evaluate(run, [str(data)], as_json=True, max_tokens=4, tp=2, ep=2)
    return out.getvalue()


def test_two_ranks_measure_what_one_does(folder, measure):
    first, _ = run_ranks(2, printed_by_rank, folder / "run", folder / "data")
    assert json.loads(first) == pytest.approx(measure(), rel=1e-5)


def test_media_that_the_model_does_not_know_are_refused(folder, trained, ernie):
    status, _, error = ernie("eval", trained / "run", "--data", folder / "data")
    assert status == 2 and "holds audio, image, video, but this model knows only text" in error
