"""The built-in rewards, and the names of all built-in functions. A reward of 1 or more means correct."""

from typing import Any

from megatron_ernie.data.reading.tasks import Task
from megatron_ernie.errors import UserError

NAMED = {
    "rl.reward": {name: f"{__name__}:{name}" for name in ("match", "exact")},
    "rl.environment": {"calculator": f"{__package__}.calculator:reply"},
}
BUILT_IN = frozenset(path for paths in NAMED.values() for path in paths.values())


def match(response: str, task: dict[str, Any]) -> float:
    """The rule of `ernie eval`: the final answer is the task's, however a number is spelled."""
    return float(Task(task["prompt"], task["answer"], "").is_solved_by(response))


def exact(response: str, task: dict[str, Any]) -> float:
    """The whole response is the answer, but for space around it."""
    return float(response.strip() == task["answer"])


def function_path(key: str, value: str) -> str:
    """The function that the setting `key` names."""
    source, _, name = (path := NAMED[key].get(value, value)).rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(
            f"{key}={value} is unknown. Use {', '.join(NAMED[key])}, or name your own function as module:function or "
            "file.py:function."
        )
    return path
