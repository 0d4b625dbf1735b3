from pathlib import Path

import pytest

from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.errors import UserError
from tests.support.damage import contents, room_for
from tests.support.training import read_metrics

ROOT = Path("run/checkpoints")


def steps():
    return sorted(int(path.name.removeprefix("step-")) for path in ROOT.iterdir())


def test_every_nth_checkpoint_is_saved_and_outlives_the_setting(job):
    job.train("train.steps=7", "checkpoint={every: 2, keep: 1, keep_every: 3}")
    assert steps() == [3, 6, 7]
    job.train("train.steps=8", "checkpoint.keep=1")
    assert steps() == [3, 6, 8]


def test_a_full_disk_stops_the_run_at_the_next_step_and_leaves_no_draft(job, monkeypatch):
    job.train("train.stop_at=1")
    before, save = contents(ROOT), Saver.save
    # Otherwise the number of steps that overlap with the save would be a matter of chance.
    monkeypatch.setattr(Saver, "save", lambda saver, *arguments: (save(saver, *arguments), saver.thread.join()))
    with pytest.raises(UserError, match="step-0000003 could not be written: File too large"), room_for(100_000):
        job.train("checkpoint={every: 3, keep: 1}")
    assert len(read_metrics(ROOT.parent)) == 4
    assert (contents(ROOT), steps()) == (before, [1])


def test_what_a_killed_save_left_is_removed_by_the_next(job):
    job.train("train.stop_at=1")
    for name in (".step-0000005.draft", ".step-0000000.trash"):
        (ROOT / name).mkdir()
        (ROOT / name / "__0_0.distcp").touch()
    job.train("train.stop_at=2")
    assert steps() == [1, 2]
