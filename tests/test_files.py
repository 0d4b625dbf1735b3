from pathlib import Path

import pytest

from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.data.curation.settings import PrepareSettings
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.tokenizers.text import load_text_tokenizer


def test_a_tilde_is_the_home_folder_only_where_a_shell_takes_it_so(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_path("~/x") == PrepareSettings(out="~/x").out == tmp_path / "x"
    assert [user_path(name) for name in ("~models/x", "a/~/x")] == [Path("~models/x"), Path("a/~/x")]


@pytest.mark.parametrize("load", [open_model, load_text_tokenizer])
def test_a_mistyped_home_folder_is_named_as_a_user_s_mistake(load):
    with pytest.raises(UserError, match="~models/of/mine"):
        load("~models/of/mine")
