"""The tokenizers of a preparation: those that the config names, and one for text that is trained if it names none."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from megatron_ernie.data.cache import read_manifest
from megatron_ernie.data.corpus import Corpus, Progress
from megatron_ernie.data.curation.judge import DAMAGED
from megatron_ernie.data.curation.notes import Work
from megatron_ernie.data.curation.settings import folder_of
from megatron_ernie.data.curation.spans import read_span
from megatron_ernie.errors import UserError
from megatron_ernie.files import sync
from megatron_ernie.tokenizers.bundle import MEDIA_TOKENIZERS, Tokenizers
from megatron_ernie.tokenizers.settings import TokenizerSettings
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer, train_text_tokenizer

_KINDS = {"image": "vision", "video": "vision", "audio": "audio"}


class Named:
    def __init__(self, settings: TokenizerSettings) -> None:
        path = settings.text.path
        self.text = load_text_tokenizer(folder_of(path, "text") or path, settings.text) if path else None
        self.media = {
            kind: tokenizer.load(folder_of(str(path), kind) or Path(path).expanduser())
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


def provide_tokenizers(work: Work, named: Named, progress: Progress) -> None:
    """See that the work holds its tokenizers, once the scan has shown which it needs."""
    folder, draft = work.folder / "tokenizers", work.folder / "tokenizers-draft"
    if folder.exists():
        return
    scans = (read_manifest(work.scan(chunk)) for chunk in range(len(work.plan.chunks)))
    seen = {name: place for scan in scans for name, place in scan["seen"].items()}
    named.require(seen)
    shutil.rmtree(draft, ignore_errors=True)
    named.beside(named.text or _train(work, DAMAGED in seen, progress)).save(draft)
    sync(*draft.rglob("*"))
    draft.rename(folder)


def _train(work: Work, has_damage: bool, progress: Progress) -> TextTokenizer:
    config, settings = work.config, work.config.tokenizers.text
    if has_damage:
        texts = list(_beginnings(work, settings.sample_characters))  # A `Corpus` refuses damaged media.
    else:
        texts = list(Corpus(config.data).sample_texts(settings.sample_characters, config.prepare.seed, progress))
    progress("Training the tokenizer", 0)
    return train_text_tokenizer(texts, settings)


def _beginnings(work: Work, characters: int) -> Iterator[str]:
    """The first texts of every span, in proportion to its size."""
    total = sum(span.size for span in work.plan.spans)
    for span in work.plan.spans:
        left = -(-characters * span.size // total)
        for document in read_span(span, work.config.data.text_key):
            yield document.text[:left]
            if (left := left - len(document.text)) <= 0:
                break
