from pathlib import Path

import pytest
import yaml

from megatron_ernie.cli.example import example
from megatron_ernie.errors import UserError

FILES = sorted(path for path in (Path(__file__).parents[2] / "examples").iterdir() if path.is_file())


def test_every_example_is_listed_with_what_it_is_for(capsys):
    example()
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert sorted(listed) == [file.name for file in FILES]
    assert listed["tiny.yaml"] == "One tiny model for text, images, video and speech, with its three tokenizers"
    assert listed["slurm.sbatch"] == "Train on several nodes"


@pytest.mark.parametrize("file", [file for file in FILES if file.suffix == ".yaml"], ids=lambda file: file.stem)
def test_a_printed_config_has_the_files_settings_and_no_path_into_the_checkout(capsys, file):
    example(file.stem)
    text = capsys.readouterr().out
    assert yaml.safe_load(text) == yaml.safe_load(file.read_text()) and "examples/" not in text


@pytest.mark.parametrize("name", ["tyni", "../README.md", ""])
def test_an_unknown_name_gets_the_choices(name):
    with pytest.raises(UserError, match=r"The choices are .*tiny\.yaml"):
        example(name)
