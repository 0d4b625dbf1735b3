import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ernie.errors import UserError
from megatron_ernie.training.records import _tensorboard
from tests.support.damage import room_for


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
