"""A request on its way through the engine: its tokens so far, and when it ends."""

import operator

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import FinishReason, Generation, Request
from megatron_ernie.inference.rows import Span
from megatron_ernie.inference.sampling import Draw
from megatron_ernie.tokenizers.text import TextTokenizer

LONGEST_TOKEN = 1024
"""More characters than any token has. It lets a huge text be refused without tokenizing it."""


def prompt_ids(request: Request, stored: StoredModel) -> list[int]:
    """The ids that the model reads for a request's prompt, which must fit."""
    limit = f"the model's max_length is {stored.max_length:,} tokens. Shorten it."
    if isinstance(request.prompt, str):
        if len(request.prompt) > LONGEST_TOKEN * stored.max_length:
            raise UserError(f"the prompt has {len(request.prompt):,} characters, and {limit}")
        ids = stored.tokenizer.encode_prompt(request.prompt)
    else:
        try:
            ids = [operator.index(token) for token in request.prompt]
        except TypeError as error:
            raise UserError(
                "a prompt is one text or one list of token ids. For many, give Requests to generate_all."
            ) from error
    if not ids:
        raise UserError("the prompt has no token. Give at least one.")
    if len(ids) > stored.max_length:
        raise UserError(f"the prompt has {len(ids):,} tokens, and {limit}")
    if min(ids) < 0 or max(ids) >= stored.tokenizer.vocab_size:
        raise UserError(f"the prompt has an id outside 0 to {stored.tokenizer.vocab_size - 1}. Use model.tokenizer.")
    return ids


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
        return bool(text.strip()) and whole.endswith(text) and "\N{REPLACEMENT CHARACTER}" not in text


def _common_length(first: str, second: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


class Stream:
    def __init__(self, number: int, request: Request, stored: StoredModel) -> None:
        self.number, self.request, self.end_ids = number, request, stored.end_ids
        self.prompt = prompt_ids(request, stored)
        self.tokens = self.prompt.copy()
        self.continuation = Continuation(stored.tokenizer, self.prompt)
        spelled = (stored.tokenizer.encode_prompt(stop) for stop in request.stop_strings)
        self.stop_ids = {ids[-1] for ids in spelled if not stored.tokenizer.decode(ids)}
        """Stop strings that spell a special token, which never shows in the text."""
        self.positions = min(len(self.prompt) + request.max_tokens - 1, stored.max_length)
        """The most that it will cache. The last token is sampled, but never read."""
        self.pages = np.empty(0, np.int32)
        self.cached = 0
        self.draft: int | None = None
        self.drafted = self.accepted = 0
        self.log_probs: list[float] = []
        self.experts: list[Tensor] = []
        self.finish_reason: FinishReason | None = None

    @property
    def unread(self) -> int:
        """The tokens that the model has yet to read: what is left of the prompt, or the last one sampled."""
        return len(self.tokens) - self.cached

    @property
    def wants_draft(self) -> bool:
        has_room = len(self.tokens) < self.positions
        return self.request.speculate and bool(self.log_probs) and self.finish_reason is None and has_room

    def span(self, count: int) -> Span:
        """The next `count` unread tokens, and the draft."""
        tokens = self.tokens[self.cached : self.cached + count]
        return Span(tokens if self.draft is None else [*tokens, self.draft], self.cached, self.pages)

    def draw(self, position: int) -> Draw:
        return Draw(self.request.temperature, self.request.top_p, self.request.seed, position)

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
        self.cached = min(span.end, len(self.tokens) - 1)
        if self.request.experts and experts is not None:
            self.experts.append(experts[: self.cached - span.start].clone())

    def result(self) -> Generation:
        assert self.finish_reason is not None
        ids = self.tokens[len(self.prompt) :]
        text = self.continuation.text(ids[:-1] if self.finish_reason == "end" else ids)
        cut = min((text.index(stop) for stop in self.request.stop_strings if stop in text), default=None)
        experts = torch.cat(self.experts) if self.experts else None
        return Generation(
            text[:cut], self.prompt, ids, self.log_probs, experts, self.finish_reason, self.drafted, self.accepted
        )

    def _append(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if token in self.end_ids:
            self.finish_reason = "end"
        elif token in self.stop_ids or (self.request.stop_strings and self._has_stop_string()):
            self.finish_reason = "stop"
        elif len(self.log_probs) == self.request.max_tokens:
            self.finish_reason = "max_tokens"
        elif len(self.tokens) > self.positions:
            self.finish_reason = "max_length"

    def _has_stop_string(self) -> bool:
        text = self.continuation.text(self.tokens[len(self.prompt) :])
        return any(stop in text for stop in self.request.stop_strings)
