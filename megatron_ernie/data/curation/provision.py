"""The tokenizers of a preparation: those that the config names, and one for text that is trained if it names none."""

from collections.abc import Mapping
from pathlib import Path

from megatron_ernie.data.corpus import Corpus, Progress
from megatron_ernie.data.curation.pieces import Content, content_of
from megatron_ernie.data.curation.settings import folder_of
from megatron_ernie.data.curation.work import Work
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.tokenizers.bundle import MEDIA_TOKENIZERS, Tokenizers
from megatron_ernie.tokenizers.settings import TokenizerSettings
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer, train_text_tokenizer

_KINDS = {"image": "vision", "video": "vision", "audio": "audio"}


class Named:
    def __init__(self, settings: TokenizerSettings) -> None:
        path = settings.text.path
        self.text = load_text_tokenizer(folder_of(path, "text") or path, settings.text) if path else None
        self.media = {
            kind: tokenizer.load(folder_of(str(path), kind) or user_path(path))
            for kind, tokenizer in MEDIA_TOKENIZERS.items()
            if (path := getattr(settings, kind).path)
        }

    def beside(self, text: TextTokenizer) -> Tokenizers:
        return Tokenizers(text, **self.media)  # type: ignore[arg-type]

    def fingerprints(self) -> dict[str, str]:
        media: dict[str, str] = {kind: tokenizer.fingerprint() for kind, tokenizer in self.media.items()}
        return media | ({"text": self.text.fingerprint} if self.text else {})

    def require(self, places: Mapping[str, str]) -> None:
        """`places` has a document of each modality that the data holds."""
        for modality, kind in _KINDS.items():
            if modality in places and kind not in self.media:
                raise UserError(
                    f"{places[modality]} holds {modality}, and tokenizers.{kind} names no tokenizer for it. Name one, "
                    f"or a run folder that has one. To train one: ernie tokenizer train {kind} CONFIG"
                )


def save_tokenizers(work: Work, named: Named, progress: Progress, draft: Path) -> Content:
    """Once the scan has shown which are needed."""
    named.require({name: place for scan in work.scans for name, place in content_of(scan)["modalities"].items()})
    config, settings, text = work.config, work.config.tokenizers.text, named.text
    if not text:
        texts = list(Corpus(config.data).sample_texts(settings.sample_characters, config.prepare.seed, progress))
        progress("Training the tokenizer", 0)
        text = train_text_tokenizer(texts, settings)
    named.beside(text).save(draft)
    return {}
