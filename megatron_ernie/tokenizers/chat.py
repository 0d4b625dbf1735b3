"""From the turns of a conversation to the parts of a document. Training and generation both come through here."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from megatron_ernie.sequence.document import Piece
from megatron_ernie.tokenizers.chat_template import ASSISTANT, FIELDS, Run, Turn, template_of
from megatron_ernie.tokenizers.text import TextTokenizer

ROLES = ("system", "user", ASSISTANT, "tool")
TASK = "task"
"""The role of a task's inputs and prompt. One turn of the assistant follows it."""


class Medium(NamedTuple):
    """A part of a turn that is not text."""

    file: Any
    """As the turn has it."""
    trained: bool
    """Whether it is generated. If not, it is read."""


def encode_chat(tokenizer: TextTokenizer, turns: Sequence[Turn]) -> list[Piece | Medium]:
    """A document that ends with the assistant's last turn. Each piece holds its inputs and one token more."""
    runs = _task(tokenizer, *turns) if turns[0].role == TASK else _runs(tokenizer, turns, asks=False)
    parts: list[Piece | Medium] = []
    for before, (ids, trained), after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        following = after.content if after and isinstance(after.content, list) else []
        if not isinstance(ids, list):
            parts.append(Medium(ids, trained))
        elif trained:
            # A row of media predicts no text, so text that is generated after it needs a token to start from.
            first = before.content[-1] if before and isinstance(before.content, list) else tokenizer.start_id
            parts.append(Piece(np.array([first, *ids, _ending(tokenizer, following)]), len(ids) + 1))
        elif len(tokens := ids if following else [*ids, tokenizer.end_id]) > 1:
            parts.append(Piece(np.array(tokens), len(tokens) - 1, trained=False))
    while parts and not parts[-1].trained:
        parts.pop()
    return parts


def encode_question(tokenizer: TextTokenizer, turns: Sequence[Turn]) -> list[Any]:
    """Lists of ids, and the media between them, up to where the assistant's next turn begins."""
    return [run.content for run in _joined(Run(content, False) for content, _ in _runs(tokenizer, turns, asks=True))]


def encode_task_prompt(tokenizer: TextTokenizer, prompt: str, has_inputs: bool = False) -> list[int]:
    """As a user's turn if the model has a chat template, and else as it is. A task's inputs come before these ids."""
    if template_of(tokenizer):
        (ids,) = encode_question(tokenizer, [Turn("user", (prompt,))])
    else:
        ids = tokenizer.encode_prompt(prompt)
    return [tokenizer.start_id, *ids] if has_inputs and ids[0] != tokenizer.start_id else ids


def encode_task_response(tokenizer: TextTokenizer, response: str) -> list[int]:
    """With the token that ends it."""
    template = template_of(tokenizer)
    return [*_ids(tokenizer, response), _ending(tokenizer, template.closing if template else [])]


def chat_fingerprint(tokenizer: TextTokenizer) -> str:
    """What decides a conversation's ids, beyond the tokenizer's own fingerprint."""
    template = template_of(tokenizer)
    return template.fingerprint if template else "plain"


def _task(tokenizer: TextTokenizer, task: Turn, reply: Turn) -> list[Run]:
    *inputs, prompt = task.parts
    *response, end = encode_task_response(tokenizer, *reply.parts)
    asked = Run(encode_task_prompt(tokenizer, prompt, bool(inputs)), False)
    return [*(Run(each, False) for each in inputs), asked, Run(response, True), Run([end], False)]


def _runs(tokenizer: TextTokenizer, turns: Sequence[Turn], asks: bool) -> list[Run]:
    template = template_of(tokenizer)
    return _joined(template.encode(turns, asks) if template else _plain(tokenizer, turns, asks))


def _plain(tokenizer: TextTokenizer, turns: Sequence[Turn], asks: bool) -> Iterator[Run]:
    """Our own format. A turn is the start token, a line with its role, its content, and the end token.

    The tools are a turn too, and each call follows the content as `<call>`, its JSON and a line break.
    """
    calls = []
    for role, parts in turns:
        if role == FIELDS:
            calls = [call["function"] for call in json.loads(*parts).get("tool_calls", ())]
            continue
        yield Run([tokenizer.start_id, *_ids(tokenizer, f"{role}\n")], False)
        for part in parts:
            yield Run(_ids(tokenizer, part) if isinstance(part, str) else part, role == ASSISTANT)
        while calls:
            yield Run(_ids(tokenizer, f"<call>{json.dumps(calls.pop(0), ensure_ascii=False)}\n"), True)
        yield Run([tokenizer.end_id], False)
    if asks:
        yield Run([tokenizer.start_id, *_ids(tokenizer, f"{ASSISTANT}\n")], False)


def _joined(runs: Iterator[Run]) -> list[Run]:
    """No run is empty, and neighbours of text differ in whether they are trained."""
    joined = []
    filled = (run for run in runs if run.content != [])
    for (is_text, trained), group in groupby(filled, lambda run: (isinstance(run.content, list), run.trained)):
        alike = list(group)
        joined += [Run([token for run in alike for token in run.content], trained)] if is_text else alike
    return joined


def _ending(tokenizer: TextTokenizer, following: Sequence[int]) -> int:
    """The last target of a reply. A template may close it with something at which generation would not stop."""
    return following[0] if following and following[0] in tokenizer.end_ids else tokenizer.end_id


def _ids(tokenizer: TextTokenizer, text: str) -> list[int]:
    return tokenizer.encode([text])[0].tolist()
