"""What every text tokenizer offers, and the two ways to get one."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.tokenizers import bpe
from megatron_ernie.tokenizers.bpe_training import learn_merges
from megatron_ernie.tokenizers.huggingface import ALWAYS_STARTS, HuggingFaceTokenizer
from megatron_ernie.tokenizers.settings import TextTokenizerSettings

DEFAULT_DROPOUT = 0.05


class TextTokenizer(Protocol):
    """Turns text into ids below `vocab_size`, and back."""

    vocab_size: int
    start_id: int
    end_id: int
    """May equal `start_id`."""
    end_ids: tuple[int, ...]
    """All tokens that end generation, such as the end of a turn in a chat."""
    dropout: float
    """The chance to skip a merge when `encode` is given seeds."""
    fingerprint: str
    """A hash of all that decides the ids, dropout included. Saving and loading keep it."""

    def encode(self, texts: Sequence[str], seeds: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """All texts' ids, joined, as int32 without start or end tokens, and each text's number of ids as int64.

        One uint64 seed per text turns dropout on. A text's ids depend only on that text and its seed.
        """

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a prompt, never none: as transformers gives them or, for a new model, after the start token.

        Unlike a document, a prompt may spell special tokens, as a chat template does.
        """

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of `ids`, without special tokens. A broken character becomes U+FFFD."""

    def save(self, folder: str | Path) -> None:
        """Write all that `load_text_tokenizer(folder)` needs."""


def train_text_tokenizer(texts: Iterable[str], settings: TextTokenizerSettings) -> TextTokenizer:
    """Train on all of `texts`, in any order. The caller bounds them by `settings.sample_characters`."""
    merges = learn_merges(list(texts), settings.vocab_size, settings.phrase_length)
    return bpe.BpeTokenizer(merges, DEFAULT_DROPOUT if settings.dropout is None else settings.dropout)


def load_text_tokenizer(name_or_path: str | Path, settings: TextTokenizerSettings | None = None) -> TextTokenizer:
    """Load a saved tokenizer, or one of Hugging Face's by hub name, folder or tokenizer.json.

    The `dropout`, `start_token` and `end_token` that `settings` gives replace the tokenizer's own.
    """
    settings = settings or TextTokenizerSettings()
    path = user_path(name_or_path)
    file = path / bpe.FILE_NAME if path.is_dir() else path
    if file.name == bpe.FILE_NAME and file.is_file():
        if settings.start_token is not None or settings.end_token is not None:
            raise UserError(
                f"{file} has its own start and end tokens. Remove tokenizers.text.start_token and end_token."
            )
        return bpe.BpeTokenizer.load(file, settings.dropout)
    if settings.dropout:
        raise UserError(
            f"tokenizers.text.dropout cannot apply to {name_or_path}: the dropout of Hugging Face tokenizers takes no "
            "seed, so the run could not be repeated. Remove it."
        )
    tokenizer = HuggingFaceTokenizer.load(str(name_or_path), settings.start_token, settings.end_token)
    if settings.path:  # A config names it for a new model, whose documents will all begin with the start token.
        tokenizer.config[ALWAYS_STARTS] = True
    return tokenizer
