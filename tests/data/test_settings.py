from pathlib import Path

import pytest
from pydantic import ValidationError

from megatron_ernie.data.settings import DataSettings


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ("a", [("a", None)]),
        (2024, [("2024", None)]),
        ([Path("a"), {"path": "b"}], [("a", None), ("b", None)]),
        ({"path": "a", "weight": "1e-2"}, [("a", 0.01)]),
    ],
)
def test_sources_come_in_several_forms_and_survive_being_written(train, expected):
    settings = DataSettings(train=train, valid=None)
    assert [(source.path, source.weight) for source in settings.train] == expected
    assert DataSettings(**settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train": []}, "at least one"),
        ({"train": None}, "at least one"),
        ({"train": ""}, "at least 1"),
        ({"train": {"path": "a", "wieght": 1}}, "wieght"),
        ({"train": {"path": "a", "weight": 0}}, "greater than 0"),
        ({"train": [{"path": "a", "weight": 1}, "b"]}, "b has no weight"),
        ({"train": "a", "valid_fraction": 1}, "less than 1"),
    ],
)
def test_mistakes_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause) as error:
        DataSettings(**settings)
    assert error.value.error_count() == 1


def test_named_validation_data_leaves_all_training_data_to_train_on():
    assert DataSettings(train="a", valid="b", valid_fraction=0.1).valid_fraction == 0
