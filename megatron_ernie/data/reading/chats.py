"""Conversations in the `messages` form, from files and from requests."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_ernie.data.reading.lines import Fields, read_objects
from megatron_ernie.data.reading.listings import name_inside, parts_in
from megatron_ernie.data.reading.tasks import task_in
from megatron_ernie.errors import DamagedRecordError, OnDamage, skipping
from megatron_ernie.tokenizers.chat import ASSISTANT, ROLES, TASK, Turn

_FORM = f'Give a list of {{"role": ..., "content": ...}}, with the roles {", ".join(ROLES)}.'
_UNREAD = ("tools", "tool_calls", "function_call", "reasoning_content")
"""Passing over these would train another conversation than the file holds."""


def read_chats(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, list[Turn]]]:
    """Each line's place for messages, and its turns up to the assistant's last. A line may also be a task."""
    for where, fields in read_objects(path, ["messages"], on_damage):
        with skipping(on_damage):
            yield where, _chat_in(fields, where)


def _chat_in(fields: Fields, where: str) -> list[Turn]:
    if "messages" not in fields and ("prompt" in fields or "answer" in fields):
        task, inputs = task_in(fields, where)
        return [Turn(TASK, (*inputs, task.prompt)), Turn(ASSISTANT, (task.response(),))]
    _refuse_unread(fields, where)
    turns = turns_in(fields.get("messages"), where, name_inside)
    while turns and turns[-1].role != ASSISTANT:
        turns.pop()
    if not turns or turns[0].role == ASSISTANT:
        raise DamagedRecordError(f"{where} needs a turn of the assistant, and another turn first. Mend or remove it.")
    return turns


def turns_in(messages: Any, where: str, name: Callable[[str, str], Any]) -> list[Turn]:
    """`name` makes the part for a path of media, given also its place."""
    if not isinstance(messages, list) or not messages:
        raise DamagedRecordError(f"{where} has no list of messages. {_FORM}")
    turns = []
    for number, message in enumerate(messages, 1):
        place = f"{where}, message {number}"
        _refuse_unread(message if isinstance(message, dict) else {}, place)
        match message:
            case {"role": str() as role, "content": str() | list() as content} if role in ROLES:
                parts = parts_in(content, place, name)
            case _:
                raise DamagedRecordError(f"{place} is {json.dumps(message, ensure_ascii=False)[:80]}. {_FORM}")
        if role == ASSISTANT and all(isinstance(part, str) and part.isspace() for part in parts):
            raise DamagedRecordError(f"{place}: the assistant says nothing. Mend or remove it.")
        turns.append(Turn(role, tuple(parts)))
    return turns


def _refuse_unread(fields: dict[str, Any], where: str) -> None:
    if key := next((key for key in _UNREAD if fields.get(key)), None):
        raise DamagedRecordError(f"{where} has {key!r}, which is not read. Write it into a turn, or remove it.")
    if fields.get("role") == ASSISTANT and fields.get("weight") not in (None, 1):
        raise DamagedRecordError(f"{where} has a 'weight', but all of the assistant's turns count alike. Remove it.")
