"""Whole runs on four modalities."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import megatron_ernie
from megatron_ernie.checkpoint.cut import cut_model
from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.config import read_config
from megatron_ernie.errors import UserError
from megatron_ernie.inference.runner import whole_logits
from megatron_ernie.media.write import save_image
from megatron_ernie.model.refiner import Refiner
from megatron_ernie.model.rows import Rows
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training import parts
from megatron_ernie.training.launch.launch import open_launch
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import Sections
from megatron_ernie.training.step.trainer import Trainer
from tests.support.media_model import random_tokenizers
from tests.support.service import Replica
from tests.support.training import assert_close_runs, assert_same_run, read_metrics, train_on_ranks

NAMED = "tokenizers.vision=first/tokenizers/vision", "tokenizers.audio=first/tokenizers/audio"
TOKENS = torch.randint(300, (2, 21), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def job(job):
    return job.add_media()


def test_one_command_trains_the_tokenizers_and_a_model_of_all_modalities(job):
    folder = job.train("train.steps=2")
    losses = {f"{prefix}loss/{name}" for prefix in ("", "valid/") for name in ("text", "image", "video", "audio")}
    assert losses <= read_metrics(folder)[-1].keys()

    export_ernie(open_model(folder), Path("export"))
    trained, exported = megatron_ernie.load(folder), megatron_ernie.load("export")
    torch.testing.assert_close(exported.backbone.state_dict(), trained.backbone.state_dict(), rtol=0, atol=0)
    assert (exported.settings.modalities, exported.stored.vision_level) == (("text", "image", "video", "audio"), 1)

    assert (
        sum("transformers' model is for text" in part for part in export_huggingface(trained.stored, Path("hf"))) == 2
    )
    assert torch.equal(megatron_ernie.load("hf").logits(TOKENS), trained.logits(TOKENS))
    with pytest.raises(UserError, match=r"2 layers carry its audio heads\. Give 2 to 4"):
        cut_model(trained.stored, layers=1)


def test_tokenizers_and_a_refiner_that_were_trained_alone_serve_the_run(job):
    config = read_config(Sections, job.file, ["train.steps=null", "refiner={steps: 2, widths: [8], blocks: 1}"])
    for kind in ("text", "vision", "audio"):
        parts.train_tokenizer(config, kind)
    assert_same_run(job.train("train.steps=2"), job.train("train.steps=2", "run.dir=whole"))
    parts.train_refiner(
        read_config(Sections, job.file, ["train.steps=2", "refiner={steps: 2, widths: [8], blocks: 1}"])
    )
    assert Refiner.is_in(Path("run/refiner"))


def test_a_run_resumes_exactly_in_a_switch_of_tokenizers_and_at_each_stages_edges(job):
    stages = (
        "stages=[{steps: 3, ramp: [2, 2]}, {steps: 2, seq_len: 128, global_batch: 3, bias_speed: 0, mtp_weight: 0.1, "
        "schedule: {kind: cosine, warmup_steps: 0}, mixture: {'*.tar': 1}}, {steps: 2, seq_len: 160}]"
    )
    elastic = "elastic={enabled: true, depth_chance: 0.5, width_chance: 0.5, sparsity_chance: 0.5}"
    common = "train.steps=null", stages, elastic, "train.vision_switches=[[1, 5]]", "train.valid_every=99"
    unbroken = job.train("run.dir=first", *common)
    for stop in (2, 3, 4, 5, "null"):
        resumed = job.train(f"train.stop_at={stop}", *common, *NAMED)
    assert_same_run(resumed, unbroken)
    lines = read_metrics(unbroken)
    assert [line["vision_level"] for line in lines] == [0, 0.25, 0.5, 0.75, 1, 1, 1]
    assert [line["step"] for line in lines if "valid/loss" in line] == [3, 5, 7]
    assert [line["tokens"] for line in lines[:3]] == [2 * 96, 5 * 96, 9 * 96]
    assert open_model(unbroken).max_length == 160


def test_all_five_axes_give_one_ranks_run(job):
    alone = job.train("run.dir=first", "train.steps=2")
    layout = "parallel={tp: 2, pp: 2, vp: 2, cp: 2, ep: 4}"
    assert_close_runs(train_on_ranks(job, 16, "train.steps=2", layout, *NAMED), alone)


def test_a_text_model_gains_modalities_with_its_text_logits_unchanged(job):
    text = job.train("run.dir=text", "data.train=corpus.jsonl", "train.steps=2")
    with ExitStack() as resources:
        launch, _ = open_launch(job.config("model={init_from: text}"), World(), Display(True), resources)
        model = launch.build_trainer().model
    rows = Rows(batch_from_tokens(TOKENS), model.settings, megatron_ernie.load(text).mesh)
    with torch.no_grad():
        logits = whole_logits(model, model(rows)).unflatten(0, (2, 20))
    assert torch.equal(logits, megatron_ernie.load(text).logits(TOKENS[:, :-1]))
    assert "loss/image" in read_metrics(job.train("model={init_from: text}", "train.steps=1"))[0]

    with pytest.raises(UserError, match=r"no weights for vision.*model\.init_from"):
        job.train("run.dir=fork", "run.resume_from=text")


def test_too_few_layers_for_the_audio_heads_are_refused_before_anything_trains(job):
    with pytest.raises(UserError, match="5 levels needs a layer"):
        job.train("tokenizers.audio.levels=5")
    assert not Path("run/tokenizers").exists()


def test_a_model_without_its_tokenizer_is_refused(job):
    export_ernie(open_model(job.train("train.steps=1")), Path("export"))
    shutil.rmtree("export/tokenizers/audio")
    with pytest.raises(UserError, match=r"tokenizers/audio/audio-codec\.json is missing"):
        open_model("export")


def test_losing_replicas_changes_no_loss_and_losing_all_leaves_a_run_to_resume(job, monkeypatch):
    common = "train.steps=14", "checkpoint.every=2", "data.cache_gib=0", "train.valid_every=99"
    local = job.train("run.dir=first", *common)
    tokenizer = VisionTokenizer.load(local / "tokenizers" / "vision")
    tokenizer.go = torch.multiprocessing.Event()  # A replica sets it as it stops.
    replicas, step = [Replica(tokenizer, tokenizer.shape) for _ in range(2)], Trainer.step

    def step_and_stop_a_replica(trainer, batch, number):
        if number in (1, 7):
            replicas[number == 7].stop()
        return step(trainer, batch, number)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=replicas[1].address):
        patch.setattr(Trainer, "step", step_and_stop_a_replica)
        job.train(*common, *NAMED, f"services={{vision: {[each.address for each in replicas]}, patience: 1}}")
    assert 7 <= len(read_metrics(Path("run"))) < 14
    assert_same_run(job.train(*common, *NAMED), local)


def test_a_tokenizer_that_a_run_has_no_weights_for_is_refused_before_it_trains(job):
    text = "data.train=corpus.jsonl", "train.mixture={text: 1}"
    job.train(*text, "train.steps=1")
    with pytest.raises(UserError, match="no weights for vision"):
        parts.train_tokenizer(job.config(*text, "data.train=images.tar"), "vision")
    assert not Path("run/fitting").exists()
    assert len(read_metrics(job.train(*text, "train.steps=2"))) == 2


def test_a_trained_tokenizer_is_not_lost_to_other_data_and_the_advice_leads_on(job):
    parts.train_tokenizer(job.config(), "vision")
    trained = VisionTokenizer.load(Path("run/tokenizers/vision")).fingerprint()
    with pytest.raises(UserError, match="was trained here"):
        job.train("data.train=corpus.jsonl")
    other = "data.train=images.tar", "train.mixture=null", "train.steps=1"
    with pytest.raises(UserError, match=r"other training data.*set tokenizers\.vision=run/tokenizers/vision"):
        job.train(*other)
    assert (
        open_model(job.train(*other, "tokenizers.vision=run/tokenizers/vision")).tokenizers.vision.fingerprint()
        == trained
    )


def test_a_run_needs_its_named_tokenizers_no_longer_and_its_refiner_not_its_overrides(job):
    random_tokenizers().save(Path("first/tokenizers"))
    common = *NAMED, "train.seq_len=160"
    job.train(*common, "train.steps=1")
    parts.train_refiner(job.config("refiner={steps: 1, widths: [8], blocks: 1}"))
    assert Refiner.is_in(Path("run/refiner"))
    shutil.rmtree("first")
    assert len(read_metrics(job.train(*common, "train.steps=2"))) == 2


def test_pictures_without_any_caption_train(job):
    for number in range(4):
        save_image(f"bare/{number}.png", np.full((8, 8, 3), 60 * number, np.uint8))
    run = job.train("data.train=bare", "data.valid_fraction=0", "train.mixture=null", "train.steps=1")
    assert "loss/image" in read_metrics(run)[0]
