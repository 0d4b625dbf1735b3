import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ernie.errors import UserError
from megatron_ernie.training.records import _tensorboard, json_lines
from tests.support.damage import room_for


def lines_for(steps):
    return "".join(json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in steps)


@pytest.mark.parametrize(
    "tail", ["", '{"step": 41, "lo', '{"step": 41}', "\0" * 999, lines_for([41]) + "\0" * 999 + "\n"]
)
def test_metrics_go_on_after_the_saved_step_whatever_a_kill_left(tmp_path, tail):
    path = tmp_path / "metrics.jsonl"
    for saved in range(41):
        path.write_text(lines_for(range(1, 41)) + tail)
        with json_lines(path, saved):
            assert path.read_text() == lines_for(range(1, saved + 1))


def test_a_damaged_line_where_the_metrics_go_on_is_named(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text(lines_for(range(1, 9)) + "\nnonsense\n" + lines_for([10, 11]))
    with pytest.raises(UserError, match="line 10 is not a line of metrics"), json_lines(path, 9):
        pass


def test_resuming_reads_only_a_few_lines_of_a_long_run(tmp_path, monkeypatch):
    (path := tmp_path / "metrics.jsonl").write_text(lines_for(range(1, 10_000)))
    loads, parsed = json.loads, []
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    with json_lines(path, 9_000):
        assert 0 < len(parsed) < 30


def test_tensorboard_shows_only_the_last_take_of_each_step(tmp_path):
    for saved, last, loss in ((0, 4, 1.0), (2, 3, 2.0)):
        with _tensorboard(tmp_path, saved) as record:
            for step in range(saved + 1, last + 1):
                record({"step": step, "loss": loss})
    shown = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in shown] == [(1, 1), (2, 1), (3, 2)]


def test_a_full_disk_under_tensorboard_is_named(tmp_path):
    with _tensorboard(tmp_path, 0) as record, pytest.raises(UserError, match="could not be written"), room_for(0):
        record({"step": 1, "loss": 1.0})
