"""Conversations in the `messages` form, from files and from requests."""

import json
from collections.abc import Callable
from typing import Any

from megatron_ernie.data.reading.lines import Fields, parse_object
from megatron_ernie.data.reading.listings import Listed, name_inside, parts_in
from megatron_ernie.data.reading.tasks import task_in
from megatron_ernie.errors import DamagedRecordError
from megatron_ernie.tokenizers.chat import ROLES, TASK
from megatron_ernie.tokenizers.chat_template import ASSISTANT, FIELDS, TOOLS, Turn

_FORM = f'Give a list of {{"role": ..., "content": ...}}, with the roles {", ".join(ROLES)}.'
_CALL = 'A call is {"function": {"name": "...", "arguments": {...}}}.'
_UNREAD = ("functions", "function_call", "reasoning_content")
"""Passing over these would train another conversation than the file holds."""


def chat_in(fields: Fields, where: str) -> Listed:
    """A line's turns, up to the assistant's last. The line may also be a task."""
    if "messages" not in fields and ("prompt" in fields or "answer" in fields):
        task, inputs = task_in(fields, where)
        turns = [Turn(TASK, (*inputs, task.prompt)), Turn(ASSISTANT, (task.response(),))]
    else:
        turns = turns_in(fields, where, name_inside)
    while turns and turns[-1].role != ASSISTANT:
        turns.pop()
    if next((role for role, _ in turns if role not in (TOOLS, FIELDS)), ASSISTANT) == ASSISTANT:
        raise DamagedRecordError(f"{where} needs a turn of the assistant, and another turn first. Mend or remove it.")
    parts = tuple(part for turn in turns for part in turn.parts)
    return Listed(parts, turns=tuple((turn.role, len(turn.parts)) for turn in turns))


def turns_in(chat: Fields, where: str, name: Callable[[str, str], Any]) -> list[Turn]:
    """From its `messages` and `tools`. `name` makes the part for a path of media, given also its place."""
    _refuse_unread(chat, where)
    if not isinstance(messages := chat.get("messages"), list) or not messages:
        raise DamagedRecordError(f"{where} has no list of messages. {_FORM}")
    turns = [_as_turn(TOOLS, tools)] if (tools := _tools_in(chat, where)) else []
    for number, message in enumerate(messages, 1):
        turns += _message(message, f"{where}, message {number}", name)
    return turns


def _message(message: Any, where: str, name: Callable[[str, str], Any]) -> list[Turn]:
    fields = message if isinstance(message, dict) else {}
    _refuse_unread(fields, where)
    role, content, calls = fields.get("role"), fields.get("content"), fields.get("tool_calls")
    content = "" if calls and content is None else content
    if role not in ROLES or not isinstance(content, str | list) or (calls and role != ASSISTANT) or fields.get("tools"):
        raise DamagedRecordError(f"{where} is {json.dumps(message, ensure_ascii=False):.80}. {_FORM}")
    turn = Turn(role, tuple(parts_in(content, where, name)))
    if calls:
        calls = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
        return [_as_turn(FIELDS, {"tool_calls": calls}), turn]
    if role == ASSISTANT and all(isinstance(part, str) and part.isspace() for part in turn.parts):
        raise DamagedRecordError(f"{where}: the assistant says nothing. Mend or remove it.")
    if role == "tool" and (about := {key: fields[key] for key in ("tool_call_id", "name") if fields.get(key)}):
        return [_as_turn(FIELDS, about), turn]
    return [turn]


def _call(call: Any, where: str) -> Fields:
    """In the form that templates expect. OpenAI's has the arguments as a string of JSON."""
    match call:
        case {"function": {"name": str() as name} as function} | ({"name": str() as name} as function):
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = parse_object(arguments, f"{where}: the argument string of {name:.40}", ["city"])
            if isinstance(arguments, dict):
                identity = {"id": call["id"]} if call.get("id") else {}
                return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise DamagedRecordError(f"{where} has the tool call {json.dumps(call, ensure_ascii=False):.80}. {_CALL}")


def _tools_in(chat: Fields, where: str) -> list[Fields]:
    tools = chat.get("tools") or []
    if isinstance(tools, str):  # As tables keep them, since each tool has other keys.
        tools = parse_object(f'{{"tools": {tools}}}', f"{where}: the string of tools", ["name"])["tools"]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise DamagedRecordError(f"{where}: 'tools' is not a list of objects. Give each tool's JSON schema.")
    return tools


def _as_turn(role: str, value: Any) -> Turn:
    return Turn(role, (json.dumps(value, ensure_ascii=False),))


def _refuse_unread(fields: Fields, where: str) -> None:
    for key in filter(fields.get, _UNREAD):
        raise DamagedRecordError(f"{where} has {key!r}, which is not read. Write it into a turn, or remove it.")
    if fields.get("role") == ASSISTANT and fields.get("weight") not in (None, 1):
        raise DamagedRecordError(f"{where} has a 'weight', but the assistant's turns all count alike. Remove it.")
