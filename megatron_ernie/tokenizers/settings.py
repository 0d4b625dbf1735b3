"""The `tokenizers` section of the config."""

from pydantic import Field

from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.audio.settings import AudioCodecSettings
from megatron_ernie.tokenizers.source import TokenizerSource
from megatron_ernie.tokenizers.vision.settings import VisionTokenizerSettings

_ONLY_TO_TRAIN = frozenset({"vocab_size", "sample_characters", "phrase_length"})
_ONLY_TO_LOAD = frozenset({"start_token", "end_token"})


class TextTokenizerSettings(TokenizerSource):
    """Where to find a text tokenizer, or how to train one. A bare string means `path`."""

    path: str | None = Field(default=None, min_length=1)
    """A saved tokenizer, or one of Hugging Face's: a hub name, a folder or a tokenizer.json. Unset, one is trained."""
    vocab_size: int = Field(default=32_768, ge=258, le=2**20)
    """Tokens to train, counting 256 bytes and the start and end tokens. A small corpus may give fewer."""
    sample_characters: int = Field(default=30_000_000, ge=1)
    """The most text to train on."""
    phrase_length: int | None = Field(default=4, ge=2)
    """Chinese phrases this long or longer become tokens only if they are one word. Null turns the filter off."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """The chance to skip a merge in training text. Unset, a new tokenizer has 0.05 and a saved one its own."""
    start_token: str | None = None
    """The token before each document, for a Hugging Face tokenizer whose files name none or the wrong one."""
    end_token: str | None = None
    """The token after each document, likewise."""

    @property
    def _inapplicable(self) -> frozenset[str]:
        return _ONLY_TO_LOAD if self.path is None else _ONLY_TO_TRAIN


class TokenizerSettings(Settings):
    """One tokenizer for each modality."""

    text: TextTokenizerSettings = TextTokenizerSettings()
    audio: AudioCodecSettings = AudioCodecSettings()
    vision: VisionTokenizerSettings = VisionTokenizerSettings()
