"""A Hugging Face chat template, rendered in Jinja's sandbox and tokenized as `apply_chat_template` does it."""

import hashlib
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer
from megatron_ernie.tokenizers.text import TextTokenizer

ASSISTANT = "assistant"
TOOLS, FIELDS = "tools", "fields"
"""The roles of turns that nobody speaks, whose one part is JSON: the tools on offer, and the next turn's other keys,
such as `tool_calls`. So whatever stores, compares or counts the texts of a chat needs to know nothing of tools."""
TODAY = datetime(2025, 1, 1)
"""For templates that write the date. The true one would change the data of a run that resumes."""

_FEW_REPLIES = 12
_PRIVATE_USE = range(0x10FFFD, 0xF0000, -1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")

Messages = list[dict[str, Any]]


class Turn(NamedTuple):
    role: str
    parts: tuple[Any, ...]
    """Texts, and whatever stands for media."""


class Run(NamedTuple):
    content: Any
    """A list of ids, or a turn's part that is not text."""
    trained: bool
    """Whether the assistant says it."""


class ChatTemplate:
    """While it renders, characters that the turns lack stand in for media, and hide the special tokens they spell."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, source: str) -> None:
        self._tokenizer, self._source, whole = tokenizer, source, tokenizer.unaltered
        bounds = {tokenizer.start_id, *tokenizer.end_ids}
        added = whole.get_added_tokens_decoder().items()
        self._special = {token: entry.content for token, entry in added if entry.special or token in bounds}
        self._spelling = re.compile(f"(?={'|'.join(map(re.escape, self._special.values())) or '(?!)'}).", re.DOTALL)
        self._initials = sorted({spelling[0] for spelling in self._special.values()})
        self._names = {key: name for key, name in tokenizer.config.items() if key.endswith("_token") and name}
        self._names["bos_token"], self._names["eos_token"] = map(
            whole.id_to_token, (tokenizer.start_id, tokenizer.end_id)
        )
        about = json.dumps([source, self._names, tokenizer.end_ids], sort_keys=True)
        self.fingerprint = hashlib.sha256(about.encode()).hexdigest()

    @cached_property
    def closing(self) -> list[int]:
        """The ids that follow the assistant's last words."""
        last = list(self.encode([Turn("user", ("a",)), Turn(ASSISTANT, ("b",))], asks=False))[-1]
        return [] if last.trained else last.content

    def encode(self, turns: Sequence[Turn], asks: bool) -> Iterator[Run]:
        """If it `asks`, the assistant's next turn is opened, and no text is trained."""
        taken = set(self._source).union(*(part for turn in turns for part in turn.parts if isinstance(part, str)))
        spare = (character for character in map(chr, _PRIVATE_USE) if character not in taken)
        probe, masks = next(spare), dict(zip(self._initials, spare, strict=False))
        media: dict[str, Run] = {}

        def written(part: Any, role: str) -> str:
            if isinstance(part, str):
                return self._spelling.sub(lambda match: masks[match[0]], part)
            media[mark := next(spare)] = Run(part, role == ASSISTANT)
            return mark

        messages, tools = _messages((role, "".join(written(part, role) for part in parts)) for role, parts in turns)
        render = partial(self._render, tools=tools)
        text = render(messages, asks)
        spans = [] if asks else _spans(render, messages, text, probe)
        if tools and self._render(messages, asks, tools=None) == text:
            raise _refusal(messages, "it leaves out the tools")
        if "tool_calls" not in self._source and any("tool_calls" in each for each in messages):
            raise _refusal(messages, "it leaves out the tool calls")
        if any(mark not in text for mark in media):
            raise _refusal(messages, "it leaves out a turn that has media")
        unmask, place = {ord(mask): initial for initial, mask in masks.items()}, 0
        for stretch in re.split(f"([{probe}{''.join(media)}])", text):
            yield from [media[stretch]] if stretch in media else self._text(stretch, place, spans, unmask)
            place += len(stretch)

    def _text(self, text: str, place: int, spans: Sequence[tuple[int, int]], unmask: dict[int, str]) -> Iterator[Run]:
        """`text` begins at `place`. A token is trained if it reaches into one of `spans`."""
        begins = [begin for begin, _ in spans]

        def is_trained(entry: tuple[int, int, int]) -> bool:
            token, begin, end = entry
            span = bisect_right(begins, place + end - 1) - 1
            return span >= 0 and place + begin < spans[span][1] and token not in self._tokenizer.end_ids

        for trained, entries in groupby(self._tokens(text, unmask), is_trained):
            yield Run([token for token, _, _ in entries], trained)

    def _tokens(self, text: str, unmask: dict[int, str]) -> list[tuple[int, int, int]]:
        """Each id with its characters. What lies between two special tokens is read again if it hid another."""
        tokens, shown = _located(self._tokenizer.unaltered, text, 0), text.translate(unmask)
        if shown == text:
            return tokens
        special = [(n, begin, end) for n, (token, begin, end) in enumerate(tokens) if token in self._special]
        edges = [(-1, 0, 0), *special, (len(tokens), len(text), len(text))]
        for (first, _, begin), (last, end, _) in reversed(list(pairwise(edges))):
            if shown[begin:end] != text[begin:end]:
                tokens[first + 1 : last] = _located(self._tokenizer.literal, shown[begin:end], begin)
        return tokens

    def _render(self, messages: Messages, asks: bool, tools: Any) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=asks, tools=tools, documents=None, **self._names
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            raise _refusal(messages, str(error)) from error

    @cached_property
    def _template(self) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
        # transformers' own tag marks the assistant's words, and writes nothing.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self._source)
        return sandbox.from_string(source)


def template_of(tokenizer: TextTokenizer) -> ChatTemplate | None:
    return _own_template(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else None


@lru_cache(maxsize=4)
def _own_template(tokenizer: HuggingFaceTokenizer) -> ChatTemplate | None:
    if not (source := tokenizer.config.get("chat_template")):
        return None
    for each in source if isinstance(source, list) else [source]:
        match each:
            case (str() as text) | {"name": "default", "template": str() as text}:
                return ChatTemplate(tokenizer, text)
    raise UserError("none of the model's chat templates is named default. Name one so, and import it again.")


def _messages(turns: Iterable[tuple[str, str]]) -> tuple[Messages, Any]:
    """The messages and the tools, as a template takes them."""
    messages: Messages = []
    tools, fields = None, {}
    for role, content in turns:
        if role == TOOLS:
            tools = json.loads(content)
        elif role == FIELDS:
            fields = json.loads(content)
        else:
            messages.append({"role": role, "content": content} | fields)
            fields = {}
    return messages, tools


def _spans(render: Callable[..., str], messages: Messages, text: str, probe: str) -> list[tuple[int, int]]:
    """The `_span` of each reply. That renders all turns, so a long conversation is halved if its halves read the same.

    They share two replies, because templates write the first and the last in ways of their own.
    """
    replies = [number for number, each in enumerate(messages) if each["role"] == ASSISTANT]
    if len(replies) > _FEW_REPLIES:
        middle = len(replies) // 2
        early, late = messages[: replies[middle + 1]], messages[: replies[0]] + messages[replies[middle - 1] :]
        head, tail = render(early, asks=False), render(late, asks=False)
        *before, (cut, _) = _spans(render, early, head, probe)
        (_, resumed), *after = _spans(render, late, tail, probe)
        if text.startswith(head[:cut]) and text.endswith(tail[resumed:]):
            shift = len(text) - len(tail)
            return before + [(begin + shift, end + shift) for begin, end in after]
    return [_span(render, messages, number, text, probe) for number in replies]


def _span(render: Callable[..., str], messages: Messages, number: int, text: str, probe: str) -> tuple[int, int]:
    """Where in `text` the assistant says turn `number`: all that changes with it, from where it is asked for."""
    other = [*messages[:number], {"role": ASSISTANT, "content": probe}, *messages[number + 1 :]]
    head, found, tail = render(other, asks=False).partition(probe)
    if not found:
        raise _refusal(messages, "it leaves out a turn of the assistant")
    # Some templates write an earlier turn differently once others follow it.
    asked = render(messages[:number], asks=True)
    begin = len(asked if text.startswith(asked) else commonprefix([text, head]))  # noqa: RUF071 (not paths)
    shared = tail if text.endswith(tail, begin) else commonprefix([text[begin:][::-1], tail[::-1]])  # noqa: RUF071
    return begin, len(text) - len(shared)


def _located(tokenizer: Any, text: str, place: int) -> list[tuple[int, int, int]]:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    pairs = zip(encoding.ids, encoding.offsets, strict=True)
    return [(token, place + begin, place + end) for token, (begin, end) in pairs]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _refusal(messages: Messages, cause: str) -> UserError:
    first = next((each for each in messages if each["role"] != "system"), messages[0])["content"]
    return UserError(
        f"the model's chat template fails on the conversation that begins {first[:60]!r}: {cause[:200]}. "
        "Mend the conversation, or mend the template in the Hugging Face folder and import that again."
    )
