"""The tasks that `data.train` and `data.valid` name."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ernie.data.damage import Damage
from megatron_ernie.data.draws import DRAWS, digest, text_draw
from megatron_ernie.data.reading.files import find_files
from megatron_ernie.data.reading.lines import read_objects
from megatron_ernie.data.reading.listings import locator
from megatron_ernie.data.reading.tasks import Task, holds_tasks, task_in
from megatron_ernie.data.settings import DataSettings, SourceSettings
from megatron_ernie.errors import OnDamage, UserError, skipping
from megatron_ernie.rl import arithmetic


class Query(NamedTuple):
    task: Task
    record: dict[str, Any]
    """Its line, with all keys, for rewards and environments."""


class Tasks:
    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self.valid = self._read(settings.valid, "data.valid", arithmetic.held_out())
        self.train = self._read(settings.train, "data.train", self.synthetic())
        if cutoff := settings.valid_fraction * DRAWS:
            self.valid = [each for each in self.train if text_draw(_identity(each)) < cutoff]
            self.train = [each for each in self.train if text_draw(_identity(each)) >= cutoff]
            if not self.valid or not self.train:
                raise UserError(
                    f"data.valid_fraction={settings.valid_fraction} leaves {len(self.train)} tasks to train on and "
                    f"{len(self.valid)} to validate on. Change it, or name data.valid."
                )
        self.fingerprint = "tasks-" + digest([each.record for each in self.train])

    def synthetic(self) -> Iterable[dict[str, str]]:
        """The built-in problems, without those of the validation data."""
        yield from arithmetic.problems(excluded=[each.task.prompt for each in self.valid])

    def _read(self, sources: Sequence[SourceSettings], key: str, built_in: Iterable[dict[str, str]]) -> list[Query]:
        queries, damage = list[Query](), Damage()
        for source in sources:
            if source.path == arithmetic.NAME:
                places = ((f"{source.path}, problem {n}", record) for n, record in enumerate(built_in, 1))
                queries += [Query(task_in(record, where)[0], record) for where, record in places]
                continue
            for path in find_files(source.path, key):
                if not holds_tasks(path, self.settings.text_key):
                    example = '{"prompt": "...", "answer": "..."}'
                    raise UserError(f"{key}: {path} holds no tasks. Give JSON lines of {example}.")
                queries += damage.sift(path, partial(_read_file, path))
        damage.check(key, self.settings.max_damaged)
        damage.warn(key)
        return queries


def _read_file(path: Path, on_damage: OnDamage) -> Iterator[Query]:
    locate = locator(path)
    for where, record in read_objects(path, ("prompt", "answer"), on_damage):
        with skipping(on_damage):
            task, inputs = task_in(record, where)
            located = tuple(locate(named, where) for named in inputs)
            yield Query(task._replace(inputs=located), record | {"answer": task.answer})


def _identity(query: Query) -> str:
    """Repeats of a task are held out together."""
    return json.dumps([query.task.prompt, query.record.get("inputs")])
