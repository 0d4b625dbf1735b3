"""What the engine is asked, and what it answers. This module imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from megatron_ernie.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["end", "stop", "max_tokens", "max_length"]


@dataclass(frozen=True)
class Limits:
    """They bound a replica's memory, and change no result."""

    max_batch: int = 256
    """Requests that run at once."""
    prefill_rows: int = 2048
    """Prompt tokens read in one step. A longer prompt takes several."""
    cache_tokens: int | None = None
    """Positions in the KV cache. By default, what `max_batch` requests can fill, or what fits."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < 1:
                raise UserError(f"{name} is {value}. Give at least 1.")


@dataclass(frozen=True)
class Request:
    """A prompt and how to continue it. The result depends on these and on the model, never on other requests."""

    prompt: str | Sequence[int]
    """Text, or token ids, to which nothing is added."""
    _: KW_ONLY
    max_tokens: int = 128
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    """Sample among the fewest likeliest tokens that together have this probability."""
    seed: int = 0
    stop: str | Sequence[str] = ()
    """Strings that end the text, and are left out of it."""
    speculate: bool = False
    """Let the MTP head draft a token ahead. This changes the speed, not the tokens."""
    experts: bool = False
    """Report the experts that each position chose."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, Integral) or self.max_tokens < 1:
            raise UserError(f"max_tokens is {self.max_tokens}. Give a whole number of at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature is {self.temperature}. Give a positive number, or 0 for the likeliest token.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}. Give a number above 0 and at most 1.")
        if not isinstance(self.seed, Integral):
            raise UserError(f"seed is {self.seed}. Give a whole number.")
        if "" in self.stop_strings:
            raise UserError("a stop string is empty, and would end the text before it begins. Remove it.")

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()


@dataclass(frozen=True)
class Generation:
    """The continuation of one prompt."""

    text: str
    """Without the prompt, the end token or the stop string."""
    prompt_ids: list[int]
    token_ids: list[int]
    """Every sampled token, the last included."""
    log_probs: list[float]
    """Of each of `token_ids` at the request's temperature (at 1, if that is 0), before top-p."""
    experts: "Tensor | None"
    """If asked for, int32 [positions, MoE layers, k] for the prompt and all of `token_ids` but the last."""
    finish_reason: FinishReason
    """An end token, a stop string, the request's limit, or the model's."""
    drafted: int
    """How many drafts were checked."""
    accepted: int
    """How many of them were right."""

    def save(self, path: str | Path) -> None:
        """Write the text, in UTF-8."""
        try:
            Path(path).write_bytes(self.text.encode())
        except OSError as error:
            raise UserError(f"cannot write {path} ({error.strerror}). Name another file.") from error
