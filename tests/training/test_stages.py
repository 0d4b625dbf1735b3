"""Runs of several stages."""

import pytest

from megatron_ernie.errors import UserError
from tests.support.training import assert_close_runs, assert_same_run, read_metrics, train_on_ranks

STAGED = "train.steps=null", "stages=[{steps: 2}, {steps: 2, seq_len: 48}]", "schedule.decay_fraction=0"


def test_a_stage_takes_its_own_layout_after_a_restart(job, capsys):
    wider = "stages.1.parallel={cp: 2}"
    assert len(read_metrics(job.train(*STAGED, wider))) == 2
    assert "stages.1 has another layout" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"use stages\.1\.parallel\.cp=1\. Or start 2 ranks"):
        job.train(*STAGED, wider)
    assert_close_runs(train_on_ranks(job, 2, *STAGED, wider), job.train(*STAGED, "run.dir=alone"))


def test_only_stages_that_have_not_begun_can_change(job):
    job.train(*STAGED, "train.stop_at=2", "stages.1.lr=0.5")
    job.train(*STAGED, "train.stop_at=3")
    for change in ("stages.1.lr=0.5", "stages.0.steps=3", "stages=[{steps: 4}]"):
        with pytest.raises(UserError, match=r"has trained on stages\.1"):
            job.train(*STAGED, change)
    longer = "stages=[{steps: 2}, {steps: 2, seq_len: 48}, {steps: 1, seq_len: 24}]"
    assert_same_run(job.train(*STAGED, longer), job.train(*STAGED, longer, "run.dir=unbroken"))


@pytest.mark.parametrize("plans", [("{steps: 2}, {steps: 4}", "{steps: 6}"), ("{steps: 6}", "{steps: 2}, {steps: 4}")])
def test_a_fork_with_other_stages_goes_on_at_its_parents_place_in_the_data(job, plans):
    own, other = (("train.steps=null", f"stages=[{plan}]") for plan in plans)
    parent = job.train(*own, "run.dir=parent", "checkpoint.every=4")
    fork = job.train(*other, "run.resume_from=parent/checkpoints/step-0000004")
    assert read_metrics(fork) == read_metrics(parent)[4:]


def test_a_fork_onto_text_alone_is_not_balanced_against_its_parents_media(job):
    job.add_media().train("run.dir=parent", "train.steps=2")
    (line,) = read_metrics(job.train("run.resume_from=parent", "train.steps=3", "data.train=corpus.jsonl"))
    assert line["loss"] == pytest.approx(line["loss/text"] + 0.3 * line["loss/mtp"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=3", "train.steps and stages are both set"),
        ("stages.1.steps=null", "stages.1: a stage needs a length"),
        ("stages.2.steps=1", "stages is a list of 2, numbered from 0"),
        ("stages.1.seq_len=2000000", "stages.1.seq_len=2000000 x"),
        ("stages.1.mixture={nothing: 1}", "stages.1: a mixture names nothing"),
        ("stages.1.tokens=5", "stages.1: its steps and its tokens are both set"),
        ("stages.1.ramp=[5e3, 2]", r"stages.1.ramp=\[5000, 2\] begins above stages.1.global_batch=6"),
        ("train.ramp=[7, 2]", r"train.ramp=\[7, 2\] begins above stages.0.global_batch=6"),
        ("stages.1.ramp=5", "stages.1.ramp is a list"),
        ("stages.1.step=5", r"Did you mean stages.1.steps\?"),
        ("stages.1.warmup_steps=5", r"Did you mean stages.1.schedule.warmup_steps\?"),
        ("stages.1.name=long", "The choices are stages.1.steps, "),
        ("stages.1.parallel={ep: 3}", "stages.1.parallel.ep=3 does not divide model.experts=8"),
        ("stages.1.mixture={text>image: 1}", "the class text, and the mixture no weight"),
    ],
)
def test_a_mistake_in_a_later_stage_is_named_before_the_first_step(job, override, message):
    with pytest.raises(UserError, match=message):
        job.train(*STAGED, override)
    assert not (job.file.parent / "run" / "metrics.jsonl").exists()


@pytest.mark.large
def test_the_papers_lengths_train_under_context_parallelism(job):
    job.add_media()
    stages = "stages=[{steps: 1, seq_len: 8192}, {steps: 1, seq_len: 32768}, {steps: 1, seq_len: 131072}]"
    common = "train.steps=null", stages, "train.global_batch=1", "data.valid_fraction=0"
    alone = job.train(*common, "run.dir=alone")
    named = "tokenizers.vision=alone/tokenizers/vision", "tokenizers.audio=alone/tokenizers/audio"
    lines = read_metrics(train_on_ranks(job, 4, *common, *named, "parallel.cp=4"))
    assert lines[2]["tokens"] - lines[1]["tokens"] > 0.99 * 131072
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in read_metrics(alone)], rel=1e-4)
