"""Tasks with checkable answers: reading them, and the one rule for whether a response gives the answer."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ernie.data.reading.formats import Format, format_of
from megatron_ernie.data.reading.readers import read_records, string_in
from megatron_ernie.errors import UserError

_KEYS = ("prompt", "answer")

_MARKED = re.compile(r"(?:\banswer[ *]*:\**|####(?=\s*[-$\d]))\s*(.*)", re.IGNORECASE)
# A hyphen after a letter, a digit or a bracket subtracts. A fraction is one number, so "1/2" does not end in 2.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)", re.ASCII)


class Task(NamedTuple):
    prompt: str
    answer: str
    where: str
    """Its file and line."""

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


def _plain(answer: str) -> str:
    if not _NUMBER.fullmatch(answer):
        return answer
    whole, _, decimals = answer.replace(",", "").partition(".")
    return f"{whole}{'0' * (whole in ('', '-'))}.{decimals.rstrip('0')}"


def holds_tasks(path: Path, text_key: str) -> bool:
    """Whether `path` is JSON lines that begin with a prompt or an answer, and not with a text to train on."""
    if format_of(path) is not Format.JSON_LINES:
        return False
    _, first = next(read_records(path, [text_key]), ("", {}))
    return text_key not in first and any(key in first for key in _KEYS)


def read_tasks(path: Path) -> Iterator[Task]:
    """The tasks in a file of JSON lines. Keys other than `prompt` and `answer` are passed over."""
    for where, record in read_records(path, _KEYS):
        # Tables that were exported as JSON hold numeric answers as numbers.
        if type(number := record.get("answer")) in (int, float) and _NUMBER.fullmatch(str(number)):
            record["answer"] = str(number)
        for key in _KEYS:
            if key not in record:
                raise UserError(
                    f"{where} has no key {key!r}, only {list(record)[:20]}. A task needs a prompt and an answer."
                )
            if not string_in(record, key, where).strip():
                raise UserError(f"{where}: {key!r} is empty. Mend or remove the line.")
        if "\n" in (answer := record["answer"].strip()):
            raise UserError(f"{where}: 'answer' has several lines. Give the final answer alone, without the working.")
        yield Task(record["prompt"], answer, where)
