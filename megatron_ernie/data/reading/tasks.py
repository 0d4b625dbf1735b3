"""Tasks with checkable answers: reading them, and the one rule for whether a response gives the answer."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.lines import read_objects, string_in
from megatron_ernie.data.reading.listings import Named, locator, name_inside
from megatron_ernie.errors import DamagedRecordError, OnDamage, refuse, skipping
from megatron_ernie.media.file import MediaFile
from megatron_ernie.tokenizers.chat import encode_task_prompt, encode_task_response
from megatron_ernie.tokenizers.text import TextTokenizer

_KEYS = ("prompt", "answer")

_MARKED = re.compile(r"(?:\banswer[ *]*:\**|####(?=\s*[-$\d]))\s*(.*)", re.IGNORECASE)
# A hyphen after a letter, a digit or a bracket subtracts. A fraction is one number, so "1/2" does not end in 2.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)", re.ASCII)


class Task(NamedTuple):
    prompt: str
    answer: str
    where: str
    """Its file and line."""
    solution: str = ""
    inputs: tuple[MediaFile, ...] = ()
    """Media that the model reads before the prompt."""

    def prompt_ids(self, tokenizer: TextTokenizer) -> list[int]:
        """For `Request(ids, inputs=task.inputs)`."""
        return encode_task_prompt(tokenizer, self.prompt, bool(self.inputs))

    def encode(self, tokenizer: TextTokenizer) -> tuple[list[int], list[int]]:
        """What training lays out after the inputs: the prompt's ids, and those of `response` with the end token."""
        return self.prompt_ids(tokenizer), encode_task_response(tokenizer, self.response())

    def response(self) -> str:
        """The solution, then the answer on a line of its own unless the solution gives it already."""
        for text in self.solution or self.answer, f"{self.solution}\nAnswer: {self.answer}":
            if self.is_solved_by(text):
                return text
        raise DamagedRecordError(
            f"{self.where}: the solution marks {self.answer_in(text)[:40]!r} as its answer, and not "
            f"{self.answer[:40]!r}. Mend or remove the line."
        )

    def answer_in(self, response: str) -> str:
        """The answer that `response` gives, or "" if it gives none.

        If it marks one, with "Answer:" or with "####" before a number, only the rest of that line counts. Where a
        number is expected, the answer is the last number. Otherwise it is the last line.
        """
        text = marked[1] if (marked := _MARKED.search(response)) else response
        if _NUMBER.fullmatch(self.answer):
            return ["", *_NUMBER.findall(text)][-1]
        return text.strip().rpartition("\n")[2].strip()

    def is_solved_by(self, response: str) -> bool:
        """Exact match, but for the spelling of a number: 1,250.50 matches 1250.5."""
        return _plain(self.answer_in(response)) == _plain(self.answer)

    def before_answer(self) -> str:
        """The solution, up to where it first gives the answer: a number by its magnitude, and words in any case."""
        if _NUMBER.fullmatch(self.answer):
            magnitude = _plain(self.answer.lstrip("-"))
            found = (each for each in _NUMBER.finditer(self.solution) if _plain(each[0].lstrip("-")) == magnitude)
        else:
            words = re.compile(rf"(?<![a-z\d]){re.escape(self.answer)}(?![a-z\d])", re.IGNORECASE)
            found = (each for each in words.finditer(self.solution))
        return next((self.solution[: each.start()] for each in found), self.solution)


def _plain(answer: str) -> str:
    if not _NUMBER.fullmatch(answer):
        return answer
    whole, _, decimals = answer.replace(",", "").partition(".")
    return f"{whole}{'0' * (whole in ('', '-'))}.{decimals.rstrip('0')}"


def holds_tasks(path: Path, text_key: str) -> bool:
    """Whether `path` is JSON lines that begin with a prompt or an answer, and not with a text or a chat."""
    return format_of(path, text_key) is Format.TASKS


def read_tasks(path: Path, on_damage: OnDamage = refuse) -> Iterator[Task]:
    """The tasks in a file of JSON lines. Keys that are no field of a `Task` are passed over."""
    locate = locator(path)
    for where, record in read_objects(path, _KEYS, on_damage):
        with skipping(on_damage):
            task, inputs = task_in(record, where)
            yield task._replace(inputs=tuple(locate(named, where) for named in inputs))


def task_in(record: dict[str, Any], where: str) -> tuple[Task, list[Named]]:
    """A line's task, and apart from it the inputs, which are yet to be found."""
    # Tables that were exported as JSON hold numeric answers as numbers.
    if type(number := record.get("answer")) in (int, float) and _NUMBER.fullmatch(str(number)):
        record["answer"] = str(number)
    for key in _KEYS:
        if key not in record:
            raise DamagedRecordError(
                f"{where} has no key {key!r}, only {list(record)[:20]}. A task needs a prompt and an answer. If the "
                "file holds plain texts, name their key in data.text_key (--text-key in ernie eval)."
            )
        if not string_in(record, key, where).strip():
            raise DamagedRecordError(f"{where}: {key!r} is empty. Mend or remove the line.")
    if "\n" in (answer := record["answer"].strip()):
        raise DamagedRecordError(f"{where}: 'answer' has several lines. Give the final answer, without the working.")
    solution = "" if record.get("solution") is None else string_in(record, "solution", where).strip()
    paths = given if isinstance(given := record.get("inputs") or [], list) else [given]
    inputs = [name_inside(string_in({"inputs": path}, "inputs", where), where) for path in paths]
    return Task(record["prompt"], answer, where, solution), inputs
