import pytest
from pydantic import ValidationError

from megatron_ernie.tokenizers.settings import TokenizerSettings


def test_a_bare_string_is_a_path():
    assert TokenizerSettings(text="some/name").text.path == "some/name"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ({"path": "name", "vocab_size": 32_768}, "vocab_size"),
        ({"path": "name", "sample_characters": 10}, "sample_characters"),
        ({"path": "name", "phrase_length": None}, "phrase_length"),
        ({"end_token": "</s>"}, "end_token"),
        ({"vocab_size": 257}, "vocab_size"),
        ({"dropout": 1}, "dropout"),
        ("", "path"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(text, key):
    with pytest.raises(ValidationError) as refusal:
        TokenizerSettings(text=text)
    (error,) = refusal.value.errors()
    assert key in error["loc"] or key in error["msg"]


@pytest.mark.parametrize("text", [{}, "name", {"path": "name", "end_token": "</s>"}, {"phrase_length": None}])
def test_written_settings_read_back(text):
    settings = TokenizerSettings(text=text)
    assert TokenizerSettings.model_validate(settings.model_dump(mode="json")) == settings
