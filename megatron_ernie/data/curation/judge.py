"""The steps that judge a document by itself, and the keys by which its copies will find it."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_ernie.data.curation import minhash, pictures
from megatron_ernie.data.curation.benchmarks import Benchmarks
from megatron_ernie.data.curation.heuristics import size_flaw, text_flaw
from megatron_ernie.data.curation.letters import letters_of
from megatron_ernie.data.curation.settings import PrepareSettings
from megatron_ernie.data.curation.spans import Document
from megatron_ernie.data.curation.work import Note, Removal
from megatron_ernie.data.draws import digest, draw, draws
from megatron_ernie.data.indexing.catalog import Item, describe
from megatron_ernie.errors import DamagedRecordError

DAMAGED = "damaged records"
_NO_KEYS = np.zeros(0, np.uint64)
_NO_SKETCH = _NO_KEYS, b""
_BAND_SALTS = draws(3, np.arange(max(minhash.BANDS, pictures.BANDS)))


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Judge:
    def __init__(self, settings: PrepareSettings, benchmarks: Path) -> None:
        self._settings, decontamination = settings, settings.decontamination
        self._benchmarks = Benchmarks(benchmarks, decontamination) if decontamination.benchmarks else None
        self._needs_letters = settings.heuristics.enabled or settings.duplicates.enabled or bool(self._benchmarks)

    def __call__(self, document: Document) -> tuple[Note, np.ndarray]:
        """Its note and its uint64 keys. A document that is removed has no keys, so it makes no other a copy."""
        content, text = document.content, document.text
        letters = letters_of(text if self._needs_letters else "")
        is_pair, is_chat = (False, False) if isinstance(content, str) else (content.paired, bool(content.turns))
        try:
            items = [] if isinstance(content, str) else describe(content).items
            if removal := self._removal(text, letters, items, is_chat):
                return Note(document.place, removal), _NO_KEYS
            thumbnails = [_decode(item) for item in items]
        except DamagedRecordError as error:
            return Note(document.place, Removal(DAMAGED, "cannot be decoded", str(error))), _NO_KEYS
        media, settings = [item.draw for item in items], self._settings.duplicates
        if is_pair:
            # Labels repeat, so a pair is a copy by its media.
            salt = draw(settings.by_caption and text)
            own, (bands, signature) = digest(media, salt), self._sketch_picture(thumbnails[0])
        else:
            # The same words around other media are another document.
            salt, own = (draw(media), digest(media, text)) if media else (0, text_digest(text))
            # Chats that share a long system prompt would pass for near copies.
            bands, signature = _NO_SKETCH if is_chat else self._sketch_text(letters)
        modalities = sorted({item.header.modality for item in items})
        note = Note(document.place, None, own, modalities, is_pair, b64encode(signature).decode())
        if not settings.enabled:
            return note, _NO_KEYS
        return note, np.append(draws(salt, bands ^ _BAND_SALTS[: len(bands)]), np.uint64(int(own[:16], 16)))

    def _sketch_picture(self, thumbnail: np.ndarray | None) -> tuple[np.ndarray, bytes]:
        wanted = self._settings.duplicates.enabled and self._settings.duplicates.perceptual
        return pictures.sketch_picture(thumbnail) if wanted and thumbnail is not None else _NO_SKETCH

    def _sketch_text(self, letters: np.ndarray) -> tuple[np.ndarray, bytes]:
        settings = self._settings.duplicates
        wanted = settings.enabled and settings.near and len(letters) >= max(minhash.FEWEST_LETTERS, settings.shingle)
        return minhash.sketch_text(letters, settings.shingle) if wanted else _NO_SKETCH

    def _removal(self, text: str, letters: np.ndarray, items: Sequence[Item], is_chat: bool) -> Removal | None:
        heuristics, sizes = self._settings.heuristics, self._settings.media_size
        if heuristics.enabled and (flaw := text_flaw(text, letters, heuristics, is_chat or bool(items))):
            return Removal("heuristics", *flaw)
        for item in items:
            if sizes.enabled and (flaw := size_flaw(item.header, sizes)):
                return Removal("media size", *flaw)
        if self._benchmarks and (place := self._benchmarks.quoted_in(letters)):
            return Removal("decontamination", "quotes a benchmark", place)
        return None


def _decode(item: Item) -> np.ndarray | None:
    """Decodes all of the file, as one that was cut short has a good header. A picture gives its thumbnail."""
    from megatron_ernie.media.pixels import read_shots  # Text alone needs neither Pillow nor av.
    from megatron_ernie.media.sound import stream_sound
    from megatron_ernie.media.view import View

    file, header, _ = item
    if header.modality == "audio":
        for _ in stream_sound(file, header):
            pass
        return None
    # Decoders shrink by whole factors, which would blur copies of different sizes differently at the last step.
    detail = min(1.0, 8 * pictures.SIDE / min(header.width, header.height))
    for shot in read_shots(file, header, View((0, 0, 1, 1), (pictures.SIDE, pictures.SIDE), detail)):
        if header.modality == "image":
            return np.asarray(shot.render())
    return None
