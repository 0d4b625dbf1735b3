"""Whole runs on data with damaged records, and with windows that overflow."""

from pathlib import Path

import pytest

from benchmarks.ranks import run_ranks
from megatron_ernie.data.streaming.windows import Windows
from megatron_ernie.parallel.world import World
from tests.data.media import cut_picture, picture
from tests.support.training import read_metrics, train_on_rank

PICTURES = "data.train=pictures", "data.valid_fraction=0", "train.seq_len=32"


@pytest.fixture
def job(job):
    """Of 12 pictures, indexing finds that one is damaged, and decoding another."""
    for red in range(10):
        picture(Path("pictures", f"{red}.png"), 20 * red, f"red {red}")
    cut_picture(Path("pictures", "cut.jpg"), "cut")
    Path("pictures", "page.png").write_text("<html>")
    return job.add_media()


def train_crowded(world, config):
    """Every window is given half as much again as it holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Windows, "_choose_size", lambda windows: windows.sequences * 48)
        return train_on_rank(world, config)


def test_skipped_records_and_further_rows_are_the_same_on_any_layout_and_after_a_resume(job, caplog):
    common = *PICTURES, "data.max_damaged=0.1"
    assert train_crowded(World(), job.config(*common, "run.dir=unbroken")) is None
    assert "page.png" in caplog.text and "cut.jpg" in caplog.text
    assert train_crowded(World(), job.config(*common, "train.stop_at=2")) is None
    assert run_ranks(4, train_crowded, job.config(*common, "parallel.pp=2")) == [None] * 4

    metrics = [read_metrics(Path(folder)) for folder in ("unbroken", "run")]
    unbroken, resumed = ([(line["damaged_records"], line["tokens"]) for line in lines] for lines in metrics)
    assert unbroken == resumed and 1 <= unbroken[1][0] < unbroken[-1][0]
    assert unbroken[-1][1] > 6 * 4 * 32
    assert [line["loss"] for line in metrics[1]] == pytest.approx([line["loss"] for line in metrics[0]], rel=1e-4)


def test_past_the_share_all_ranks_save_and_stop_and_a_larger_share_goes_on(job):
    Path("pictures", "page.png").unlink()
    first, second = run_ranks(2, train_on_rank, job.config(*PICTURES, "data.max_damaged=0.002"))
    assert first == second and "damaged, which is more than data.max_damaged=0.002" in first
    (saved,) = Path("run", "checkpoints").glob("step-*")
    assert int(saved.name[5:]) == len(read_metrics(Path("run"))) < 6
    assert len(read_metrics(job.train(*PICTURES, "data.max_damaged=0.2"))) == 6


def test_a_fork_onto_mended_data_counts_its_damage_from_nothing(job):
    parent = job.train(*PICTURES, "data.max_damaged=0.2", "train.stop_at=4")
    assert read_metrics(parent)[-1]["damaged_records"] > 1
    for file in Path("pictures", "page.png"), *Path("pictures").glob("cut.*"):
        file.unlink()
    fork = job.train(*PICTURES, "data.max_damaged=0", "run.dir=fork", f"run.resume_from={parent}")
    assert [line.get("damaged_records") for line in read_metrics(fork)] == [None, None]
