import json
import shutil

import numpy as np
import pytest
import yaml

from megatron_ernie.analysis.report.history import MOST_POINTS, Curve, History
from megatron_ernie.analysis.report.plots import loss_plots, styled
from megatron_ernie.errors import UserError


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))


def test_a_long_curve_is_thinned_to_means_and_keeps_its_spike():
    steps = np.arange(1.0, 100_004)
    means, least, greatest = Curve(steps, np.where(steps == 77_777, 1e9, 2 * steps)).thinned()
    assert MOST_POINTS / 2 < len(means.steps) <= MOST_POINTS
    assert (means.values != 2 * means.steps).sum() == 1
    assert (least[0], greatest.max(), greatest[-1]) == (2, 1e9, 200_006)


def test_stages_and_tokenizer_switches_are_marked_as_far_as_the_run_has_come(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["train"]["steps"], config["stages"] = None, [{"steps": 3}, {"steps": 20}, {"steps": 5}]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    levels = [0, 0, 0.5, 1, 1, 1, 1.25, 1.5]
    lines = [{"step": step, "loss/image": 1 / step, "vision_level": level} for step, level in enumerate(levels, 1)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    history = History(run)
    assert (history.stage_starts, history.switches) == ([4], [(2, 4), (6, 8)])
    with styled():
        (plot,) = loss_plots(history)
    assert b"new stage" in plot.svg and b"tokenizer switch" in plot.svg


def test_a_line_that_is_being_written_is_passed_over_and_a_damaged_one_is_named(run):
    with (run / "metrics.jsonl").open("a", buffering=1) as file:
        file.write('{"step": 121, "loss/te')
        file.flush()
        assert History(run).step == 120
        file.write("\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 121 is not a line of metrics"):
        History(run)
