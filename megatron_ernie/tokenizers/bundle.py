"""The tokenizers of one model, which are stored side by side in one folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ernie.sequence.shapes import MediaKind
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer

MediaTokenizer = VisionTokenizer | AudioCodec
MEDIA_TOKENIZERS: dict[MediaKind, type[MediaTokenizer]] = {"vision": VisionTokenizer, "audio": AudioCodec}


@dataclass(frozen=True)
class Tokenizers:
    text: TextTokenizer
    vision: VisionTokenizer | None = None
    audio: AudioCodec | None = None

    def media(self) -> dict[MediaKind, MediaTokenizer]:
        """Those that there are."""
        return {kind: tokenizer for kind in MEDIA_TOKENIZERS if (tokenizer := getattr(self, kind))}

    def fingerprints(self) -> dict[Literal["text"] | MediaKind, str]:
        return {"text": self.text.fingerprint, **{kind: each.fingerprint() for kind, each in self.media().items()}}

    def save(self, folder: Path) -> None:
        self.text.save(folder / "text")
        for kind, tokenizer in self.media().items():
            tokenizer.save(folder / kind)


def open_tokenizers(folder: Path) -> Tokenizers:
    """On the CPU."""
    return Tokenizers(
        load_text_tokenizer((folder / "text").resolve()),
        VisionTokenizer.load(folder / "vision") if (folder / "vision").is_dir() else None,
        AudioCodec.load(folder / "audio") if (folder / "audio").is_dir() else None,
    )
