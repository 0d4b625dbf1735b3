"""Fifty SIGKILLs, each followed by the same command. `make test-kills` runs them all, and says where each fell."""

import functools
import json
import random

import pytest
import yaml

from tests.data.curation.support import TEXT, contents
from tests.support.job import Job
from tests.support.kills import Subject
from tests.support.training import TIMINGS, assert_same_run

KILLS = {
    "start-up": 4,
    "indexing": 6,
    "text tokenizer": 4,
    "vision tokenizer": 6,
    "audio tokenizer": 6,
    "training": 8,
    "saving": 8,
    "preparing": 8,
}
LAYOUTS = {1: "{tp: 1}", 2: "{ep: 2}", 4: "{tp: 2, pp: 2}"}
ALWAYS = {("saving", 1), ("vision tokenizer", 0), ("preparing", 1)}
OFTEN_SAVED = [
    *(f"tokenizers.{kind}.{key}" for kind in ("vision", "audio") for key in ("steps=6", "checkpoint_every=2")),
    *("checkpoint.every=2", "checkpoint.keep=2", "elastic.enabled=true"),
]


def cases():
    for phase, count in KILLS.items():
        for number in range(count):
            ranks = 4 if number == 7 else 1 + number % 2
            marks = [] if (phase, number) in ALWAYS else [pytest.mark.large]
            yield pytest.param(phase, ranks, number, marks=marks, id=f"{phase}-{number}-on-{ranks}".replace(" ", "-"))


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    """Makes each unbroken run when it is first needed. Every run has a cache of its own, so it must index."""
    home = tmp_path_factory.mktemp("kills")
    job = Job(home).add_media()
    sources = [str(job.corpus), str(job.corpus.with_name("copy.jsonl")), str(home / "corpus-2.jsonl")]
    job.corpus.with_name("copy.jsonl").write_text("".join(job.corpus.read_text().splitlines(keepends=True)[::2]))
    (home / "corpus-2.jsonl").write_text(job.corpus.read_text().replace(" the ", " a "))
    (home / "prepare.yaml").write_text(yaml.safe_dump({"data": {"train": sources}, "tokenizers": TEXT}))

    @functools.cache
    def subject(prepares, ranks):
        if prepares:
            arguments = ["data", "prepare", "prepare.yaml", "prepare.out={}/out", "prepare.workers=1"]
        else:
            arguments = ["train", job.file, "run.dir={}/out", f"parallel={LAYOUTS[ranks]}", *OFTEN_SAVED]
        return Subject(home / f"{arguments[0]}-{ranks}", [*arguments, "data.cache_dir={}/cache"], ranks)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        yield subject


def tokenizers_metrics(run):
    timings = (*TIMINGS, "items_per_s")
    return {
        file.relative_to(run): [
            {key: value for key, value in json.loads(line).items() if key not in timings}
            for line in file.read_text().splitlines()
        ]
        for file in run.glob("fitting/**/metrics.jsonl")
    }


@pytest.mark.parametrize(("phase", "ranks", "number"), list(cases()))
def test_a_restart_after_a_kill_ends_as_the_unbroken_run(subjects, tmp_path, phase, ranks, number):
    subject = subjects(phase == "preparing", ranks)
    victim, place = subject.kill_and_restart(tmp_path / "killed", phase, random.Random(f"{phase} {number}"))
    print(f"killed rank {victim} of {ranks} during {phase}, in {place}")
    actual, expected = tmp_path / "killed" / "out", subject.folder / "out"
    if phase == "preparing":
        assert contents(actual) == contents(expected) != {}
    else:
        assert_same_run(actual, expected)
        assert contents(actual / "tokenizers") == contents(expected / "tokenizers") != {}
        assert tokenizers_metrics(actual) == tokenizers_metrics(expected) != {}
