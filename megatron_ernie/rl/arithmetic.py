"""`builtin:arithmetic`: synthetic problems of one to three steps on whole numbers up to 100, with their working."""

import operator
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random

NAME = "builtin:arithmetic"
PROBLEMS, HELD_OUT, LARGEST = 15_000, 300, 100

_FORMS = {"+": 90, "-": 80, "*": 30, "/": 20, "++": 35, "+++": 10, "*/": 10, "--": 8, "*+": 2, "*-": 2, "**": 2}
"""The operators of a problem, which apply from the left, and how often each form is drawn."""
_APPLY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def problems(excluded: Iterable[str]) -> Iterator[dict[str, str]]:
    """None is one of the `excluded` prompts, even with its numbers in another order."""
    barred = set(map(_unordered, excluded))
    return islice((each for each in _drawn(seed=0) if _unordered(each["prompt"]) not in barred), PROBLEMS)


def held_out() -> Iterator[dict[str, str]]:
    """For validation."""
    return islice(_drawn(seed=1), HELD_OUT)


def _unordered(prompt: str) -> tuple[str, ...]:
    return tuple(sorted(re.findall(r"\d+|[-+*/]", prompt)))


def _drawn(seed: int) -> Iterator[dict[str, str]]:
    """Each only once."""
    random, seen = Random(seed), set[str]()
    while True:
        (form,) = random.choices(list(_FORMS), list(_FORMS.values()))
        while not (problem := _try(form, random)):
            pass
        if problem["prompt"] not in seen:
            seen.add(problem["prompt"])
            yield problem


def _number(random: Random) -> int:
    """As in word problems, small and round ones are likelier."""
    number = 1 + int((LARGEST - 1) * random.random() ** 2)
    return number - number % 5 if number > 10 and random.random() < 0.25 else number


def _try(form: str, random: Random) -> dict[str, str] | None:
    """None if a step leaves the whole numbers up to LARGEST."""
    value, *operands = (_number(random) for _ in range(len(form) + 1))
    prompt, lines = str(value), []
    for sign, operand in zip(form, operands, strict=True):
        result = _APPLY[sign](value, operand)
        if result % 1 or not 0 <= result <= LARGEST or (sign == "/" and operand == 1):
            return None
        lines.append(f"{value}{sign}{operand}={int(result)}")
        prompt, value = f"{prompt}{sign}{operand}", int(result)
    return {"prompt": f"{prompt}=?", "solution": "\n".join(lines), "answer": str(value)}
