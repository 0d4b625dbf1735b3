"""Running a preparation in this process, and reading its results back."""

import json
import pydoc_data.topics
from pathlib import Path

from megatron_ernie.data.curation import run
from megatron_ernie.data.curation.settings import PrepareConfig
from megatron_ernie.parallel.world import World

OFF = {"heuristics": False, "media_size": False, "duplicates": False}
TEXT = {"text": {"vocab_size": 300, "sample_characters": 5000, "phrase_length": None}}


class Screen(list):
    say = list.append

    def working(self, activity, share):
        pass


class Interrupting(Screen):
    def __init__(self, activity):
        self.activity = activity

    def working(self, activity, share):
        if activity == self.activity and share > 0:
            raise KeyboardInterrupt


def config(train, out="out", data=None, tokenizers=TEXT, **steps):
    sections = {"data": {"train": train, **(data or {})}, "prepare": {"out": out, "workers": 1, **steps}}
    return PrepareConfig.model_validate(sections | {"tokenizers": tokenizers})


def prepare(*args, **keys):
    """The removed records by their places."""
    settings = config(*args, **keys)
    run.prepare(settings, World(), Screen())
    return {line["where"]: line for line in lines_of(settings.prepare.out / "removed.jsonl")}


def lines_of(path):
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def contents(folder):
    """All but the record of the config."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.name != "preparation.json"}


def prose(count, length=400):
    """Texts that differ from each other."""
    topics = sorted(pydoc_data.topics.topics.values(), key=len, reverse=True)
    return [" ".join(topic.split())[500 : 500 + length] for topic in topics[4 : 4 + count]]
