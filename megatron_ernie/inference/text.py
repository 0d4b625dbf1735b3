"""Generating text: a token in each step, or two where a draft was right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_ernie.inference.lane import Lane, Span
from megatron_ernie.inference.prompt import Reader
from megatron_ernie.inference.request import Generation, Request
from megatron_ernie.inference.stream import Stream
from megatron_ernie.tokenizers.text import TextTokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
SEARCHED_TOKENS = 16


class Continuation:
    """Decodes tokens as they read after a prompt: alone, they could lose a leading space or half a character."""

    def __init__(self, tokenizer: TextTokenizer, prompt: list[int]) -> None:
        self.tokenizer = tokenizer
        # A short tail is context enough if it begins at a character. Four tokens hold any character.
        tails = (prompt[-length:] for length in range(4, 12))
        whole = tokenizer.decode(prompt)
        self.context = next((tail for tail in tails if self._ends(whole, tail)), prompt)
        self.known = tokenizer.decode(self.context)

    def text(self, ids: list[int]) -> str:
        joined = self.tokenizer.decode(self.context + ids)
        # A character that the prompt left broken changes once it is whole, and then belongs to the continuation.
        return joined[_common_length(self.known, joined) :]

    def _ends(self, whole: str, tail: list[int]) -> bool:
        text = self.tokenizer.decode(tail)
        return bool(text.strip()) and whole.endswith(text) and BROKEN not in text


def _common_length(first: str, second: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


class StopSearch:
    """Looks for stop strings in a growing text, and decodes only its latest tokens each time."""

    def __init__(self, continuation: Continuation, stops: Sequence[str]) -> None:
        self.continuation, self.stops = continuation, stops
        self.ids: list[int] = []
        self.before = ""
        """Of the text before `ids`, as much as a stop string can reach."""

    def finds(self, token: int) -> bool:
        """Whether one is there with this next token."""
        self.ids.append(token)
        text = self.before + self.continuation.text(self.ids)
        if len(self.ids) >= SEARCHED_TOKENS and not text.endswith(BROKEN):
            self.continuation = Continuation(self.continuation.tokenizer, self.continuation.context + self.ids)
            self.ids, self.before = [], text[-max(map(len, self.stops)) :]
        return any(stop in text for stop in self.stops)


class TextStream(Stream):
    def __init__(self, request: Request, reader: Reader) -> None:
        prompt, stored = reader.prompt(request), reader.stored
        # The last token is sampled, but never read.
        positions = min(prompt.length + request.max_tokens - 1, stored.max_length)
        super().__init__(request, prompt, [Lane(prompt.parts, prompt.length, positions)])
        self.tokens, self.end_ids = self.lane.tokens, stored.end_ids
        self.continuation = Continuation(stored.tokenizer, prompt.ids)
        self.search = StopSearch(self.continuation, request.stop_strings)
        spelled = (stored.tokenizer.encode_prompt(stop) for stop in request.stop_strings)
        self.stop_ids = {ids[-1] for ids in spelled if not stored.tokenizer.decode(ids)}
        """Stop strings that spell a special token, which never shows in the text."""
        self.draft: int | None = None
        self.drafted = self.accepted = 0
        self.log_probs: list[float] = []
        self.experts: list[Tensor] = []

    @property
    def wants_draft(self) -> bool:
        has_room = len(self.tokens) < self.lane.positions
        return self.request.speculate and bool(self.log_probs) and self.finish_reason is None and has_room

    def spans(self, count: int) -> list[Span]:
        span = self.lane.span(self.lane.reach(count))
        if self.draft is not None:
            span.tokens.append(self.draft)
        return [span]

    def advance(self, span: Span, samples: list[tuple[int, float]], experts: Tensor | None) -> None:
        """Take in a step: the tokens and log-probabilities sampled after `span`, and its rows' `experts`."""
        if samples:
            self._append(*samples[0])
        if self.draft is not None:
            right, self.draft = self.tokens[-1] == self.draft, None
            self.drafted += 1
            self.accepted += right
            if right and self.finish_reason is None:
                self._append(*samples[1])
        # A wrong draft's keys stay in the cache, unseen, until the true token's replace them.
        self.lane.cached = min(span.end, len(self.tokens) - 1)
        if self.request.experts and experts is not None:
            self.experts.append(experts[: self.lane.cached - span.start].clone())

    def result(self) -> Generation:
        assert self.finish_reason is not None
        ids = self.tokens[self.prompt.length :]
        text = self.continuation.text(ids[:-1] if self.finish_reason == "end" else ids)
        cut = min((text.index(stop) for stop in self.request.stop_strings if stop in text), default=None)
        return Generation(
            "text",
            self.finish_reason,
            self.prompt.ids,
            notes=self.prompt.notes,
            text=text[:cut],
            token_ids=ids,
            log_probs=self.log_probs,
            experts=torch.cat(self.experts) if self.experts else None,
            drafted=self.drafted,
            accepted=self.accepted,
        )

    def _append(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if token in self.end_ids:
            self.finish_reason = "end"
        elif token in self.stop_ids or (self.request.stop_strings and self.search.finds(token)):
            self.finish_reason = "stop"
        elif len(self.log_probs) == self.request.max_tokens:
            self.finish_reason = "max_tokens"
        elif len(self.tokens) > self.lane.positions:
            self.finish_reason = "max_length"
